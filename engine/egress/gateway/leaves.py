"""TLS contexts: a certificate for each intercepted name, and the host's trust for upstreams."""

import contextlib
import functools
import ssl
import tempfile
import time
from pathlib import Path

from engine.util import certificates

_LEAF_DAYS, _REUSE_S = 30, 24 * 3600


def for_guest(authority: bytes, name: str) -> ssl.SSLContext:
    return _mint(authority, name, int(time.time()) // _REUSE_S)


@functools.lru_cache(maxsize=1024)
def _mint(authority: bytes, name: str, _day: int) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Session tickets can hang a client that reads and writes from two threads.
    context.num_tickets = 0
    context.set_alpn_protocols(["h2", "http/1.1"])
    # The gateway's /tmp is private, and in memory.
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        file.write(certificates.issue_certificate(authority, name, _LEAF_DAYS))
        file.flush()
        context.load_cert_chain(file.name)
    return context


def for_upstream() -> ssl.SSLContext:
    return for_origin(http2=False)


@functools.cache
def for_origin(*, http2: bool) -> ssl.SSLContext:
    """Return a TLS context for upstream connections, which trusts the host's CAs.

    The gateway must first call this while it can still read the host's files.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    paths = ssl.get_default_verify_paths()
    hashed = Path(paths.capath).glob("*.[0-9]") if paths.capath else ()
    for path in filter(None, (paths.cafile, *hashed)):
        with contextlib.suppress(OSError):
            context.load_verify_locations(path)
    return context
