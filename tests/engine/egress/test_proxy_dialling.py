"""The gateway's way through proxies, against scripted ones on loopback."""

import asyncio
import base64
import contextlib
import functools
import queue
import random
import socket
import threading

import dns.message
import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.egress.gateway import (
    connect_method,
    dialling,
    dns_service,
    posting,
    resolver,
    sockets,
    socks,
    tls_hop,
)
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.route import Route
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Plan, Post, Site
from engine.egress.policy import EVERYTHING
from engine.egress.upstream import STAND_IN, make_upstream_proxy
from engine.egress.validation import make_egress, make_egress_proxy
from engine.records import ProxyTls
from engine.util import certificates
from tests.support import proxies
from tests.support.waiting import until

PUBLIC, SECOND, PRIVATE = "93.184.1.10", "93.184.1.11", "10.9.8.7"
HOSTS_RESOLVER, CALLERS_RESOLVER = "93.184.1.53", "93.184.1.54"
ZONE = {
    "a.test": [PUBLIC],
    "two.test": [PUBLIC, SECOND],
    "intranet.test": [PRIVATE],
    "mixed.test": [PUBLIC, PRIVATE],
    "socks.test": ["127.0.0.1"],
}
CA = certificates.public_part(proxies.PRIVATE_CA)
OK = b"HTTP/1.1 200 OK\r\n\r\n"
SOCKS_OK = b"\5\0\0\1" + bytes(6)


def on_uvloop(test):
    """Run a test on the gateway's kind of loop."""

    @functools.wraps(test)
    def run(*positional, **named):
        uvloop.run(asyncio.wait_for(test(*positional, **named), 60))

    return run


@pytest.fixture(autouse=True)
def dialled(monkeypatch):
    """Answers lookups from `ZONE`, and records connections, of which only loopback's are made."""

    async def addresses(name, resolvers):
        if name.startswith("silent"):
            await asyncio.Event().wait()
        return [SECOND] if resolvers == [CALLERS_RESOLVER] else ZONE.get(name)

    async def connect(sock, address, port):
        made.append(address)
        if address != "127.0.0.1":
            raise ConnectionRefusedError
        await really_connect(sock, address, port)

    made, really_connect = [], dialling.connect
    monkeypatch.setattr(resolver, "addresses", addresses)
    monkeypatch.setattr(dialling, "connect", connect)
    return made


@pytest.fixture
def listen():
    with contextlib.ExitStack() as stack:
        yield lambda serve: stack.enter_context(
            proxies.serving(socket.create_server(("127.0.0.1", 0)), serve)
        )


@pytest.fixture
def upstream(listen):
    """Return a site whose proxy gives these replies in turn, and the requests that it gets."""

    def start(*exceptions, replies=(), resolves=False, **site):
        def serve(peer):
            heads.append(peer.recv(4096).decode())
            peer.sendall(next(waiting, OK))

        heads, waiting = [], iter(replies)
        url = f"http://u:p%40ss@proxy.test:{listen(serve)}"
        proxy = make_upstream_proxy(url, exceptions, resolves=resolves)
        return Site([HOSTS_RESOLVER], proxy=proxy, proxy_addresses=["127.0.0.1"], **site), heads

    return start


def targets(heads):
    return [each.split()[1] for each in heads]


def route_to(site, address, port=443, name=None, **network):
    route = Route(Tenant(Plan(make_egress(**network), {}, b""), site, bool), address, port)
    route.name = name
    route.judge()
    return route


async def outcome(route):
    try:
        with await route.dial():
            return "connected"
    except Refused as refusal:
        assert "p@ss" not in str(refusal) and "127.0.0.1" not in str(refusal)
        return refusal.reason


async def read_all(sock):
    data = bytearray()
    while more := await asyncio.get_running_loop().sock_recv(sock, 2**20):
        data += more
    return bytes(data)


async def converse(ask, reply, cuts):
    """Give `ask` a reply in pieces. Return what it left unread, or why it gave up."""

    async def answer():
        ends = sorted(each % (len(reply) + 1) for each in cuts)
        for start, end in zip([0, *ends], [*ends, None], strict=True):
            await asyncio.get_running_loop().sock_sendall(theirs, reply[start:end])
            for _ in range(8):
                await asyncio.sleep(0)
        theirs.shutdown(socket.SHUT_WR)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        answering = asyncio.create_task(answer())
        try:
            await ask(ours)
            return await read_all(ours)
        except Refused as refusal:
            return refusal.reason
        except EOFError:
            return "ended"
        finally:
            await answering


def ask_http(sock):
    return connect_method.ask(sock, "a.test", 443, b"")


def ask_socks(sock):
    return socks.ask(sock, "a.test", 443, "u", "p")


REPLIES = [
    (ask_http, OK, None),
    (ask_http, b"HTTP/1.0 200 Connection established\nVia: x\n\n", None),
    (ask_http, b"HTTP/1.1 100 Wait\r\n\r\nHTTP/1.1 204 \r\nContent-Length: 9\r\n\r\n", None),
    (ask_http, b"HTTP/1.1 407 Who?\r\nContent-Length: 99\r\n\r\n", "proxy_auth_failed"),
    (ask_http, b"HTTP/1.1 403 No\r\n\r\n", "proxy_refused"),
    (ask_http, b"HTTP/1.1 302 Sign in\r\n\r\n", "proxy_refused"),
    (ask_http, b"HTTP/1.1 503 Down\r\n\r\n", "unreachable"),
    (ask_http, b"HTTP/1.1 101 What\r\n\r\n", "bad_proxy_reply"),
    (ask_http, b"SSH-2.0-x\r\n\r\n", "bad_proxy_reply"),
    (ask_socks, b"\5\0" + SOCKS_OK, None),
    (ask_socks, b"\5\2\1\0\5\0\0\4" + bytes(18), None),
    (ask_socks, b"\5\0\5\0\0\3\3abc\0\0", None),
    (ask_socks, b"\5\2\1\1", "proxy_auth_failed"),
    (ask_socks, b"\5\xff", "proxy_auth_failed"),
    (ask_socks, b"\5\0\5\2", "proxy_refused"),
    (ask_socks, b"\5\0\5\5", "unreachable"),
    (ask_socks, b"\5\1", "bad_proxy_reply"),
    (ask_socks, b"\5\0\5\0\0\2", "bad_proxy_reply"),
    (ask_socks, OK, "bad_proxy_reply"),
]


@pytest.mark.parametrize(("ask", "reply", "reason"), REPLIES)
@on_uvloop
async def test_a_reply_reads_the_same_at_every_split_and_the_tunnel_loses_no_byte(
    ask, reply, reason
):
    early = b"SSH-2.0-early\r\n\r\n"
    for cut in range(len(reply + early)):
        assert await converse(ask, reply + early, [cut]) == (reason or early)
    for cut in range(0 if reason else len(reply)):
        assert await converse(ask, reply[:cut], []) == "ended"


@given(st.sampled_from(REPLIES), st.integers(0, 60), st.binary(max_size=9), st.lists(st.integers()))
def test_a_damaged_reply_is_refused_or_read_the_same_in_any_pieces(sample, place, junk, cuts):
    ask, reply, _ = sample
    place %= len(reply)
    reply = reply[:place] + junk + reply[place + 1 :]
    whole, split = (uvloop.run(converse(ask, reply, each)) for each in ([], cuts))
    assert whole == split and (isinstance(whole, str) or reply.endswith(whole))


@on_uvloop
async def test_an_endless_reply_is_refused():
    assert await converse(ask_http, b"HTTP/1.1 100 \r\n\r\n" * 4000, []) == "bad_proxy_reply"


@on_uvloop
async def test_the_proxy_is_asked_for_each_vetted_address_with_the_credentials(upstream, dialled):
    site, heads = upstream(replies=[b"HTTP/1.1 503 Down\r\n\r\n"])
    named = {"allow": ["*.test"], "deny": [EVERYTHING]}
    assert await outcome(route_to(site, PUBLIC, name="two.test", **named)) == "connected"
    assert await outcome(route_to(site, PUBLIC, name="intranet.test", **named)) == "private_address"
    assert targets(heads) == [f"{PUBLIC}:443", f"{SECOND}:443"] and set(dialled) == {"127.0.0.1"}
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'u:p@ss').decode()}\r\n" in heads[0]


@on_uvloop
async def test_a_failing_proxy_is_never_bypassed(upstream, dialled):
    site, _ = upstream(replies=[b"HTTP/1.1 407 p@ss\r\n\r\n", b""])
    assert await outcome(route_to(site, PUBLIC)) == "proxy_auth_failed"
    assert await outcome(route_to(site, PUBLIC)) == "bad_proxy_reply"
    for addresses in ([], ["127.0.0.9"]):
        lost = replace(site, proxy_addresses=addresses)
        assert await outcome(route_to(lost, PUBLIC)) == "proxy_unreachable"
    assert PUBLIC not in dialled


@on_uvloop
async def test_exceptions_mirrors_and_opened_networks_are_dialled_directly(upstream, dialled):
    opened = {"exceptions": [(PRIVATE, None)], "mirrors": {"mirror.test": ["10.0.0.1"]}}
    site, heads = upstream("a.test", resolves=True, **opened)
    await outcome(route_to(site, SECOND, name="a.test", dns_servers=[CALLERS_RESOLVER]))
    await outcome(route_to(site, "10.0.0.1", name="mirror.test"))
    await outcome(route_to(site, STAND_IN, name="intranet.test"))
    assert dialled == [PUBLIC, "10.0.0.1", PRIVATE] and not heads
    await outcome(route_to(site, SECOND, name="a.test", allow=[SECOND], deny=[EVERYTHING]))
    assert targets(heads) == [f"{SECOND}:443"]


@on_uvloop
async def test_a_proxy_that_resolves_gets_names_that_are_not_known_to_be_private(upstream):
    site, heads = upstream(resolves=True)
    for name in ("intranet.test", "mixed.test"):
        route = route_to(site, STAND_IN, name=name, dns_servers=[CALLERS_RESOLVER])
        assert await outcome(route) == "private_address"
    await outcome(route_to(site, STAND_IN, name="unknown.test"))
    await outcome(route_to(site, PUBLIC, name="a.test", allow=[PUBLIC], deny=[EVERYTHING]))
    await outcome(route := route_to(site, PUBLIC, name="a.test"))
    assert targets(heads) == ["unknown.test:443", f"{PUBLIC}:443", "a.test:443"]
    assert not route.revoked()
    route.tenant.adopt(Plan(make_egress(deny=[SECOND]), {}, b""), site)
    assert route.revoked()  # The proxy may have chosen that address.


@on_uvloop
async def test_a_name_that_the_host_cannot_resolve_gets_the_stand_in(upstream, monkeypatch):
    async def look_up(name, **network):
        tenant = route_to(site, PUBLIC, **network).tenant
        query = dns.message.make_query(name, "A").to_wire()
        reply = dns.message.from_wire(await dns_service.answer(tenant, query, "169.254.0.22", 512))
        return [each.address for records in reply.answer for each in records]

    monkeypatch.setattr(dns_service, "_STAND_IN_AFTER_S", 0.01)
    site, _ = upstream(resolves=True)
    assert await look_up("unknown.test") == await look_up("silent.test") == [STAND_IN]
    assert await look_up("a.test") == [PUBLIC]
    assert await look_up("intranet.test") == await look_up("wiki") == []
    assert await look_up("unknown.test", allow=["a.test"], deny=[EVERYTHING]) == []


@on_uvloop
async def test_a_silent_resolver_is_waited_for_only_once(monkeypatch):
    monkeypatch.setattr(resolver, "_silent_until", {})
    for patience_s in (0.01, 3600):
        monkeypatch.setattr(resolver, "_PATIENCE_S", patience_s)
        assert await resolver.addresses_if_any("silent.test", [HOSTS_RESOLVER]) == []


@on_uvloop
async def test_a_webhook_obeys_the_floor_and_says_why_the_proxy_failed(upstream):
    site, heads = upstream(resolves=True, replies=[b"HTTP/1.1 403 No\r\n\r\n"])
    hosts = ("mixed.test", "localhost", "unknown.test:8080")
    results = [await posting.post(Post(0, f"http://{each}", {}, b""), site) for each in hosts]
    assert [each.failure for each in results] == ["refused", "dns", "transport"]
    assert "proxy_refused" in results[2].message and targets(heads) == ["unknown.test:8080"]


@pytest.fixture
def socks_proxy(listen):
    """Return a SOCKS5 proxy, a site that lets it be dialled, and the messages that it gets."""

    def serve(peer):
        for reply in (b"\5\2", b"\1\0", SOCKS_OK):
            got.append(peer.recv(1024))
            peer.sendall(reply)

    got, port = [], listen(serve)
    site = Site([HOSTS_RESOLVER], exceptions=[("127.0.0.1", port)])
    return make_egress_proxy(f"socks.test:{port}", "u", "p@ss"), site, got


@on_uvloop
async def test_socks_gets_an_allowed_name_and_otherwise_the_address(socks_proxy):
    proxy, site, got = socks_proxy
    network = {"proxy": proxy, "allow": ["a.test", "intranet.test", SECOND], "deny": [EVERYTHING]}
    assert await outcome(route_to(site, SECOND, name="a.test", **network)) == "connected"
    assert await outcome(route_to(site, SECOND, name="two.test", **network)) == "connected"
    route = route_to(site, SECOND, name="intranet.test", **network)
    assert await outcome(route) == "private_address"
    assert got[:3] == [b"\5\2\0\2", b"\1\1u\4p@ss", b"\5\1\0\3\6a.test\1\xbb"]
    assert got[5:] == [b"\5\1\0\1" + socket.inet_aton(SECOND) + b"\1\xbb"]


@on_uvloop
async def test_socks_fails_closed(socks_proxy, dialled, listen):
    proxy, site, _ = socks_proxy
    assert await outcome(route_to(Site(), PUBLIC, proxy=proxy)) == "proxy_unreachable"
    sealed = replace(proxy, password="", sealed_password=b"x")
    assert await outcome(route_to(site, PUBLIC, proxy=sealed)) == "secret_unusable"
    assert not dialled
    in_tls = replace(proxy, port=listen(lambda peer: peer.sendall(OK)), tls=ProxyTls())
    site = replace(site, exceptions=[("127.0.0.1", None)])
    assert await outcome(route_to(site, PUBLIC, proxy=in_tls)) == "proxy_tls_failed"
    anonymous = make_egress_proxy(proxy.address)
    assert await outcome(route_to(site, PUBLIC, proxy=anonymous)) == "proxy_auth_failed"
    assert PUBLIC not in dialled


def test_any_change_of_the_proxy_revokes_a_flow():
    proxy = make_egress_proxy("a.test:1", "u", "p")
    choices = [None, proxy, replace(proxy, password="q"), replace(proxy, tls=ProxyTls())]
    for old in choices:
        for new in choices:
            route = route_to(Site(), PUBLIC, proxy=old)
            route.tenant.adopt(Plan(make_egress(proxy=new, deny=[SECOND]), {}, b""), Site())
            assert route.revoked() == (old is not new)


@pytest.fixture
def hop(listen):
    """Connects in TLS to a server that runs a script, and at the end finds no socket left open."""

    async def start(script, name="proxy.test", ca=CA):
        def serve(peer):
            with context.wrap_socket(peer, server_side=True, suppress_ragged_eofs=False) as secured:
                script(secured)

        sock = await dialling.dial(None, "127.0.0.1", listen(serve), 5)
        return await dialling._secure("the proxy", sock, name, ca)

    context = proxies.tls_context("proxy.test")
    yield start
    assert not tls_hop._pumps._running


def read_to_the_end(secured):
    """Return what came, and whether its end was announced."""
    data = bytearray()
    try:
        while more := secured.recv(65536):
            data += more
    except OSError:
        return bytes(data), False
    return bytes(data), True


async def pumps_end():
    await until(lambda: not tls_hop._pumps._running)


@pytest.mark.parametrize(("name", "ca"), [("other.test", CA), ("proxy.test", "")])
@on_uvloop
async def test_tls_needs_the_right_name_and_ca(hop, name, ca):
    with pytest.raises(Refused, match="not trusted"):
        await hop(bool, name, ca)


@on_uvloop
async def test_tls_carries_each_direction_to_its_own_end(hop):
    def echo_afterwards(secured):
        secured.sendall(read_to_the_end(secured)[0])
        secured.unwrap()

    data = random.Random(0).randbytes(8 * 2**20)
    with await hop(echo_afterwards) as sock:
        await asyncio.get_running_loop().sock_sendall(sock, data)
        sock.shutdown(socket.SHUT_WR)
        assert await read_all(sock) == data
    await pumps_end()


@pytest.mark.parametrize("gently", [False, True])
@pytest.mark.parametrize("by_transport", [False, True])
@on_uvloop
async def test_the_proxy_learns_whether_a_tls_stream_was_whole(hop, gently, by_transport):
    results = queue.Queue()
    sock = await hop(lambda secured: results.put(read_to_the_end(secured)))
    if gently:
        sockets.end_gently(sock)
    if by_transport:
        _, writer = await asyncio.open_connection(sock=sock)
        writer.write(b"last")
        writer.close()
    else:
        with sock:
            sock.send(b"last")
    data, whole = await asyncio.to_thread(results.get, timeout=30)
    assert whole == gently and (data == b"last" if gently else by_transport or not data)
    await pumps_end()


@on_uvloop
async def test_a_cut_tls_stream_ends_in_a_reset(hop):
    sock = await hop(lambda it: it.sendall(b"part"))
    with sock, pytest.raises(ConnectionResetError):
        await read_all(sock)
    reader, writer = await asyncio.open_connection(sock=await hop(lambda it: it.sendall(b"part")))
    with contextlib.closing(writer), pytest.raises(ConnectionResetError):
        await reader.read()
    await pumps_end()


@on_uvloop
async def test_a_cut_after_a_half_close_cancels_the_flow(hop):
    async def flow():
        with await hop(read_to_the_end) as sock:
            sock.shutdown(socket.SHUT_WR)
            await read_all(sock)

    [task], _ = await asyncio.wait([asyncio.create_task(flow())])
    assert task.cancelled()
    await pumps_end()


@on_uvloop
async def test_closing_stops_a_pump_whose_proxy_reads_nothing(hop, monkeypatch):
    monkeypatch.setattr(tls_hop, "_LINGER_S", 3600)
    released = threading.Event()
    with await hop(lambda _: released.wait()) as sock, pytest.raises(TimeoutError):
        async with asyncio.timeout(0.3):
            await asyncio.get_running_loop().sock_sendall(sock, bytes(256 * 2**20))
    await pumps_end()
    released.set()


@on_uvloop
async def test_socks_in_tls_goes_through_an_upstream_proxy_in_tls(listen, monkeypatch):
    def upstream(peer):
        with outer.wrap_socket(peer, server_side=True) as secured:
            heads.append(secured.recv(4096).decode())
            secured.sendall(OK)
            proxies.relay(secured, socket.create_connection(("127.0.0.1", socks_port)))

    def socks_in_tls(peer):
        with inner.wrap_socket(peer, server_side=True) as secured:
            for reply in (b"\5\0", SOCKS_OK + b"banner"):
                secured.recv(1024)
                secured.sendall(reply)
            secured.unwrap()

    outer, inner = proxies.tls_context("proxy.test"), proxies.tls_context("a.test")
    heads, socks_port, trusting = [], listen(socks_in_tls), tls_hop._context(CA)
    monkeypatch.setattr(tls_hop, "_context", lambda _: trusting)
    proxy = make_upstream_proxy(f"https://proxy.test:{listen(upstream)}")
    site = Site(proxy=proxy, proxy_addresses=["127.0.0.1"])
    route = route_to(site, SECOND, 22, proxy=make_egress_proxy("a.test:1080", tls=ProxyTls()))
    for _ in range(2):
        with await route.dial() as sock:
            assert await read_all(sock) == b"banner"
    assert targets(heads) == [f"{PUBLIC}:1080"] * 2
    await pumps_end()
