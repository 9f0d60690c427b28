"""Calls over a link, from the real client and from a hostile one."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterable
from typing import Protocol

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Client, EngineApi, ProtocolError, errors, serve_calls
from engine.api import Owner
from engine.remote import frames, server
from engine.remote.methods import methods_of
from tests.support.waiting import until


class Interface(Protocol):
    async def echo(self, owner: Owner, data: bytes = b"usual") -> bytes: ...

    async def wait(self, owner: Owner) -> None: ...

    async def page(self, owner: Owner, limit: int) -> None: ...

    async def fail(self, failure: errors.Failure | None) -> None: ...

    async def open(self, greeting: bytes) -> socket.socket: ...

    async def count(self, content: AsyncIterable[bytes]) -> int: ...


class Implementation:
    def __init__(self):
        self.waiting = self.echoed = 0

    async def echo(self, owner, data):
        self.echoed += 1
        return data

    async def wait(self, owner):
        self.waiting += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.waiting -= 1

    async def page(self, owner, limit):
        if owner == "slow":
            await self.wait(owner)

    async def fail(self, failure):
        raise failure.error() if failure else KeyError("private")

    async def open(self, greeting):
        ours, theirs = socket.socketpair()
        with ours:
            ours.send(greeting)
        return theirs

    async def count(self, content):
        return sum([len(chunk) async for chunk in content])

    async def unlisted(self):
        raise AssertionError("it was called")


@pytest.fixture
async def served():
    """Yields the caller's socket, the implementation, and the task that serves it."""
    ours, theirs = socket.socketpair()
    implementation = Implementation()
    serving = asyncio.create_task(serve_calls(theirs, Interface, implementation))
    with ours:
        yield ours, implementation, serving
    with contextlib.suppress(ProtocolError):
        await serving


@pytest.fixture
async def proxy(served):
    with contextlib.closing(Client(served[0], Interface)) as client:
        yield client.proxy


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def request(call, method, **arguments):
    encoded = msgspec.Raw(msgspec.msgpack.encode(arguments))
    return frames.encode(frames.Request(call, method, encoded))


async def test_values_sockets_and_streams_reach_their_own_calls(proxy):
    async def content():
        for size in (0, 1, 3 * frames.MAX_REQUEST_BYTES):
            yield bytes(size)

    async def greeting(number):
        with await proxy.open(b"%d" % number) as sock:
            return int(sock.recv(9))

    before, large = descriptors(), os.urandom(2**20)
    results = await asyncio.gather(
        proxy.echo("a"),
        proxy.echo("a", data=large),
        proxy.count(content()),
        *map(greeting, range(300)),
    )
    assert results == [b"usual", large, 3 * frames.MAX_REQUEST_BYTES + 1, *range(300)]
    assert descriptors() == before


async def test_an_error_keeps_its_class_and_a_bug_tells_the_caller_nothing(proxy, caplog):
    for error in (
        errors.OverQuota("full"),
        errors.TemplateMissing("no", "name"),
        errors.GuestRefusal("code", "no"),
    ):
        with pytest.raises(type(error)) as raised:
            await proxy.fail(errors.Failure.of(error))
        assert (raised.value.args, vars(raised.value)) == (error.args, vars(error))
    with pytest.raises(errors.HostError, match=r"^internal error"):
        await proxy.fail(None)
    assert "KeyError" in caplog.text


async def test_a_cancelled_call_is_cancelled_on_the_other_side_and_leaks_no_socket(served, proxy):
    before = descriptors()
    calls = [asyncio.create_task(proxy.wait("a"))]
    await until(lambda: served[1].waiting)
    calls.append(asyncio.create_task(proxy.open(b"late")))
    await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    await until(lambda: not served[1].waiting)
    assert await proxy.echo("a") and descriptors() == before


async def test_the_end_of_the_link_ends_the_calls_on_both_sides(served, proxy):
    call = asyncio.create_task(proxy.wait("a"))
    await until(lambda: served[1].waiting)
    served[0].shutdown(socket.SHUT_RDWR)
    with pytest.raises(errors.ShuttingDown):
        await call
    await served[2]
    assert not served[1].waiting


@pytest.mark.parametrize(
    "arguments",
    [("../a",), ("",), ("*",), ("a\n",), (7,), ("a", "text"), (), (10**30,), ("a", bytes(2**23))],
    ids=lambda arguments: repr(arguments)[:20],
)
async def test_wrong_arguments_are_refused_and_the_link_stays(served, proxy, arguments):
    with pytest.raises(errors.InvalidRequest):
        await proxy.echo(*arguments)
    assert served[1].echoed == 0 and await proxy.echo("a")


async def test_one_owners_calls_leave_room_for_anothers(served, proxy, monkeypatch):
    monkeypatch.setattr(server, "MAX_BYTES_EACH", 2**20)
    calls = [asyncio.create_task(proxy.wait("a")) for _ in range(64)]
    await until(lambda: served[1].waiting == 64)
    with pytest.raises(errors.HostFull):
        await proxy.echo("a")
    assert await proxy.echo("b")
    calls.pop().cancel()
    await until(lambda: served[1].waiting == 63)
    assert await proxy.echo("a")
    for call in calls:
        call.cancel()


async def test_one_owners_slow_pages_do_not_hold_up_anothers(served, proxy):
    calls = [asyncio.create_task(proxy.page("slow", 1)) for _ in range(9)]
    await until(lambda: served[1].waiting)
    await proxy.page("other", 1)
    assert served[1].waiting == 1
    for call in calls:
        call.cancel()


@pytest.mark.parametrize("method", ["unlisted", "__init__", "echo.__func__"])
async def test_only_the_interfaces_methods_can_be_called(served, method):
    reader, writer = await asyncio.open_connection(sock=served[0].dup())
    writer.write(request(1, method))
    [refusal] = frames.FrameReader(frames.FromServer, 999).feed(await reader.read(999))
    writer.close()
    assert "there is no method" in refusal.failure.message


@pytest.mark.parametrize(
    "data",
    [
        (frames.MAX_REQUEST_BYTES + 1).to_bytes(4),
        bytes(4),
        b"\0\0\0\1\xc1",
        frames.encode(frames.More(1)),
        request(1, "wait", owner="a") * 2,
        (100_020).to_bytes(4) + b"\x94\xa7Request\x01\xa4echo" + b"\x91" * 100_004 + b"\0",
    ],
    ids=["too long", "empty", "garbage", "a server's frame", "a number in use", "deeply nested"],
)
async def test_a_frame_that_makes_no_sense_closes_the_link(served, data):
    served[0].setblocking(False)
    await asyncio.get_running_loop().sock_sendall(served[0], data)
    with pytest.raises(ProtocolError):
        await served[2]


async def test_descriptors_from_the_caller_are_never_accepted(served):
    await asyncio.sleep(0)
    before = descriptors()
    socket.send_fds(served[0], [request(1, "echo", owner="a")], [0, 1, 2])
    await until(lambda: served[1].echoed)
    assert descriptors() == before


async def test_a_caller_that_reads_no_replies_is_no_longer_read_from(served):
    served[0].setblocking(False)
    refused = 0
    for call in range(2000):
        try:
            served[0].send(request(call, "echo", owner="a", data=bytes(10_000)))
        except BlockingIOError:
            refused += 1
        await asyncio.sleep(0)
    assert 0 < served[1].echoed < 200 and refused > 1500


@given(st.lists(st.binary(max_size=40)), st.integers(1, 50))
def test_frames_survive_any_split(payloads, size):
    sent = [frames.Chunk(number, data) for number, data in enumerate(payloads)]
    stream, reader = b"".join(map(frames.encode, sent)), frames.FrameReader(frames.FromCaller, 99)
    pieces = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [frame for piece in pieces for frame in reader.feed(piece)] == sent


@given(st.binary(max_size=60))
def test_any_bytes_are_a_frame_or_a_protocol_error(payload):
    reader = frames.FrameReader(frames.FromCaller, 99)
    with contextlib.suppress(ProtocolError):
        [frame] = reader.feed(len(payload).to_bytes(4) + payload)
        assert isinstance(frame, frames.FromCaller)


def test_every_owner_that_the_engine_takes_is_checked_and_no_argument_is_of_an_open_type():
    for name, method in methods_of(EngineApi).items():
        described = msgspec.inspect.type_info(method.arguments.type)
        assert "AnyType" not in repr(described) and "CustomType" not in repr(described), name
        for field in described.fields:
            assert not field.name.startswith("owner") or "a-z0-9" in repr(field.type), name
