"""Relays an upgraded connection. Its bytes pass unparsed, so no message is ever held whole."""

import asyncio
import contextlib

from engine import buffers, watched

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_READ_BYTES = 64 * 1024
_LAST_WORDS_S = 2


async def tunnel(client: Streams, guest: Streams) -> None:
    upward = watched(_copy(client[0], guest[1], "received"))
    downward = watched(_copy(guest[0], client[1], "sent"))
    try:
        await asyncio.wait([upward, downward], return_when=asyncio.FIRST_COMPLETED)
        if not downward.done():
            # Closing resets the guest's connection, which would drop what it has not read yet.
            with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
                guest[1].write_eof()
            await asyncio.wait([downward], timeout=_LAST_WORDS_S)
    finally:
        upward.cancel()
        downward.cancel()
        client[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: str) -> None:
    with contextlib.suppress(OSError):
        while (data := await reader.read(_READ_BYTES)) and not writer.is_closing():
            writer.write(data)
            buffers.note_passing(direction, len(data), writer)
            await writer.drain()
