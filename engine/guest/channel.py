"""One connection to envd, carrying one call at a time."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from engine.errors import EngineError, GuestRefusal, GuestUnavailable, InvalidRequest
from engine.util import buffering
from envd import framing, wire

Reply = TypeVar("Reply", bound=wire.Message | bytes)
_FRAMES_PER_TURN = 16
_MAX_FAILURE_CHARS = 8192
_OUTPUT_FRAME_BYTES = 65 * 1024  # Larger messages are lists, which grow as they are decoded.


class Channel:
    """Sends and receives frames. `explain` returns the error to raise if the connection breaks."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        explain: Callable[[], EngineError],
    ) -> None:
        self.reader, self.writer, self._explain = reader, writer, explain
        self._frames = 0

    @property
    def alive(self) -> bool:
        return not (self.reader.at_eof() or self.writer.is_closing())

    async def send(self, frame: wire.Message | bytes) -> None:
        if self.writer.is_closing():
            raise self._explain()
        try:
            self.writer.write(framing.encode(frame))
            await self.writer.drain()
        except framing.FrameTooLarge as error:
            raise InvalidRequest(f"the request is too large: {error}") from None
        except OSError as error:
            raise self._explain() from error
        await self._take_turns()

    async def receive(self, *expected: type[Reply]) -> Reply:
        """Return the next frame. Messages that a newer daemon adds are skipped."""
        while isinstance(frame := await self._read_frame(), framing.Unknown):
            pass
        if isinstance(frame, wire.Failure):
            raise GuestRefusal(frame.code[:64], frame.message[:_MAX_FAILURE_CHARS])
        if not isinstance(frame, expected):
            raise GuestUnavailable(
                f"the sandbox's daemon sent an unexpected {type(frame).__name__}"
            )
        return frame

    async def _read_frame(self) -> framing.Frame:
        await self._take_turns()
        try:
            kind, length = framing.decode_header(await self.reader.readexactly(framing.HEADER.size))
            listing = kind == framing.MESSAGE and length > _OUTPUT_FRAME_BYTES
            buffering.note("frame", length * (16 if listing else 2))
            return framing.decode_payload(kind, await self.reader.readexactly(length))
        except framing.FrameError as error:
            raise GuestUnavailable(f"the sandbox's daemon broke the protocol: {error}") from None
        except (OSError, EOFError) as error:
            raise self._explain() from error

    async def _take_turns(self) -> None:
        # Reading a buffered frame never yields, so a flood of small ones would starve other tasks.
        self._frames += 1
        if self._frames % _FRAMES_PER_TURN == 0:
            await asyncio.sleep(0)
