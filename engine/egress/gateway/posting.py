"""Makes one HTTP request on a team's behalf, to any address that a sandbox could be allowed."""

import asyncio
import contextlib

import h11

from engine.egress.floor import Floor
from engine.egress.gateway import leaves, resolver
from engine.egress.gateway.route import dial_first
from engine.egress.messages import POST_TIMEOUT_S, Post, PostResult, Site
from engine.egress.urls import Url, parse_url

_KEPT_BYTES = 1024  # Of the reply's headers, and again of its body.
_READ_BYTES = 16 * 1024


async def post(request: Post, site: Site) -> PostResult:
    """Redirects are not followed, and each address is checked and then dialled as it is."""
    url, floor = parse_url(request.url), Floor(site.blocked, site.exceptions, site.closed)
    try:
        async with asyncio.timeout(POST_TIMEOUT_S):
            found = (
                [url.host] if url.is_address else await resolver.addresses(url.host, site.resolvers)
            )
            if not found:
                return PostResult(failure="dns", message=f"{url.host} has no IPv4 address")
            if not (addresses := [each for each in found if not floor.blocks(each, url.port)]):
                message = "its address is private or the host's, and the operator has not opened it"
                return PostResult(failure="refused", message=message)
            return await _exchange(request, url, addresses)
    except resolver.LookupFailed:
        return PostResult(failure="dns", message=f"no resolver answered for {url.host}")
    except TimeoutError:
        return PostResult(failure="timeout", message=f"no reply came within {POST_TIMEOUT_S} s")
    except (OSError, ValueError, h11.ProtocolError) as error:
        return PostResult(failure="transport", message=(str(error) or repr(error))[:300])


async def _exchange(request: Post, url: Url, addresses: list[str]) -> PostResult:
    http = h11.Connection(h11.CLIENT)
    headers = request.headers | {"host": url.authority, "content-length": str(len(request.body))}
    head = h11.Request(
        method="POST", target=url.target, headers=[*headers.items(), ("connection", "close")]
    )
    reader, writer = await asyncio.open_connection(
        sock=await dial_first(addresses, url.port),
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
