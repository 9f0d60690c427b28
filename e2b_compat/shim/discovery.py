"""Points this process at the server on this machine."""

import os
import socket
from typing import Any

from e2b_compat.client_file import OVERRIDES, ClientFile
from e2b_compat.settings import UsageError, load_settings


def configure(data_dir: str | os.PathLike[str] | None = None) -> dict[str, str]:
    """Set the variables that `e2b-compat env` prints, and return them.

    Call this before the SDK's first request, since the SDK reads its trusted CAs only once. Without
    `data_dir`, the server is found as the command line would find it.
    """
    data_path = load_settings({"data_dir": data_dir and os.fspath(data_dir)}).data_path
    client = ClientFile.require(data_path)
    if not client.server_answers():
        raise UsageError(f"no server answers at {client.domain}; run: sudo e2b-compat serve")
    variables = client.variables(data_path)
    for name in OVERRIDES:
        os.environ.pop(name, None)
    os.environ.update(variables)
    _make_resolvable(client.domain.partition(":")[0], client.host)
    return variables


def load_ipython_extension(_shell: object) -> None:
    """Run `configure` when a notebook says `%load_ext e2b_compat`."""
    print(f"E2B calls now go to {configure()['E2B_DOMAIN']}")


def _make_resolvable(domain: str, address: str) -> None:
    """Resolve names under a .localhost `domain` to `address`, if the system cannot.

    Only the newest SDKs resolve *.localhost themselves.
    """
    system = socket.getaddrinfo

    def getaddrinfo(host: Any, *arguments: Any, **options: Any) -> Any:
        name = host.decode("latin-1") if isinstance(host, bytes) else host
        ours = isinstance(name, str) and name.lower().rstrip(".").endswith(f".{domain}")
        return system(address if ours else host, *arguments, **options)

    if domain.endswith(".localhost"):
        try:
            system(f"api.{domain}", None)
        except OSError:
            socket.getaddrinfo = getaddrinfo
