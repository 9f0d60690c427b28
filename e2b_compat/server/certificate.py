"""The root process reads or issues the certificate, so the API process never sees a CA's key."""

import logging
from pathlib import Path

from e2b_compat.server import tls
from e2b_compat.server.root_calls import Certificate
from e2b_compat.settings import Settings, UsageError
from engine import EngineError

_log = logging.getLogger(__name__)


class ServerCertificate:
    """`current` is the last certificate that loaded. `ca` is None if it is the operator's own."""

    def __init__(self, settings: Settings, domain: str) -> None:
        self._settings, self._hostname = settings, domain.partition(":")[0]
        self.current, self.ca = self._load()

    def reload(self) -> bool:
        """Load the certificate again, and say whether that worked. This call blocks."""
        try:
            certificate, ca = self._load()
            tls.require_same_ca(self.ca, ca)
        except (UsageError, EngineError, OSError) as error:
            _log.error("The old certificate stays in use: %s", error)
            return False
        self.current = certificate
        return True

    def _load(self) -> tuple[Certificate, str | None]:
        settings, ca = self._settings, None
        if settings.tls_cert and settings.tls_key:
            chain, key = Path(settings.tls_cert), Path(settings.tls_key)
            tls.server_context(chain, key)  # This says what is wrong with them, if anything is.
        else:
            _, ca = tls.issue_private(settings.data_path / "tls", self._hostname)
            chain = key = settings.data_path / "tls" / tls.LEAF_NAME
        return Certificate(chain.read_bytes(), key.read_bytes()), ca
