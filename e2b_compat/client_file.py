"""The file that tells local clients how to reach the server, and the variables made from it."""

import contextlib
import hashlib
import http.client
import json
import os
import re
import socket
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from e2b_compat.settings import UsageError

NAME = "client.json"
# With these set, the SDK would go elsewhere whatever E2B_DOMAIN says.
OVERRIDES = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DEBUG")
_TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_REPLY_TIMEOUT_S = 600
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


class ClientFile(msgspec.Struct, frozen=True):
    """The content of client.json. `ca` is None if the server uses the operator's certificate."""

    domain: str
    api_key: str
    host: str
    port: int
    ca: str | None
    operator_key: str = ""

    @classmethod
    def read(cls, data_dir: Path) -> "ClientFile | None":
        path = data_dir / NAME
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise UsageError(
                f"{path} belongs to the user who first started the server; use sudo"
            ) from None
        except msgspec.MsgspecError:
            raise UsageError(f"{path} is damaged; delete it and restart the server") from None

    @classmethod
    def require(cls, data_dir: Path) -> "ClientFile":
        client = cls.read(data_dir)
        if client is None:
            raise UsageError(f"no server has started in {data_dir}; run: sudo e2b-compat serve")
        return client

    def connect(self) -> ssl.SSLSocket:
        """Open a TLS connection to the server by its address, so that no name need resolve."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca:  # Tells this data directory's server from another on the same port.
            context.load_verify_locations(cadata=self.ca)
        else:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with socket.create_connection((self.host, self.port), timeout=10) as sock:
            return context.wrap_socket(sock, server_hostname="api." + self.domain.partition(":")[0])

    def server_answers(self) -> bool:
        try:
            self.connect().close()
        except OSError:
            return False
        return True

    def key_for(self, team: str) -> str:
        """Return the key with which the operator acts as `team`."""
        return self.operator_key + team.encode(errors="replace").hex()

    def get(self, path: str, key: str = "") -> Any:
        return self.call("GET", path, key)[0]

    def call(self, method: str, path: str, key: str = "", body: object = None) -> tuple[Any, str]:
        """Call the API, and return the reply and the token of its next page.

        Without `key`, the call is made as the default team.
        """
        connection = http.client.HTTPConnection(f"api.{self.domain}")
        try:
            connection.sock = self.connect()
        except OSError:
            raise UsageError(
                f"no server answers at {self.domain}; run: sudo e2b-compat serve"
            ) from None
        with contextlib.closing(connection):
            connection.sock.settimeout(_REPLY_TIMEOUT_S)
            content = None if body is None else json.dumps(body)
            connection.request(method, path, content, {"X-API-Key": key or self.api_key})
            response = connection.getresponse()
            reply = msgspec.json.decode(response.read() or b"null")
        if response.status >= 300:
            raise UsageError(reply["message"])
        return reply, response.getheader("X-Next-Token", "")

    def variables(
        self, data_dir: Path, environment: Mapping[str, str] = os.environ
    ) -> dict[str, str]:
        variables = {"E2B_DOMAIN": self.domain, "E2B_API_KEY": self.api_key}
        if self.ca:
            for name in _TRUST_VARIABLES:
                trusted = environment.get(name) or environment.get("SSL_CERT_FILE")
                variables[name] = str(_bundle(trusted, self.ca, _bundle_directory(data_dir)))
        return variables


def invoking_uid() -> int:
    return int(os.environ.get("SUDO_UID", 0)) if os.geteuid() == 0 else os.geteuid()


def _bundle_directory(data_dir: Path) -> Path:
    if os.geteuid() == 0:  # Root's home is closed to the user whom `run` becomes.
        return data_dir / "trust"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "e2b-compat")


def _bundle(trusted: str | None, ca: str, directory: Path) -> Path:
    """Write a bundle of the CAs that the client trusts already plus `ca`, and return its path.

    Keeping the existing CAs lets the client's other HTTPS calls still work.
    """
    candidates = (trusted, ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES)
    source = next((Path(each) for each in candidates if each and os.path.isfile(each)), None)
    text = source.read_text(errors="replace") if source else ""
    content = "\n".join(dict.fromkeys(_CERTIFICATE.findall(text + ca))) + "\n"
    path = directory / f"{hashlib.sha256(content.encode()).hexdigest()[:16]}.pem"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(content)
        draft.chmod(0o644)
        draft.rename(path)
    return path
