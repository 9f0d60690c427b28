"""Connects to a destination that has been vetted: directly, or through one proxy or two."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator

from engine.egress.gateway import connect_method, resolver, sockets, socks, tls_hop
from engine.egress.gateway.requests import Refused
from engine.egress.names import canonical
from engine.egress.policy import Policy
from engine.egress.upstream import Upstream
from engine.records import EgressProxy
from engine.util.nonblocking import connect

MAX_DIALS = 4
DIAL_TIMEOUT_S, LAST_DIAL_TIMEOUT_S = 4, 15
_PRIVATE = "its address is private or the host's, and the operator has not opened it"
_UPSTREAM, _EGRESS = "the upstream proxy", "the egress proxy"


async def locate(policy: Policy, host: str, port: int, *, strict: bool = False) -> list[str]:
    """Vet a host that a team has named, against the floor alone, and return what to dial.

    That is its addresses, or its name if the upstream proxy is to resolve it. With `strict`, one
    private address rules out the others.
    """
    upstream, resolvers = policy.upstream, policy.site.resolvers
    by_name = bool(canonical(host) and upstream and upstream.resolves(host, port))
    try:
        look_up = resolver.addresses_if_any if by_name else resolver.addresses
        found = (await look_up(host, resolvers) or []) if canonical(host) else [host]
    except resolver.LookupFailed:
        raise Refused(502, "lookup_failed", f"no resolver answered for {host}") from None
    if not (found or by_name):
        raise Refused(502, "no_address", f"{host} has no IPv4 address")
    allowed = [each for each in found if not policy.floor.blocks(each, port)]
    if allowed != found and (strict or by_name or not allowed):
        raise Refused(403, "private_address", _PRIVATE)
    if by_name and upstream and not any(upstream.skips_address(each, port) for each in found):
        return [host]
    return allowed


async def dial(
    upstream: Upstream | None, host: str, port: int, timeout_s: float, name: str | None = None
) -> socket.socket:
    """Connect to `host`. `name` is the name that the gateway itself found it by, if any.

    Raise OSError if the destination fails when dialled directly, and `Refused` for all else.
    """
    if upstream is None or (
        not canonical(host)
        and (upstream.skips_address(host, port) or (name and upstream.skips_name(name, port)))
    ):
        return await _connect(host, port, timeout_s)
    proxy = upstream.proxy
    if not upstream.addresses:
        raise Refused(502, "proxy_unreachable", f"the name of {_UPSTREAM} has no IPv4 address")
    try:
        sock = await dial_first(upstream.addresses, proxy.port)
    except OSError as error:
        raise _unreachable(_UPSTREAM, error) from None
    if proxy.tls:
        sock = await _secure(_UPSTREAM, sock, proxy.host)
    async with _asking(_UPSTREAM, sock, timeout_s):
        await connect_method.ask(sock, host, port, proxy.credentials)
    return sock


async def dial_first(
    addresses: list[str], port: int, upstream: Upstream | None = None, name: str | None = None
) -> socket.socket:
    """Connect to the first of these addresses that answers. The caller has vetted them."""
    *earlier, last = addresses[:MAX_DIALS]
    for address in earlier:
        try:
            return await dial(upstream, address, port, DIAL_TIMEOUT_S, name)
        except OSError:
            pass
        except Refused as refusal:
            if refusal.reason != "unreachable":
                raise
    return await dial(upstream, last, port, LAST_DIAL_TIMEOUT_S, name)


async def dial_by_socks(
    policy: Policy,
    proxy: EgressProxy,
    lookups: asyncio.Semaphore,
    host: str,
    port: int,
    timeout_s: float,
) -> socket.socket:
    """Connect to `host` through a sandbox's own proxy, whose address is vetted afresh."""
    if proxy.sealed_password:
        raise Refused(502, "secret_unusable", f"the password of {_EGRESS} cannot be decrypted")
    try:
        async with lookups:
            found = await locate(policy, proxy.host, proxy.port)
        sock = await dial_first(found, proxy.port, policy.upstream, canonical(proxy.host))
    except OSError as error:
        raise _unreachable(_EGRESS, error) from None
    except Refused as refusal:
        # A guest reads the detail, and is not to learn where the proxy is.
        reason = refusal.reason if "proxy" in refusal.reason else "proxy_unreachable"
        raise Refused(502, reason, f"cannot reach {_EGRESS}: {refusal.reason}") from None
    if proxy.tls:
        sock = await _secure(_EGRESS, sock, proxy.tls.server_name or proxy.host, proxy.tls.ca)
    async with _asking(_EGRESS, sock, timeout_s):
        await socks.ask(sock, host, port, proxy.username, proxy.password)
    return sock


async def _connect(address: str, port: int, timeout_s: float) -> socket.socket:
    sock = sockets.prepare(socket.socket())
    try:
        async with asyncio.timeout(timeout_s):
            await connect(sock, address, port)
    except BaseException:
        sock.close()
        raise
    return sock


async def _secure(who: str, sock: socket.socket, server_name: str, ca: str = "") -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(sock)
        try:
            async with asyncio.timeout(LAST_DIAL_TIMEOUT_S):
                secured = await tls_hop.secure(sock, server_name, ca)
        except (OSError, ValueError) as error:
            untrusted = isinstance(error, ssl.SSLCertVerificationError)
            why = "its certificate is not trusted for its name" if untrusted else "no handshake"
            raise Refused(502, "proxy_tls_failed", f"TLS with {who} failed: {why}") from None
        on_failure.pop_all()
    return secured


@contextlib.asynccontextmanager
async def _asking(who: str, sock: socket.socket, timeout_s: float) -> AsyncIterator[None]:
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(sock)
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise Refused(502, "unreachable", f"{who} opened no tunnel in {timeout_s} s") from None
        except (OSError, EOFError):
            raise Refused(502, "bad_proxy_reply", f"{who} broke off without a reply") from None
        on_failure.pop_all()


def _unreachable(who: str, error: OSError) -> Refused:
    return Refused(502, "proxy_unreachable", f"cannot reach {who}: {error.strerror or 'no answer'}")
