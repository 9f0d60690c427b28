"""Frames of the host-guest protocol, with no I/O.

A frame is a kind byte, a four-byte big-endian length and a payload: one MessagePack message, or
bulk bytes as they are.
"""

import struct
from typing import NamedTuple

import msgspec

from envd import wire

MESSAGE, DATA = 0, 1
HEADER = struct.Struct(">BI")
MAX_PAYLOAD = 2 * 1024 * 1024
CHUNK = 256 * 1024


class FrameError(Exception):
    """The peer broke the protocol, and the connection is of no further use."""


class FrameTooLarge(ValueError):
    """A message of ours does not fit a frame. Nothing was sent."""


class Unknown(NamedTuple):
    """A message of a type that we do not know, sent by a newer peer."""

    op: str


Frame = wire.Message | Unknown | bytes


class _Tag(msgspec.Struct):
    op: str


_encode = msgspec.msgpack.Encoder().encode
_decode_tag = msgspec.msgpack.Decoder(_Tag).decode
_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in wire.Message.__subclasses__()}


def encode(frame: wire.Message | bytes) -> bytes:
    kind, payload = (DATA, frame) if isinstance(frame, bytes) else (MESSAGE, _encode(frame))
    if len(payload) > MAX_PAYLOAD:
        raise FrameTooLarge(f"a message of {len(payload)} bytes is over the {MAX_PAYLOAD} limit")
    return HEADER.pack(kind, len(payload)) + payload


def decode_header(header: bytes) -> tuple[int, int]:
    """Return a frame's kind and the length of its payload."""
    kind, length = HEADER.unpack(header)
    if kind not in (MESSAGE, DATA):
        raise FrameError(f"unknown frame kind {kind}")
    if length > MAX_PAYLOAD:
        raise FrameError(f"a frame of {length} bytes is over the {MAX_PAYLOAD} limit")
    return kind, length


def decode_payload(kind: int, payload: bytes) -> Frame:
    if kind == DATA:
        return payload
    try:
        op = _decode_tag(payload).op
        decoder = _DECODERS.get(op)
        return decoder.decode(payload) if decoder else Unknown(op)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise FrameError(f"malformed message: {str(error)[:200]}") from error
