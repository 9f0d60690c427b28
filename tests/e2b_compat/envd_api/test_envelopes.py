import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.envd_api.envelopes import MAX_MESSAGE_BYTES, EnvelopeReader, RpcError, envelope
from e2b_compat.envd_api.process import StreamInputRequest
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import decode_json
from tests.support.strategies import json_values, split


def read(pieces):
    reader, payloads = EnvelopeReader(), []
    try:
        for piece in pieces:
            for payload in reader.feed(piece):
                payloads.append(payload)
        reader.finish()
    except RpcError as error:
        return payloads, str(error)
    return payloads, None


@given(st.lists(json_values, max_size=5), st.data())
def test_messages_survive_any_split(messages, data):
    payloads, error = read(data.draw(split(b"".join(map(envelope, messages)))))
    assert ([json.loads(payload) for payload in payloads], error) == (messages, None)


@given(st.binary() | st.binary().map(b"\0\0\0\0".__add__), st.data())
def test_garbage_gets_the_same_verdict_however_it_is_split(garbage, data):
    assert read(data.draw(split(garbage))) == read([garbage])


@given(json_values, st.data())
def test_a_cut_message_is_never_taken_for_a_whole(message, data):
    whole = envelope(message)
    payloads, error = read([whole[: data.draw(st.integers(1, len(whole) - 1))]])
    assert not payloads and "middle of a message" in error


@given(st.lists(json_values, min_size=1, max_size=3), st.data())
def test_the_length_of_a_begun_message_is_known_once_its_header_is(messages, data):
    *whole, last = map(envelope, messages)
    reader, cut = EnvelopeReader(), data.draw(st.integers(0, len(last) - 1))
    for piece in data.draw(split(b"".join(whole) + last[:cut])):
        list(reader.feed(piece))
    assert reader.awaited == (None if cut == 0 else 0 if cut < 5 else len(last) - 5)


def test_an_oversized_message_is_refused_by_its_header():
    assert "over the limit" in read([b"\0" + (MAX_MESSAGE_BYTES + 1).to_bytes(4, "big")])[1]


@given(st.dictionaries(st.text().map("future".__add__), json_values))
def test_unknown_fields_are_ignored_at_every_level(extra):
    message = {"start": {"process": {"pid": "7", **extra}, **extra}, **extra}
    (payload,), _ = read([envelope(message)])
    assert decode_json(payload, StreamInputRequest, strict=False).start.process.pid == 7


@pytest.mark.parametrize("body", [b"[", b"\xff", b'{"start": 1}', b'{"x":' + b"[" * 100_000])
def test_bad_json_is_the_clients_error(body):
    with pytest.raises(ApiError, match="invalid request"):
        decode_json(body, StreamInputRequest)
