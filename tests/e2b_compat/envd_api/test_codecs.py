import asyncio
import contextlib
import gzip
import subprocess
import sys

import msgspec
import pytest
from e2b.envd.process import process_pb
from hypothesis import given
from hypothesis import strategies as st

from e2b_compat.envd_api.codecs import JSON, ProtobufCodec
from e2b_compat.envd_api.compression import inflate
from e2b_compat.envd_api.envelopes import MAX_MESSAGE_BYTES, RpcError
from e2b_compat.envd_api.field_limits import MAX_FIELDS
from e2b_compat.envd_api.process import ProcessRequest, StartRequest, StreamInputRequest
from e2b_compat.http.budget import Budget, Claim
from tests.e2b_compat.http.test_memory import STALLS, Front, rpc
from tests.support.assets import REPOSITORY

KINDS = {"Start": StartRequest, "StreamInput": StreamInputRequest, "SendSignal": ProcessRequest}
starts = st.fixed_dictionaries(
    {
        "process": st.fixed_dictionaries(
            {},
            optional={
                "cmd": st.text(),
                "args": st.lists(st.text()),
                "envs": st.dictionaries(st.text(), st.text()),
                "cwd": st.text(),
            },
        )
    },
    optional={
        "tag": st.text(),
        "stdin": st.booleans(),
        "pty": st.builds(lambda n: {"size": {"cols": n}}, st.integers(0, 2**32 - 1)),
    },
).map(msgspec.json.encode)


def decode(method, data):
    return ProtobufCodec(f"/process.Process/{method}").decode(data, KINDS[method])


def field(number, payload):
    """Any length-delimited field, with its length padded to four bytes."""
    length = [len(payload) >> shift & 127 | (shift < 21) << 7 for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | 2, *length]) + payload


@given(starts)
def test_both_encodings_give_a_method_the_same_request(text):
    binary = process_pb.StartRequest.from_json(text).to_binary()
    from_the_future = field(14, b"\xff") + b"\x78\1\x79" + bytes(8) + b"\x7d" + bytes(4)
    assert decode("Start", binary + from_the_future) == JSON.decode(text, StartRequest)


@given(
    st.sampled_from(sorted(KINDS)),
    st.recursive(
        st.binary(max_size=12),
        lambda inner: st.builds(field, st.integers(0, 5), inner) | st.lists(inner).map(b"".join),
    ),
)
def test_garbage_is_decoded_or_is_the_clients_error(method, garbage):
    try:
        assert isinstance(decode(method, garbage), KINDS[method])
    except RpcError as error:
        assert error.code == "invalid_argument"


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("StreamInput", b"\n\0\x12\0" * MAX_FIELDS),
        ("Start", field(1, b"\x12\2ab" * MAX_FIELDS)),
        ("Start", field(1, field(3, b"\n\0" * MAX_FIELDS))),
    ],
    ids=["events", "arguments", "keys of one variable"],
)
def test_a_message_of_countless_fields_is_not_decoded(method, message):
    with pytest.raises(RpcError, match=f"over {MAX_FIELDS} fields"):
        decode(method, message)


def test_input_that_looks_like_fields_is_not_counted():
    data = b"\n\0" * 2**20
    assert decode("StreamInput", field(2, field(2, field(1, data)))).data.input.stdin == data


@pytest.mark.parametrize("pid", [-1, 2**32, 2**70])
def test_a_guests_impossible_number_is_an_error_of_the_call(pid):
    with pytest.raises(RpcError, match="does not fit"):
        ProtobufCodec("/process.Process/Start").encode({"event": {"start": {"pid": pid}}})


def test_protobuf_is_loaded_on_first_use_and_without_the_sdk():
    program = """if True:
        import sys, e2b_compat.server.api_process
        from e2b_compat.envd_api.codecs import ProtobufCodec
        print("protobuf" in sys.modules)
        ProtobufCodec("/process.Process/List").encode({})
        print("protobuf" in sys.modules, "e2b" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert printed.split() == ["False", "True", "False"]


@given(st.binary(), st.data())
def test_damaged_gzip_never_gives_another_message(message, data):
    whole = gzip.compress(message, mtime=0)
    assert asyncio.run(inflate(whole, None)) == message
    cut = data.draw(st.integers(1, len(whole)))
    with contextlib.suppress(RpcError):
        assert asyncio.run(inflate(whole[:cut] + data.draw(st.binary()), None)) == message


async def test_a_message_takes_room_for_its_inflated_size_and_cannot_lie_about_it():
    packed = gzip.compress(bytes(2**20))
    with Claim(Budget(2**24, 2**24), "a") as claim:
        assert len(await inflate(packed, claim)) == claim.size == 2**20
        with pytest.raises(RpcError, match="gzip"):
            await inflate(packed[:-4] + b"\1\0\0\0", claim)
        with pytest.raises(RpcError, match="over the limit"):
            await inflate(gzip.compress(bytes(MAX_MESSAGE_BYTES + 1)), claim)


async def test_small_gzipped_requests_cannot_outgrow_their_sandboxs_room(tmp_path):
    message = field(1, bytes([8, STALLS])) + field(2, field(1, bytes(MAX_MESSAGE_BYTES - 100)))
    body, front = gzip.compress(message), Front()
    await front.start(tmp_path)
    try:
        for _ in range(20):
            kind = "application/proto\r\ncontent-encoding: gzip"
            await front.send(rpc("SendInput", len(body), kind), body)
        await front.settle()
        assert front.calls == 4 and front.growth_mib() < 64 + 128
    finally:
        await front.stop()
