"""Looks up names with new queries, which copy only the name and the type from a guest's."""

import asyncio
import contextlib
import time

import dns.asyncquery
import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype

_TRY_TIMEOUT_S, _TOTAL_TIMEOUT_S = 2, 8
_MAX_ALIASES = 4
_MAX_ADDRESSES = 16
_PATIENCE_S = _TRY_TIMEOUT_S + 1  # Enough for a second try.
_SILENCE_KEPT_S, _MAX_SILENCES = 60, 1024
_silent_until: dict[tuple[str, ...], float] = {}


class LookupFailed(Exception):
    pass


async def query(
    name: str, kind: dns.rdatatype.RdataType, resolvers: list[str]
) -> dns.message.QueryMessage:
    """Ask each resolver in turn, and return the first reply that is an answer or NXDOMAIN."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TOTAL_TIMEOUT_S):
            for resolver in resolvers * 2:
                with contextlib.suppress(dns.exception.DNSException, OSError, EOFError):
                    # The final dot rules out search domains.
                    request = dns.message.make_query(f"{name}.", kind, use_edns=0, payload=1232)
                    reply, _ = await dns.asyncquery.udp_with_fallback(
                        request,
                        resolver,
                        _TRY_TIMEOUT_S,
                        ignore_unexpected=True,
                        ignore_errors=True,
                    )
                    if isinstance(reply, dns.message.QueryMessage) and reply.rcode() in (
                        dns.rcode.NOERROR,
                        dns.rcode.NXDOMAIN,
                    ):
                        return reply
    raise LookupFailed


async def addresses(name: str, resolvers: list[str]) -> list[str] | None:
    """Follow aliases to IPv4 addresses. None means that the name does not exist."""
    for _ in range(_MAX_ALIASES):
        reply = await query(name, dns.rdatatype.A, resolvers)
        if reply.rcode() == dns.rcode.NXDOMAIN:
            return None
        try:
            chain = reply.resolve_chaining()
        except dns.exception.DNSException:
            raise LookupFailed from None
        if chain.answer or not chain.cnames:
            return [record.address for record in chain.answer or ()][:_MAX_ADDRESSES]
        name = chain.canonical_name.to_text(omit_final_dot=True)
    raise LookupFailed


async def addresses_if_any(name: str, resolvers: list[str]) -> list[str]:
    """Look up a name that a proxy can resolve, and that the resolvers may never answer for."""
    key = name, *resolvers
    if time.monotonic() < _silent_until.get(key, 0):
        return []
    try:
        async with asyncio.timeout(_PATIENCE_S):
            return await addresses(name, resolvers) or []
    except LookupFailed:
        return []
    except TimeoutError:  # Remembered, or every connection would wait as long.
        if len(_silent_until) >= _MAX_SILENCES:
            _silent_until.clear()
        _silent_until[key] = time.monotonic() + _SILENCE_KEPT_S
        return []
