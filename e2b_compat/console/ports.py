"""The ports on which a guest listens. They are read from its /proc, which any envd can do."""

import contextlib
import ipaddress
import re

from starlette.responses import Response

from e2b_compat.console.envd import Envd
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from engine import SandboxRecord, wire

_MAX_BYTES = 64 * 1024  # The kernel lists listeners first, at under 200 bytes each.
_LISTENER = re.compile(rb"^ *\d+: ([0-9A-F]{8}|[0-9A-F]{32}):([0-9A-F]{4}) \S+ 0A ", re.MULTILINE)


class _Enough(Exception):
    pass


def parse_listeners(table: bytes) -> dict[int, bool]:
    """Return the ports in /proc/net/tcp or tcp6, and whether each is open only on loopback."""
    ports: dict[int, bool] = {}
    for address, port in _LISTENER.findall(table):
        raw = bytes.fromhex(address.decode())  # Words of 32 bits, each with its low byte first.
        ip = ipaddress.ip_address(b"".join(raw[i : i + 4][::-1] for i in range(0, len(raw), 4)))
        local = (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
        ports[int(port, 16)] = local and ports.get(int(port, 16), True)
    return ports


async def listening_ports(envd: Envd, domain: str) -> Response:
    tables = [await _read(envd, f"/proc/net/{name}") for name in ("tcp", "tcp6")]
    ports = parse_listeners(b"\n".join(tables))
    return JsonResponse(
        [
            {
                "port": port,
                "url": f"https://{port}-{envd.record.id}.{domain}",
                "access": _access(envd.record, port, local),
            }
            for port, local in sorted(ports.items())
            if port not in (0, wire.PORT)
        ]
    )


def _access(record: SandboxRecord, port: int, local: bool) -> str:
    ingress = record.options.ingress
    if local and not ingress.expose_loopback:
        return "closed"
    return "public" if ingress.public and port not in record.environment.guarded_ports else "token"


async def _read(envd: Envd, path: str) -> bytes:
    content = bytearray()

    async def keep(data: bytes) -> None:
        content.extend(data[: _MAX_BYTES - len(content)])
        if len(content) == _MAX_BYTES:
            raise _Enough

    try:
        with contextlib.suppress(_Enough):
            await envd.stream("GET /files", {"path": path}, "text/plain", b"", keep)
    except ApiError as error:
        if error.status != 404:  # A guest without IPv6 has no table for it.
            raise
    return bytes(content)
