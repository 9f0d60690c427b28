"""What the two sides of a link send. Between machines, they may be of adjacent releases."""

from collections.abc import Iterator

import msgspec

from engine.errors import Failure

MAX_REQUEST_BYTES = 4 * 1024 * 1024
_LENGTH_BYTES = 4


class Frame(msgspec.Struct, tag=True, array_like=True):
    call: int  # Chosen by the caller.


class Request(Frame):
    method: str
    arguments: msgspec.Raw


class Cancel(Frame):
    pass


class Chunk(Frame):
    """Answers one `More`. Empty data means that the call's content has ended."""

    data: bytes


class Reply(Frame):
    """The result of a call, or one item of a call that yields many."""

    value: msgspec.Raw


class SocketReply(Frame):
    """The result of a call is the descriptor that was sent with this frame."""


class Refusal(Frame):
    failure: Failure


class More(Frame):
    """Asks for the next `Chunk` of a call's content."""


FromCaller = Request | Cancel | Chunk
FromServer = Reply | SocketReply | Refusal | More


class ProtocolError(Exception):
    """The other side has stopped making sense, so the link must be closed."""


def encode(frame: Frame) -> bytes:
    payload = msgspec.msgpack.encode(frame)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


class FrameReader:
    """Turns bytes into frames. A frame over `limit` is refused as soon as its length is known."""

    def __init__(self, kinds: object, limit: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(kinds)
        self._limit, self._buffer = limit, bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_BYTES:
            length = int.from_bytes(buffer[:_LENGTH_BYTES])
            if length > self._limit:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {self._limit}")
            end = _LENGTH_BYTES + length
            if len(buffer) < end:
                return
            payload = buffer[_LENGTH_BYTES:end]
            del buffer[:end]
            try:
                frame = self._decoder.decode(payload)
            except (msgspec.MsgspecError, ValueError, RecursionError) as error:
                raise ProtocolError(f"a frame is malformed ({type(error).__name__})") from None
            yield frame
