"""Package mirrors: names that may resolve to private addresses. All calls here block."""

import contextlib
import logging
import urllib.parse
from pathlib import Path

from engine.egress.floor import reserved
from engine.egress.names import canonical
from engine.egress.site import resolve_on_host
from engine.errors import HostError
from engine.host import package_tools
from engine.store import files

_HEADING = """\
# Host names that sandboxes may reach on ports 80 and 443 although they resolve to private
# addresses, one on each line. A sandbox's own policy still applies. Read when the server starts.
"""
_log = logging.getLogger(__name__)


def load_mirrors(path: Path) -> list[str]:
    """Read the operator's list of mirrors.

    If the file is missing, first write one that lists the host's private package mirrors.
    """
    if not path.exists():
        seeds = [
            name for name in sorted(package_hosts()) if any(map(_is_private, resolve_on_host(name)))
        ]
        files.write_durably(
            path, (_HEADING + "".join(f"{name}\n" for name in seeds)).encode(), 0o644
        )
        _log.info(
            "Package mirrors with private addresses, listed in %s: %s",
            path,
            ", ".join(seeds) or "none",
        )
    names = []
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            name = canonical(text)
            if name is None:
                raise HostError(f"{path}, line {number}: {text!r} is not a plain host name")
            names.append(name)
    return names


def package_hosts() -> set[str]:
    """Return the host names that this machine's pip, apt and npm use, without credentials."""
    hosts = set()
    for url in package_tools.repository_urls():
        with contextlib.suppress(ValueError):
            hosts.add(canonical(urllib.parse.urlsplit(url).hostname or ""))
    return {host for host in hosts if host}


def _is_private(address: str) -> bool:
    # The host itself and metadata services are never opened without being asked for.
    return reserved.match(address) not in (None, "0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16")
