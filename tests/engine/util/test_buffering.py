import asyncio
import contextlib
import functools
import socket
import ssl

import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.server import tls
from engine import Egress, buffers, make_ca, public_part
from engine.egress.gateway import flow, interception, leaves, listeners, sockets
from engine.egress.gateway.route import Route
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Plan, Site
from tests.support.waiting import until

holders = st.sampled_from([None, "a", "b"])


@given(st.lists(st.tuples(st.integers(0, 9), holders, st.sampled_from("xy"), st.integers(0, 999))))
def test_the_limit_holds_and_a_modest_holder_is_never_cut(steps):
    ledger, cut = buffers.Ledger(1000), []
    modest = buffers.Account(ledger, 100, functools.partial(cut.append, "modest"), "modest")
    accounts = [buffers.Account(ledger, 10, functools.partial(cut.append, n)) for n in range(10)]
    for number, holder, kind, size in steps:
        accounts[number].assign(holder)
        accounts[number].note(kind, size) if size else accounts[number].forget(kind)
        kept = [each for n, each in enumerate(accounts) if n not in cut]
        assert ledger.total == 100 + sum(each.size for each in kept) <= 1000
    for account in (modest, *accounts):
        account.close()
    assert ledger.total == 0 and "modest" not in cut and len(set(cut)) == len(cut)


@pytest.mark.parametrize("inspected", [True, False])
def test_the_gateway_cuts_the_stalled_flows_of_the_greediest_sandbox(
    inspected, tmp_path, monkeypatch
):
    ledger, authority = buffers.Ledger(4 * 2**20), make_ca("guest")
    origin_tls, origin_ca = tls.issue_private(tmp_path, "a.test")
    origin, writers = socket.create_server(("127.0.0.1", 0)), []
    trust = ssl.create_default_context(cadata=origin_ca + public_part(authority))

    async def dial(_route):
        return sockets.prepare(socket.create_connection(origin.getsockname()))

    async def carry(route, guest):
        route.name, route.port = "x.a.test", 443
        if inspected:
            await interception.intercept(route, guest)
        else:
            with await route.dial() as upstream:
                await flow._splice(route, guest, upstream, named=True)

    monkeypatch.setattr(listeners.Listeners, "_ledger", ledger)
    monkeypatch.setattr(listeners, "serve_flow", carry)
    monkeypatch.setattr(Route, "dial", dial)
    monkeypatch.setattr(leaves, "for_origin", lambda **_: trust)

    async def answer(reader, writer):
        writers.append(writer)
        with contextlib.suppress(OSError, EOFError):
            while size := int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:]):
                writer.write(b"HTTP/1.1 200 \r\ncontent-length: %d\r\n\r\n" % size + b"x" * size)

    def new_sandbox():
        tcp, decisions = socket.create_server(("127.0.0.1", 0)), []
        plan = Plan(Egress(), {}, authority)
        tenant = Tenant(plan, Site(), lambda each: decisions.append(each.reason) or True)
        served = listeners.Listeners(tenant, tcp, socket.socket(type=socket.SOCK_DGRAM))
        return served, tcp.getsockname(), decisions

    async def connect(address):
        streams = await asyncio.open_connection(*address, ssl=trust, server_hostname="x.a.test")
        writers.append(streams[1])
        return streams

    def get(writer, size):
        writer.write(b"GET /%d HTTP/1.1\r\nhost: x.a.test\r\n\r\n" % size)

    async def run():
        server = await asyncio.start_server(answer, sock=origin, ssl=origin_tls)
        (greedy, address, cut), (modest, modest_address, spared) = new_sandbox(), new_sandbox()
        reader, writer = await connect(modest_address)
        for _ in range(40):
            with contextlib.suppress(OSError):
                get((await connect(address))[1], 2**20)
        await until(lambda: "too_many_connections" in cut)
        get(writer, 3)
        assert b"200" in await reader.readuntil(b"xxx") and "too_many_connections" not in spared
        await greedy.close()
        await modest.close()
        server.close()
        for each in writers:
            each.transport.abort()

    uvloop.run(run())
    assert ledger.total == 0
