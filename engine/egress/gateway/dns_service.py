"""Answers a guest's DNS queries, whichever server they name.

The guest's own packets are never forwarded.
"""

import asyncio
import contextlib
import time

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.rdatatype import RdataType

from engine.egress.gateway import resolver
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Decision
from engine.egress.names import canonical
from engine.egress.upstream import STAND_IN

MAX_QUERY_BYTES = 1232
_TTL_S = 30
_STAND_IN_AFTER_S = 1
# HTTPS and SVCB are left out: they carry the keys for encrypted hellos.
_OTHER_TYPES = {
    RdataType[name] for name in ("CNAME", "MX", "TXT", "NS", "SRV", "SOA", "PTR", "CAA")
}


def parse_query(packet: bytes) -> tuple[dns.message.Message, str | None] | None:
    """Parse a plain query, and return it with its name, or with None if the name is unusable.

    Return None for any other packet, which is then dropped.
    """
    if len(packet) > MAX_QUERY_BYTES or packet[4:6] != b"\0\1":
        return None
    try:
        request = dns.message.from_wire(packet, question_only=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if request.flags & dns.flags.QR or request.opcode() != dns.opcode.QUERY:
        return None
    question = request.question[0]
    # A dot inside a label is escaped here, and so makes the name unusable.
    return request, canonical(
        question.name.to_text()
    ) if question.rdclass == dns.rdataclass.IN else None


async def answer(tenant: Tenant, packet: bytes, asked: str, max_bytes: int) -> bytes | None:
    parsed = parse_query(packet)
    if parsed is None:
        return None
    request, name = parsed
    response = dns.message.make_response(request, recursion_available=True)
    question, resolvers = request.question[0], tenant.policy.open_resolvers(asked)
    reason = _judge(tenant, name, resolvers is not None)
    allowed = reason in ("open_dns", "allowed_name")
    try:
        records = await _look_up(tenant, name, question, resolvers) if name and allowed else None
        response.answer = records or []
        response.set_rcode(dns.rcode.NXDOMAIN if records is None else dns.rcode.NOERROR)
    except resolver.LookupFailed:
        reason = "lookup_failed"
        response.set_rcode(dns.rcode.SERVFAIL)
    found = [
        each.address for rrset in response.answer if rrset.rdtype == RdataType.A for each in rrset
    ]
    detail = " ".join([RdataType.to_text(question.rdtype), *found])
    tenant.audit(Decision(time.time(), "dns", allowed, reason, name, detail=detail))
    return response.to_wire(max_size=max_bytes, prefer_truncation=True)


def _judge(tenant: Tenant, name: str | None, is_open: bool) -> str:
    if name is None:
        return "invalid_name"
    if is_open:
        return "open_dns"
    if tenant.policy.egress.dns_servers == []:
        return "dns_off"
    if not tenant.policy.grant(name):
        return "name_not_allowed"
    return "allowed_name" if tenant.within_budget(name) else "too_many_names"


async def _look_up(
    tenant: Tenant, name: str, question: dns.rrset.RRset, open_resolvers: list[str] | None
) -> list[dns.rrset.RRset] | None:
    """Return the records that answer `question`, or None if the name does not exist."""
    policy = tenant.policy
    if question.rdtype == RdataType.A:
        resolvers, found = open_resolvers or policy.resolvers, None
        if policy.stands_in(name):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STAND_IN_AFTER_S):
                    found = await tenant.addresses_if_any(name, resolvers)
            if not found:
                return [dns.rrset.from_text(question.name, _TTL_S, "IN", "A", STAND_IN)]
        elif (found := await tenant.addresses(name, resolvers)) is None:
            return None
        shown = [
            address
            for address in found
            if name in policy.site.mirrors
            or not policy.floor.blocks(address, None)
            or (
                open_resolvers is not None and address.startswith("127.")
            )  # The guest's own loopback.
        ]
        return [dns.rrset.from_text_list(question.name, _TTL_S, "IN", "A", shown)] if shown else []
    if open_resolvers is None or question.rdtype not in _OTHER_TYPES:
        return []
    async with tenant.lookups:
        reply = await resolver.query(name, question.rdtype, open_resolvers)
    if reply.rcode() == dns.rcode.NXDOMAIN:
        return None
    return [rrset for rrset in reply.answer if rrset.rdtype in _OTHER_TYPES]
