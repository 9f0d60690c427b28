"""The host-guest wire format, through the real readers of both sides."""

import asyncio
import contextlib
import socket
import threading

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import GuestRefusal, GuestUnavailable, InvalidRequest
from engine.guest.channel import Channel
from envd import framing, server, wire
from envd.connection import Connection
from tests.support.strategies import json_values, split

INT64 = st.integers(-(2**63), 2**63 - 1)


def values_of(kind):
    info = msgspec.inspect
    match kind:
        case info.StructType():
            return st.builds(
                kind.cls, **{field.name: values_of(field.type) for field in kind.fields}
            )
        case info.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case info.ListType():
            return st.lists(values_of(kind.item_type), max_size=3)
        case info.DictType():
            return st.dictionaries(st.text(), values_of(kind.value_type), max_size=3)
        case info.LiteralType():
            return st.sampled_from(kind.values)
    simple = {info.IntType: INT64, info.StrType: st.text(), info.BytesType: st.binary()}
    simple[info.FloatType] = st.floats(allow_nan=False)
    return (simple | {info.BoolType: st.booleans(), info.NoneType: st.none()})[type(kind)]


KINDS = [kind for kind in wire.Message.__subclasses__() if kind is not wire.Failure]
messages = st.one_of(*(values_of(msgspec.inspect.type_info(kind)) for kind in KINDS))
future_names = st.text(max_size=8).map("future_".__add__)
future_fields = st.dictionaries(future_names, json_values, max_size=3)


def raw_frame(fields):
    payload = msgspec.msgpack.encode(fields)
    return framing.HEADER.pack(framing.MESSAGE, len(payload)) + payload


def with_fields(message, extra):
    return raw_frame(msgspec.to_builtins(message, builtin_types=(bytes,)) | extra)


def host_reads(pieces):
    """Return the frames that the host gets, and the error that ends them."""

    async def read():
        reader, frames = asyncio.StreamReader(), []
        channel = Channel(reader, None, lambda: GuestUnavailable("closed"))

        async def feed():
            for piece in pieces:
                reader.feed_data(piece)
                await asyncio.sleep(0)
            reader.feed_eof()

        feeding = asyncio.create_task(feed())
        try:
            while True:
                frames.append(await channel.receive(wire.Message, bytes))
        except (GuestUnavailable, GuestRefusal) as error:
            await feeding
            return frames, str(error)

    return asyncio.run(read())


@contextlib.contextmanager
def daemon():
    """A connection to envd's real serving loop.

    It runs on the test machine, so these tests send it no request that would change anything.
    """
    ours, theirs = socket.socketpair()
    serving = threading.Thread(target=server.serve_connection, args=(Connection(theirs),))
    serving.start()
    with ours:
        yield Connection(ours)
    serving.join()


@given(st.lists(messages | st.binary(), max_size=5), st.data())
def test_frames_reach_the_host_however_they_are_split(frames, data):
    pieces = data.draw(split(b"".join(map(framing.encode, frames))))
    assert host_reads(pieces) == (frames, "closed")


@given(st.lists(messages | st.binary(), max_size=5), st.data())
def test_frames_reach_the_guest_however_they_are_split(frames, data):
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM)
    with ours, theirs:
        for piece in data.draw(split(b"".join(map(framing.encode, frames)))):
            ours.sendall(piece)
        assert [Connection(theirs).receive() for _ in frames] == frames


@given(messages, future_fields, future_names)
def test_the_host_skips_a_newer_daemons_messages_and_fields(message, extra, op):
    stream = raw_frame({"op": op, **extra}) + with_fields(message, extra)
    assert host_reads([stream]) == ([message], "closed")


@given(future_fields, future_names)
def test_the_daemon_refuses_a_newer_hosts_operation_and_ignores_its_fields(extra, op):
    with daemon() as connection:
        connection.socket.sendall(raw_frame({"op": op, **extra}) + with_fields(wire.Hello(), extra))
        refusal, greeting = connection.receive(), connection.receive()
    assert refusal.code == "unimplemented" and op in refusal.message
    assert {"Init", "Start", "ReadFile"} <= set(
        greeting.operations
    ) and op not in greeting.operations


@given(
    st.binary() | json_values.map(raw_frame) | st.binary().map(lambda b: b"\0\0\0\0\5" + b),
    st.data(),
)
def test_garbage_gets_the_same_verdict_however_it_is_split(garbage, data):
    assert host_reads(data.draw(split(garbage))) == host_reads([garbage])


def test_an_oversized_frame_is_refused_by_its_header():
    assert "over the" in host_reads([framing.HEADER.pack(framing.DATA, framing.MAX_PAYLOAD + 1)])[1]


def test_deep_nesting_is_refused():
    payload = b"\x82\xa1x" + b"\x91" * 500_000 + b"\x00\xa2op\xa4Done"
    assert (
        "malformed" in host_reads([framing.HEADER.pack(framing.MESSAGE, len(payload)) + payload])[1]
    )


async def test_a_request_too_large_for_a_frame_is_the_callers_error():
    ours, theirs = socket.socketpair()
    with theirs:
        channel = Channel(*await asyncio.open_connection(sock=ours), GuestUnavailable)
        with pytest.raises(InvalidRequest, match="too large"):
            await channel.send(wire.Stat("x" * framing.MAX_PAYLOAD))
        channel.writer.close()
