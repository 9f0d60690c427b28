"""`e2b-compat doctor`."""

import itertools
import socket
from collections.abc import Iterator

from e2b_compat.client_file import ClientFile
from e2b_compat.server.configuration import engine_config
from e2b_compat.settings import Settings, UsageError
from engine import Finding, check_host


def report(settings: Settings) -> int:
    failed = False
    for finding in itertools.chain(
        check_host(engine_config(settings)), _check_addressing(settings)
    ):
        remedy = f": {finding.remedy}" if finding.remedy else ""
        print(f"{finding.level:8} {finding.subject}{remedy}", flush=True)
        failed = failed or finding.level == "failure"
    return int(failed)


def _check_addressing(settings: Settings) -> Iterator[Finding]:
    host, port = settings.address
    hostname = settings.public_domain(port).partition(":")[0]
    try:
        socket.getaddrinfo(f"api.{hostname}", None)
        yield Finding("ok", f"names under {hostname} resolve")
    except OSError:
        remedy = f"add a wildcard DNS record for *.{hostname}"
        if hostname.endswith(".localhost"):
            remedy = (
                "only the newest SDKs manage without; run: sudo apt-get install libnss-myhostname"
            )
        yield Finding.comparing(f"names under {hostname}", "no address", "one", remedy)
    try:
        client = ClientFile.read(settings.data_path)
        if client and client.server_answers():
            yield Finding("ok", f"a server answers at {client.domain}")
            return
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
        yield Finding("ok", f"{settings.listen} is free")
    except UsageError as error:
        yield Finding("failure", "the client file", str(error))
    except OSError as error:
        yield Finding(
            "failure", f"listening on {settings.listen}", f"{error.strerror}; use --listen"
        )
