"""The server's certificate, from a private CA that can vouch for nothing but its domain."""

import asyncio
import contextlib
import logging
import secrets
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from e2b_compat.server import hangups
from e2b_compat.settings import UsageError
from engine import EngineError, issue_certificate, keep_running, make_ca, public_part, write_durably

LEAF_NAME = "server.pem"
_LEAF_DAYS = 825  # Apple's clients accept no more.
_log = logging.getLogger(__name__)


class ReloadableContext(ssl.SSLContext):
    """Hands each new connection to the newest context that loaded.

    Loading into a context that is in use could fail half-way, and leave it with no usable pair.
    """

    def __new__(cls, *_: object) -> "ReloadableContext":
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, load: Callable[[], tuple[ssl.SSLContext, str | None]]) -> None:
        """`load` returns a context, and its private CA if it has one."""
        self._load = load
        self._current, self.ca = load()

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._current.wrap_bio(*arguments, **options)

    def reload(self) -> None:
        try:
            context, ca = self._load()
            require_same_ca(self.ca, ca)
        except (UsageError, EngineError, OSError) as error:
            _log.error("The old certificate stays in use: %s", error)
        else:
            self._current = context
            _log.info("Reloaded the certificate")

    def reloading_on_hangup(self) -> contextlib.AbstractContextManager[None]:
        return calling_on_hangup(self.reload)


@contextlib.contextmanager
def calling_on_hangup(reload: Callable[[], None]) -> Iterator[None]:
    """Call `reload` in a thread after each SIGHUP, for as long as the block lasts."""
    loop, asked = asyncio.get_running_loop(), asyncio.Event()

    async def reload_when_asked() -> None:
        while await asked.wait():
            asked.clear()
            await asyncio.to_thread(reload)

    task = asyncio.create_task(keep_running(reload_when_asked))
    hangups.catch().tell(lambda: loop.call_soon_threadsafe(asked.set))
    try:
        yield
    finally:
        hangups.catch().tell(None)
        task.cancel()


def require_same_ca(old: str | None, new: str | None) -> None:
    if new != old:
        raise UsageError("the private CA has changed, which needs a restart")


def server_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A ticket that arrives while a client writes from another thread can hang it, as it does
    # the `websockets` package's (OpenSSL issue 7967).
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(
            f"cannot use the certificate {certificate} with the key {key}: {error}"
        ) from None
    return context


def issue_private(directory: Path, hostname: str) -> tuple[ssl.SSLContext, str]:
    """Return a context with a new leaf for `*.hostname`, and the CA that clients must trust."""
    directory.mkdir(mode=0o700, exist_ok=True)
    ca_path, leaf_path = directory / f"ca-{hostname}.pem", directory / LEAF_NAME
    if not ca_path.exists():
        title = f"e2b-compat CA {secrets.token_hex(4)}"  # A client may trust several.
        write_durably(ca_path, make_ca(title, only_for=hostname))
    ca = ca_path.read_bytes()
    try:
        write_durably(leaf_path, issue_certificate(ca, f"*.{hostname}", _LEAF_DAYS))
    except ValueError:
        raise UsageError(f"{ca_path} is damaged; delete it to get a new CA") from None
    return server_context(leaf_path, leaf_path), public_part(ca)
