"""The parsers of HTTP/2, gRPC and ICMP never crash, however their bytes are damaged or split."""

import asyncio
import contextlib
import socket

import h11
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.redteam.payloads import http2, stream_fields
from engine import Injection
from engine.egress.gateway import http2 as connections
from engine.egress.gateway import packets, requests
from engine.egress.gateway.http2_frames import PREFACE, BrokenFraming, FrameSplitter
from engine.egress.gateway.limits import Shares
from engine.egress.gateway.masking import CompressedMessage, Masker, MessageMasker
from tests.engine.egress.test_egress_parsers import forwarded, mutated
from tests.support.strategies import split

WORDS = [
    "a.test",
    "b.test",
    "/",
    "/x y",
    "GET",
    "POST",
    "CONNECT",
    "https",
    "http",
    "0",
    "2",
    "chunked",
]
NAMES = [
    ":method",
    ":scheme",
    ":authority",
    ":path",
    "host",
    "content-length",
    "te",
    "x",
    "Host",
    "transfer-encoding",
]
texts = st.sampled_from(WORDS) | st.text("a/:\r\n \0", max_size=4)
pairs = st.tuples(st.sampled_from(NAMES) | texts, texts)
fields = st.builds(
    lambda changed, added: [*(dict(stream_fields("a.test")) | dict(changed)).items(), *added],
    st.lists(pairs, max_size=1),
    st.lists(pairs, max_size=2),
)
streams = st.builds(
    lambda head, body, trailers: [head, *body, *trailers],
    fields,
    st.lists(st.binary(max_size=3), max_size=2),
    st.lists(st.lists(pairs, max_size=1), max_size=1),
)
conversations = st.lists(streams, max_size=3).map(lambda each: http2(*each))
frames = st.builds(
    lambda kind, flags, number, payload: (
        len(payload).to_bytes(3) + bytes([kind, flags]) + number.to_bytes(4) + payload
    ),
    st.integers(0, 11),
    st.sampled_from([0, 1, 4, 5, 8, 0x24]),
    st.integers(0, 3),
    st.binary(max_size=12) | st.sampled_from([bytes(4), bytes(5), bytes(8), b"\0\0\0\1"]),
)
inputs = (
    conversations
    | mutated(conversations)
    | st.builds(
        lambda start, more: start + b"".join(more), conversations, st.lists(frames, max_size=4)
    )
)


def split_frames(pieces):
    splitter, found = FrameSplitter(expects_preface=True), []
    try:
        for piece in pieces:
            for frame in splitter.feed(piece):
                found.append(frame.whole)
    except BrokenFraming as error:
        return found, str(error)
    return found, None


@given(inputs | st.binary(), st.data())
def test_frames_are_the_same_however_they_arrive(stream, data):
    found, error = split_frames(data.draw(split(stream)))
    assert (found, error) == split_frames([stream])
    assert not found or stream.startswith(PREFACE + b"".join(found))


class Recording:
    """Stands in for a connection that brings these pieces."""

    lost, unsent_bytes = False, 0

    def __init__(self, pieces):
        self._pieces = iter(pieces)

    async def read(self):
        return next(self._pieces, b"")

    def put(self, data):
        pass

    def note_held(self, size):
        pass


def requests_in(pieces):
    async def receive():
        wire = Recording(pieces)
        await connections.Connection(wire, Shares(), lambda: None, channels.append).receive()

    channels = []
    with contextlib.suppress(BrokenFraming):
        asyncio.run(receive())
    return [(each.headers, each.headers_only, each.trailers) for each in channels]


@given(inputs, st.data())
def test_a_connection_gives_the_same_requests_however_it_arrives(stream, data):
    assert requests_in(data.draw(split(stream))) == requests_in([stream])


@given(inputs)
def test_what_an_origin_hears_gives_no_error_but_broken_framing(stream):
    async def receive():
        connection = connections.Connection(
            Recording([stream[len(PREFACE) :]]), Shares(), lambda: None
        )
        channel = connection.open()
        channel.send_headers(
            [(a.encode(), b.encode()) for a, b in stream_fields("a.test")], ends=True
        )
        with contextlib.suppress(BrokenFraming):
            await connection.receive()
        return connection

    assert asyncio.run(receive()).has_ended


@given(fields, st.booleans())
def test_a_stream_becomes_one_request_for_its_name_or_none(fields, ends):
    try:
        request = requests.from_http2([(a.encode(), b.encode()) for a, b in fields], ends=ends)
        target = requests.check(request, "a.test", 443)
    except requests.Refused:
        return
    assert {value for name, value in fields if name in (":authority", "host")} == {"a.test"}
    headers, _ = requests.upstream_headers(request, "a.test", [], {})
    client = h11.Connection(h11.CLIENT)
    written = client.send(h11.Request(method=request.method, target=target, headers=headers))
    body = b"x" * int(dict(request.headers).get(b"content-length", requests.has_body(request)))
    written += (client.send(h11.Data(body)) if body else b"") + client.send(h11.EndOfMessage())
    ((heard, heard_body),), stopped = forwarded([written])
    assert (heard.method, heard.target, heard_body, stopped) == (request.method, target, body, None)


def test_trailers_cannot_replace_a_host_a_length_or_an_injected_header():
    trailers = [(name, b"1") for name in (b"host", b"content-length", b"x-key", b"x-sum")]
    assert requests.upstream_trailers(trailers, [Injection("X-Key", ["a"])]) == [(b"x-sum", b"1")]


@given(st.lists(st.text("ab\n", max_size=12).map(str.encode), max_size=4), st.data())
def test_each_grpc_message_is_masked_and_released_as_soon_as_it_is_whole(messages, data):
    framed = [len(each).to_bytes(5) + each for each in messages]
    ends = [len(b"".join(framed[:count])) for count in range(len(framed) + 1)]
    masker, fed, released = MessageMasker([b"aba"]), 0, b""
    for piece in data.draw(split(b"".join(framed))):
        fed, released = fed + len(piece), released + masker.feed(piece)
        assert len(released) >= max(end for end in ends if end <= fed)
    assert released == b"".join(map(Masker([b"aba"]).whole, framed)) and not masker.finish()


@given(st.binary(), st.data())
def test_any_grpc_body_is_masked_whole_or_refused_as_compressed(body, data):
    masker = MessageMasker([b"aba"])
    try:
        masked = b"".join(map(masker.feed, data.draw(split(body)))) + masker.finish()
    except CompressedMessage:
        return
    assert len(masked) == len(body) and not (body and body[0] & 1)


def in_ipv4(message, options=b""):
    addresses = socket.inet_aton("1.2.3.4") + socket.inet_aton("5.6.7.8")
    return bytes([0x45 + len(options) // 4]) + bytes(8) + b"\1\0\0" + addresses + options + message


@given(st.sampled_from([0, 8]), st.integers(0, 65535), st.binary(min_size=2), st.integers(0, 10))
def test_an_echo_is_read_back_and_has_a_true_checksum(kind, identifier, rest, option_words):
    message = packets.echo(kind, identifier, rest)
    packet = in_ipv4(message, bytes(4 * option_words))
    assert packets.parse_echo(packet, kind) == ("1.2.3.4", "5.6.7.8", identifier, rest)
    assert packets.parse_echo(packet, 8 - kind) is None
    total = sum(
        int.from_bytes(message[at : at + 2].ljust(2, b"\0")) for at in range(0, len(message), 2)
    )
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    assert total == 0xFFFF


@given(mutated(st.just(in_ipv4(packets.echo(8, 1, b"data")))) | st.binary())
def test_a_damaged_packet_is_an_echo_request_or_nothing(packet):
    if echo := packets.parse_echo(packet, packets.ECHO_REQUEST):
        assert packet[9] == socket.IPPROTO_ICMP and len(echo.rest) >= 2
        assert packet[: -len(echo.rest)][-6:-4] == b"\x08\0"
