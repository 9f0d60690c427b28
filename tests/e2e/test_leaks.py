import asyncio
import contextlib
import os
import random
import time
from pathlib import Path

from e2b import AsyncSandbox

from e2b_compat.server.launcher import children_of
from tests.support.lines import line_to_each_worker
from tests.support.waiting import eventually


def connections(server):
    """Return the server's sockets to clients, which stay open because the SDK pools them."""
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    return {f"socket:[{row[9]}]" for row in rows if int(row[1].split(":")[1], 16) == server.port}


def holdings(server):
    clients = connections(server)
    return {
        "descriptors": [
            sorted(
                name.partition("[")[0] for name in server.descriptors(pid) if name not in clients
            )
            for pid in (server.process.pid, server.api_pid())
        ],
        "the gateway's descriptors": len(server.descriptors(server.gateway_pid())),
        "children": sorted(children_of(server.process.pid)),
        "cgroups": server.cgroups(),
        "files": sorted(os.fspath(path) for path in server.data.rglob("*")),
        "mounts": Path("/proc/self/mounts").read_text().count(str(server.data)),
    }


def settled_holdings(server):
    """Return what the server holds, once two readings agree.

    One reading could catch the short-lived program that the server runs every few seconds.
    """
    while True:
        first = holdings(server)
        time.sleep(1)
        if holdings(server) == first:
            return first


def assert_holdings_return_to(server, before):
    with contextlib.suppress(AssertionError):
        eventually(lambda: holdings(server) == before)
        return
    assert holdings(server) == before


async def link_the_workers(server):
    """Have each API worker call the others, since they link up at first use and stay linked."""
    async with await AsyncSandbox.create(timeout=3600, request_timeout=300) as sandbox:
        with line_to_each_worker(server) as lines:
            for line in lines:
                assert line("GET", f"/sandboxes/{sandbox.sandbox_id}/logs")[0] == 200


async def test_200_creates_and_kills_some_cancelled_leave_nothing(server):
    draw, lanes, cancelled = random.Random(7), asyncio.Semaphore(3), 0

    async def cycle(number):
        nonlocal cancelled
        async with lanes:
            creating = asyncio.create_task(AsyncSandbox.create(timeout=3600, request_timeout=300))
            if number % 4 == 1:
                await asyncio.sleep(draw.uniform(0.01, 0.1))
                cancelled += creating.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                sandbox = await creating
                if number % 10 == 0:
                    await sandbox.commands.run("sleep 99", background=True)
                assert await sandbox.kill()

    server.restart()
    await link_the_workers(server)
    await cycle(0)
    before = settled_holdings(server)
    await asyncio.gather(*map(cycle, range(200)))
    assert cancelled > 25
    # A create that was answered just as its caller gave up has made a sandbox, rightly.
    answered = server.listed()
    assert len(answered) < cancelled / 4
    for sandbox_id in answered:
        await AsyncSandbox.kill(sandbox_id)
    await asyncio.to_thread(assert_holdings_return_to, server, before)
    assert not server.listed()
