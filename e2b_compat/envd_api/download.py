"""`GET /files`."""

import contextlib
import email.utils
import mimetypes
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from e2b_compat.http import bodies
from e2b_compat.http.errors import Abort, ApiError
from engine import EngineError, Guest, GuestUnavailable, wire

_RANGE = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))")
_TYPES = mimetypes.MimeTypes().types_map[True]


class Span(NamedTuple):
    """A requested range of bytes. A negative start counts from the end."""

    start: int = 0
    length: int | None = None

    def within(self, size: int) -> range:
        start = self.start if self.start >= 0 else max(0, size + self.start)
        return range(start, size if self.length is None else min(size, start + self.length))


def parse_range(header: str) -> Span | None:
    """Parse a Range header. Anything but one valid range is ignored, as HTTP allows."""
    match = _RANGE.fullmatch(header)
    if not match:
        return None
    if match[3]:
        return Span(-int(match[3])) if int(match[3]) else Span(0, 0)
    length = int(match[2]) - int(match[1]) + 1 if match[2] else None
    return Span(int(match[1]), length) if length is None or length > 0 else None


async def download(guest: Guest, request: Request, send: Send) -> None:
    path, user = request.query_params.get("path", ""), request.query_params.get("username", "")
    span = None if "if-range" in request.headers else parse_range(request.headers.get("range", ""))
    reading = wire.ReadFile(path, user, *(span or Span()))
    async with contextlib.aclosing(guest.sequence(reading, wire.Opened, bytes)) as frames:
        opened = await anext(frames, None)
        if not isinstance(opened, wire.Opened):
            raise GuestUnavailable("the sandbox's daemon did not open the file")
        if _unchanged(request, opened):
            await Response(status_code=304)(request.scope, request.receive, send)
            return
        status, headers, expected = 200, _headers(path, opened), None
        if opened.size is not None:
            part = (span or Span()).within(opened.size)
            if span and not part:
                response = ApiError(
                    416, f"the range is outside the file's {opened.size} bytes"
                ).response()
                response.headers["content-range"] = f"bytes */{opened.size}"
                await response(request.scope, request.receive, send)
                return
            expected = len(part)
            headers["content-length"] = str(expected)
            if span:
                status, headers["content-range"] = 206, f"bytes {part[0]}-{part[-1]}/{opened.size}"
        await bodies.begin(
            send, status, ((name.encode(), value.encode()) for name, value in headers.items())
        )
        sent = 0
        try:
            async for data in frames:
                if not isinstance(data, bytes) or (
                    expected is not None and sent + len(data) > expected
                ):
                    raise Abort
                sent += len(data)
                await bodies.write(send, data)
        except EngineError as error:
            raise Abort from error
    if expected not in (None, sent):
        raise Abort
    await bodies.write(send, b"", last=True)


def _headers(path: str, opened: wire.Opened) -> dict[str, str]:
    name = posixpath.basename(path)
    encoded = quote(name, safe="")
    return {
        "content-type": _TYPES.get(posixpath.splitext(name)[1].lower(), "application/octet-stream"),
        "content-disposition": f"inline; filename={name}"
        if encoded == name
        else f"inline; filename*=utf-8''{encoded}",
        "last-modified": email.utils.formatdate(opened.modified_ns / 1e9, usegmt=True),
        "accept-ranges": "bytes",
        "vary": "Origin",  # A copy that was cached for an <img> has no CORS headers.
    }


def _unchanged(request: Request, opened: wire.Opened) -> bool:
    try:
        since = email.utils.parsedate_to_datetime(request.headers["if-modified-since"]).timestamp()
    except (KeyError, ValueError, OverflowError):
        return False
    return opened.modified_ns // 10**9 <= since
