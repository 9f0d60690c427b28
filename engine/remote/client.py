"""Makes the methods of an interface into calls over a link."""

import asyncio
import contextlib
import functools
import itertools
import socket
import types
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from typing import Any

import msgspec

from engine.errors import EngineError, HostFull, InvalidRequest, OutcomeUnknown, ShuttingDown
from engine.remote import frames
from engine.remote.frames import Frame, FrameReader
from engine.remote.link import Link
from engine.remote.methods import Method, methods_of
from engine.remote.streams import StreamLink, Streams

_CHUNK_BYTES = 1024 * 1024
_Answer = Frame | socket.socket | EngineError


class Client:
    """`proxy` has the methods of `interface`. Cancelling a call cancels it on the other side."""

    def __init__(self, sock: socket.socket | Streams, interface: type) -> None:
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Queue[_Answer]] = {}
        reader = FrameReader(frames.FromServer, 2**32)
        self._link = (
            Link(sock, reader, self._on_frame, trusting=True)
            if isinstance(sock, socket.socket)
            else StreamLink(sock, reader, self._on_frame)
        )
        self.closed = self._link.closed
        self.closed.add_done_callback(self._on_closed)
        self.proxy: Any = types.SimpleNamespace(
            **{
                name: functools.partial(self._follow if each.yields else self._call, name, each)
                for name, each in methods_of(interface).items()
            }
        )

    def close(self) -> None:
        self._link.close()

    async def _call(self, name: str, method: Method, /, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(method.parameters, positional, strict=False)) | named
        chunks = _chunks(arguments.pop(method.content)) if method.content else None
        with self._calling(name, arguments) as (call, answers):
            while isinstance(answer := await answers.get(), frames.More) and chunks:
                self._link.send(frames.encode(frames.Chunk(call, await anext(chunks, b""))))
            del self._answers[call]  # It has ended, and needs no cancelling.
        return _value(method, answer)

    async def _follow(
        self, name: str, method: Method, /, *positional: Any, **named: Any
    ) -> AsyncGenerator[Any]:
        arguments = dict(zip(method.parameters, positional, strict=False)) | named
        with self._calling(name, arguments) as (_, answers):
            while True:
                yield _value(method, await answers.get())

    @contextlib.contextmanager
    def _calling(
        self, name: str, arguments: dict[str, Any]
    ) -> Iterator[tuple[int, asyncio.Queue[_Answer]]]:
        if self.closed.done():
            raise _stopping()
        call, answers = next(self._numbers), asyncio.Queue[_Answer]()
        self._link.send(_request(call, name, arguments))
        self._answers[call] = answers
        try:
            yield call, answers
        finally:
            if self._answers.pop(call, None):
                self._link.send(frames.encode(frames.Cancel(call)))
            while not answers.empty():
                _discard(answers.get_nowait())

    def _on_frame(self, frame: Frame) -> None:
        answer: _Answer = frame
        if isinstance(frame, frames.SocketReply):
            answer = self._link.received.popleft() or HostFull("the server is out of descriptors")
        if answers := self._answers.get(frame.call):
            answers.put_nowait(answer)
        else:
            _discard(answer)

    def _on_closed(self, _: object) -> None:
        cut = "the connection to a node broke during the call, so its outcome is unknown"
        for answers in self._answers.values():
            answers.put_nowait(_stopping() if isinstance(self._link, Link) else OutcomeUnknown(cut))


def _request(call: int, name: str, arguments: dict[str, Any]) -> bytes:
    """Refuse here what would make the other side close the link."""
    try:
        data = frames.encode(
            frames.Request(call, name, msgspec.Raw(msgspec.msgpack.encode(arguments)))
        )
    except OverflowError:
        raise InvalidRequest("a number in the request is too large") from None
    if len(data) > frames.MAX_REQUEST_BYTES:
        raise InvalidRequest(f"the request is over the limit of {frames.MAX_REQUEST_BYTES} bytes")
    return data


async def _chunks(content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    async for data in content:
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]


def _value(method: Method, answer: _Answer) -> Any:
    if isinstance(answer, frames.Refusal):
        raise answer.failure.error()
    if isinstance(answer, EngineError):
        raise answer
    if isinstance(answer, frames.Reply) and method.result:
        return method.result.decode(answer.value)
    return answer


def _discard(answer: _Answer) -> None:
    if isinstance(answer, socket.socket):
        answer.close()


def _stopping() -> EngineError:
    return ShuttingDown("the server is stopping")
