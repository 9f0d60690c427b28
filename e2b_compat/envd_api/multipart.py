"""Reads the files of a multipart body one after another, without holding any in memory."""

import asyncio
import collections
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from e2b_compat.http.errors import ApiError
from engine import buffers

_MAX_HEAD_BYTES = 16 * 1024
_FEED_BYTES = 64 * 1024
# The library's own parser drops a file name's directories.
_PARAMETER = re.compile(r';\s*([\w*]+)=(?:"((?:[^"\\]|\\.)*)"|([^;"]*))', re.DOTALL)


class Part(NamedTuple):
    name: str
    filename: str


def parse_disposition(head: bytes) -> Part:
    found = re.search(rb"^content-disposition:(.*)$", head, re.IGNORECASE | re.MULTILINE)
    try:
        text = found[1].decode() if found else ""
    except UnicodeDecodeError:
        raise ApiError(400, "a file's name is not UTF-8") from None
    values = {
        name.lower(): quoted or bare.strip() for name, quoted, bare in _PARAMETER.findall(text)
    }
    filename = re.sub(r'\\([\\"])', r"\1", values.get("filename", "")).replace("%22", '"')
    return Part(values.get("name", ""), filename)


class MultipartReader:
    """Streams a multipart body. Call `next_part`, read or skip its `content`, and repeat."""

    def __init__(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        self._body, self._unfed = body, memoryview(b"")
        # A part, its data, then None at its end.
        self._events: collections.deque[Part | bytes | None] = collections.deque()
        self._head, self._ended = bytearray(), False
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary or len(boundary) > 200:
            raise ApiError(400, "the multipart content type needs a boundary of at most 200 bytes")
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_field,
                "on_header_value": self._on_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_head,
                "on_part_data": lambda data, start, end: self._events.append(data[start:end]),
                "on_part_end": lambda: self._events.append(None),
                "on_end": self._on_end,
            },
            max_header_size=_MAX_HEAD_BYTES,
        )
        self._field, self._value = b"", b""

    async def next_part(self) -> Part | None:
        while await self._fill():
            if isinstance(event := self._events.popleft(), Part):
                return event
        return None

    async def content(self) -> AsyncIterator[bytes]:
        while await self._fill() and isinstance(event := self._events.popleft(), bytes):
            yield event

    def close(self) -> None:
        del self._parser  # Its callbacks make a cycle, which would keep the connection's buffers.

    async def _fill(self) -> bool:
        while not self._events and not self._ended:
            self._unfed = self._unfed or memoryview(await anext(self._body, b""))
            if not self._unfed:
                raise ApiError(400, "the multipart body ends before its closing boundary")
            piece, self._unfed = self._unfed[:_FEED_BYTES], self._unfed[_FEED_BYTES:]
            try:
                self._parser.write(bytes(piece))
            except FormParserError as error:
                raise ApiError(400, f"malformed multipart body: {error}") from None
            buffers.note("parts", len(self._events) * buffers.PARSED_ITEM_BYTES)
            await asyncio.sleep(0)
        return bool(self._events)

    def _on_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _on_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        self._head += b"%s:%s\n" % (self._field, self._value)
        self._field = self._value = b""

    def _on_head(self) -> None:
        self._events.append(parse_disposition(bytes(self._head)))
        self._head.clear()

    def _on_end(self) -> None:
        self._ended = True
