"""The CA that guests trust for intercepted connections. Nothing else should trust it.

A guest keeps trusting its template's CA through any pause or snapshot, so no old CA is deleted.
"""

import secrets
import time
from pathlib import Path

from engine.store import files
from engine.util import certificates

_ROTATE_AFTER_S = 5 * 365 * 24 * 3600  # A quarter of its life.


class Authorities:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        marker = directory / "current"
        if not marker.exists() or time.time() - marker.stat().st_mtime > _ROTATE_AFTER_S:
            name = secrets.token_hex(4)
            files.write_durably(
                directory / f"{name}.pem", certificates.make_ca(f"Sandbox egress CA {name}")
            )
            files.write_durably(marker, name.encode())
        self.current = marker.read_text().strip()
        self._pems = {path.stem: path.read_bytes() for path in directory.glob("*.pem")}

    def pem(self, name: str) -> bytes:
        """Return the named CA's certificate and key.

        If that CA was deleted, return the current one, whose certificates the guest will reject.
        """
        return self._pems.get(name) or self._pems[self.current]
