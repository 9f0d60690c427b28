"""Makes one HTTP request on a team's behalf, to any address that a sandbox could be allowed."""

import asyncio
import contextlib
from typing import Literal

import h11

from engine.egress.gateway import leaves
from engine.egress.gateway.dialling import dial_first, locate
from engine.egress.gateway.requests import Refused
from engine.egress.messages import POST_TIMEOUT_S, Post, PostResult, Site
from engine.egress.policy import Policy
from engine.egress.upstream import Upstream
from engine.egress.urls import Url, parse_url
from engine.records import Egress

_KEPT_BYTES = 1024  # Of the reply's headers, and again of its body.
_READ_BYTES = 16 * 1024
_FAILURES: dict[str, Literal["dns", "refused"]] = {
    "lookup_failed": "dns",
    "no_address": "dns",
    "private_address": "refused",
}


async def post(request: Post, site: Site) -> PostResult:
    """Redirects are not followed, and each address is checked and then dialled as it is."""
    url, policy = parse_url(request.url), Policy(Egress(), site)
    try:
        async with asyncio.timeout(POST_TIMEOUT_S):
            found = await locate(policy, url.host, url.port, strict=request.only_vet)
            if request.only_vet:
                return PostResult()
            return await _exchange(request, url, found, policy.upstream)
    except Refused as refusal:
        if failure := _FAILURES.get(refusal.reason):
            return PostResult(failure=failure, message=str(refusal))
        return PostResult(failure="transport", message=f"{refusal.reason}: {refusal}")
    except TimeoutError:
        return PostResult(failure="timeout", message=f"no reply came within {POST_TIMEOUT_S} s")
    except (OSError, ValueError, h11.ProtocolError) as error:
        return PostResult(failure="transport", message=(str(error) or repr(error))[:300])


async def _exchange(
    request: Post, url: Url, found: list[str], upstream: Upstream | None
) -> PostResult:
    http = h11.Connection(h11.CLIENT)
    headers = request.headers | {"host": url.authority, "content-length": str(len(request.body))}
    head = h11.Request(
        method="POST", target=url.target, headers=[*headers.items(), ("connection", "close")]
    )
    reader, writer = await asyncio.open_connection(
        sock=await dial_first(found, url.port, upstream, None if url.is_address else url.host),
        ssl=leaves.for_upstream() if url.tls else None,
        server_hostname=url.host if url.tls else None,
    )

    async def next_event() -> object:
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await reader.read(_READ_BYTES))
        await asyncio.sleep(0)  # One read may hold thousands of events.
        return event

    try:
        writer.write(http.send(head) + (http.send(h11.Data(request.body)) or b""))
        while not isinstance(reply := await next_event(), h11.Response):
            pass
        body = b""
        # The status decides, so a body that is slow or broken is only cut short.
        with contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(1):
                while len(body) < _KEPT_BYTES and isinstance(data := await next_event(), h11.Data):
                    body += data.data
    finally:
        writer.transport.abort()
    return PostResult(reply.status_code, _first_headers(reply), body[:_KEPT_BYTES])


def _first_headers(reply: h11.Response) -> dict[str, str]:
    kept, room = {}, _KEPT_BYTES
    for name, value in reply.headers:
        if (room := room - len(name) - len(value) - 4) >= 0:
            kept[name.decode()] = value.decode("latin-1")
    return kept
