"""Looks up names with new queries, which copy only the name and the type from a guest's."""

import asyncio
import contextlib

import dns.asyncquery
import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype

_TRY_TIMEOUT_S, _TOTAL_TIMEOUT_S = 2, 8
_MAX_ALIASES = 4
_MAX_ADDRESSES = 16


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
