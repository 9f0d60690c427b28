"""`POST /files`."""

import asyncio
import contextlib
import posixpath
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.requests import Request

from e2b_compat.envd_api.entries import ATTRIBUTE_PREFIX, metadata
from e2b_compat.envd_api.multipart import MultipartReader
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import stream_body
from engine import Guest, buffers, wire

MAX_FILES = 10_000
_MAX_REPLY_BYTES = 16 * 1024 * 1024
_MAX_METADATA_KEY_BYTES, _MAX_METADATA_BYTES = 246, 4096
_METADATA_HEADER = "x-metadata-"
_INFLATED_BYTES = 256 * 1024
_GZIP = 16 + zlib.MAX_WBITS


async def upload(guest: Guest, request: Request) -> list[object]:
    path, user = request.query_params.get("path"), request.query_params.get("username", "")
    attributes, body = _attributes(request), _decoded_body(request)

    async def write(target: str, content: AsyncIterator[bytes]) -> wire.Entry:
        return await guest.write_file(
            wire.WriteFile(target, user, ATTRIBUTE_PREFIX, attributes), content
        )

    content_type = request.headers.get("content-type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "application/octet-stream":
        if not path:
            raise ApiError(400, "an application/octet-stream upload needs the path parameter")
        return [_view(await write(path, body))]
    if media_type != "multipart/form-data":
        raise ApiError(400, "uploads must be multipart/form-data or application/octet-stream")
    with contextlib.closing(MultipartReader(content_type, body)) as reader:
        return await _write_parts(reader, path, write)


async def _write_parts(
    reader: MultipartReader,
    path: str | None,
    write: Callable[[str, AsyncIterator[bytes]], Awaitable[wire.Entry]],
) -> list[object]:
    written, reply_bytes = dict[str, object](), 0
    while part := await reader.next_part():
        if part.name != "file":
            continue
        target = path or part.filename
        if not target:
            raise ApiError(400, "a file has neither a filename nor the path parameter")
        if posixpath.normpath(target) in written:
            raise ApiError(400, f"the upload holds the path '{target}' twice")
        if len(written) == MAX_FILES or reply_bytes > _MAX_REPLY_BYTES:
            raise ApiError(400, f"one upload may hold {MAX_FILES} files, or fewer with long names")
        entry = await write(target, reader.content())
        written[posixpath.normpath(target)] = _view(entry)
        reply_bytes += len(repr(entry)) + len(target)
        buffers.note("request", 4 * reply_bytes)
    return list(written.values())


async def gunzip(compressed: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Inflate in bounded pieces, however well the input compresses."""
    inflater = zlib.decompressobj(_GZIP)
    async for data in compressed:
        full = False
        while data or (full and not inflater.eof):
            if inflater.eof:  # Another member follows.
                inflater = zlib.decompressobj(_GZIP)
            try:
                piece = inflater.decompress(data, _INFLATED_BYTES)
            except zlib.error as error:
                raise ApiError(400, f"the body is not valid gzip: {error}") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            full = len(piece) == _INFLATED_BYTES
            if piece:
                buffers.note("inflated", 4 * len(piece))
                yield piece
            await asyncio.sleep(0)
    if not inflater.eof:
        raise ApiError(400, "the gzip body is cut short")


def _decoded_body(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise ApiError(400, "the content encoding must be gzip or identity")
    return gunzip(stream_body(request)) if encoding == "gzip" else stream_body(request)


def _attributes(request: Request) -> dict[str, str]:
    pairs = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in request.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    for key, value in pairs.items():
        if not 0 < len(key) <= _MAX_METADATA_KEY_BYTES or not (
            value.isascii() and value.isprintable()
        ):
            raise ApiError(
                400,
                f"metadata needs keys of 1 to {_MAX_METADATA_KEY_BYTES} bytes, "
                "and values of printable ASCII",
            )
    if (
        sum(len(ATTRIBUTE_PREFIX + key + value) for key, value in pairs.items())
        > _MAX_METADATA_BYTES
    ):
        raise ApiError(400, f"metadata is over the limit of {_MAX_METADATA_BYTES} bytes")
    return pairs


def _view(entry: wire.Entry) -> object:
    view: dict[str, object] = {
        "name": posixpath.basename(entry.path),
        "type": "file",
        "path": entry.path,
    }
    if found := metadata(entry):
        view["metadata"] = found
    return view
