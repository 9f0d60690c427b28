"""Runs the Jupyter server, with the interpreter's languages as its kernels."""

import json
import runpy
import sys
from pathlib import Path

from .languages import LANGUAGES

_OPTIONS = [
    *("--allow-root", "--no-browser", "--port=8888", "--ServerApp.port_retries=0"),
    "--ServerApp.root_dir=/home/user",
    # Jupyter needs no token of its own: it listens on loopback, and requests from outside must show
    # the sandbox's token to the host.
    *("--IdentityProvider.token=", "--ServerApp.disable_check_xsrf=True"),
    *("--ServerApp.allow_origin=*", "--ServerApp.allow_remote_access=True"),
]


def _add_kernels() -> None:
    for name in LANGUAGES.keys() - {"python"}:  # ipykernel brings its own.
        path = Path("/usr/local/share/jupyter/kernels", name, "kernel.json")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            spec = {"argv": LANGUAGES[name].argv, "display_name": name, "language": name}
            path.write_text(json.dumps(spec))


if __name__ == "__main__":
    _add_kernels()
    # Keep jsonschema from importing this IRI checker, which takes two thirds of the start-up time.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    # The systemd unit passes `server` only so that `pgrep -f "jupyter server"` matches.
    sys.argv[1:] = _OPTIONS
    runpy.run_module("jupyter_server", run_name="__main__")
