"""Counts a protobuf message's fields before the library decodes it, which has no such limit.

A field can be two bytes long, so one message could otherwise hold the event loop for seconds, and
decode to many times its size.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from protobuf import DescMessage

MAX_FIELDS = 2**17
_DECODED_FIELD_BYTES = 128
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class _Shape:
    """Says which fields of a message hold further fields, and which hold text."""

    def __init__(self, texts: set[int]) -> None:
        self.texts, self.nested = texts, dict[int, "_Shape"]()


def decoded_size(data: bytes, schema: "DescMessage") -> int:
    """Estimate what decoding adds to a message's size. Raise ValueError if it must be refused."""
    size = 0
    for count, text_bytes in enumerate(_fields(memoryview(data), _shape_of(schema)), 1):
        if count > MAX_FIELDS:
            raise ValueError(f"it has over {MAX_FIELDS} fields")
        size += _DECODED_FIELD_BYTES + 3 * text_bytes  # One wide character widens a whole string.
    return size


def _fields(data: memoryview, shape: _Shape) -> Iterator[int]:
    """Yield the length of each field's text, at every depth. It is 0 for other fields."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        if tag >= 2**32:
            raise ValueError("a field's number is too large")
        if wire_type == _VARINT:
            length, at = 0, _varint(data, at)[1]
        elif wire_type == _DELIMITED:
            length, at = _varint(data, at)
        elif (length := _FIXED_BYTES.get(wire_type, 0)) == 0:
            raise ValueError(f"a field has the wire type {wire_type}")
        if at + length > len(data):
            raise ValueError("it ends in the middle of a field")
        yield length if number in shape.texts else 0
        if wire_type == _DELIMITED and number in shape.nested:
            yield from _fields(data[at : at + length], shape.nested[number])
        at += length


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the number that begins at `at`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")


@functools.cache
def _shape_of(schema: "DescMessage") -> _Shape:
    from protobuf import DescFieldValueMap, DescFieldValueMessage, ScalarType

    shape = _Shape(set())
    for field in schema.fields:
        if isinstance(field.value, DescFieldValueMessage):
            shape.nested[field.number] = _shape_of(field.value.message)
        elif isinstance(field.value, DescFieldValueMap):
            shape.nested[field.number] = _Shape({1, 2})  # A key and a value.
        elif getattr(field.value, "scalar", None) is not ScalarType.BYTES:
            shape.texts.add(field.number)
    return shape
