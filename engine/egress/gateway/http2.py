"""An HTTP/2 connection, to a guest or to an origin, whose streams are read and written by tasks."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import hpack
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from engine.egress.gateway import http2_frames
from engine.egress.gateway.http2_frames import BrokenFraming, Frame, FrameSplitter
from engine.egress.gateway.limits import Shares
from engine.egress.gateway.sniffing import MAX_HEAD_BYTES
from engine.egress.gateway.sockets import READ_BYTES
from engine.egress.gateway.wire import Signal, Wire
from engine.util import buffering
from engine.util.hop_by_hop import Headers

MAX_STREAMS = 100
# An origin is far away, so it needs the larger window to keep its data flowing.
_GUEST_WINDOW_BYTES, _ORIGIN_WINDOW_BYTES = 256 * 1024, 4 * 1024 * 1024
_CONNECTION_WINDOW_BYTES = 32 * 1024 * 1024
_STREAM_BYTES = 16 * 1024  # Its tasks and objects.
_MAX_SETTINGS = 64
_FRAMES_PER_TURN = 16


class StreamCut(ConnectionError):
    def __init__(self, code: int = ErrorCodes.INTERNAL_ERROR) -> None:
        super().__init__("the stream was reset")
        self.code = code


class TooManyResets(Exception):
    pass


class _PlainEncoder(hpack.Encoder):
    """Compresses nothing, so that no length tells whether a guest's header matches a secret."""

    def __init__(self) -> None:
        super().__init__()
        self.header_table.maxsize = 0
        self.table_size_changes.append(0)

    @property
    def header_table_size(self) -> int:
        return 0

    @header_table_size.setter
    def header_table_size(self, value: int) -> None:
        """A peer may offer more room, but cannot make us use it."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


class _Protocol(h2.connection.H2Connection):
    MAX_CLOSED_STREAMS = 1024

    def __init__(self, *, is_client: bool) -> None:
        # Headers are checked for each stream, where h2 would end the connection for a stray space.
        super().__init__(h2.config.H2Configuration(is_client, validate_inbound_headers=False))
        self.encoder = _PlainEncoder()
        window = _ORIGIN_WINDOW_BYTES if is_client else _GUEST_WINDOW_BYTES
        self.local_settings = Settings(
            is_client,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
                SettingCodes.MAX_FRAME_SIZE: http2_frames.MAX_FRAME_BYTES,
                SettingCodes.INITIAL_WINDOW_SIZE: window,
            },
        )
        self.max_inbound_frame_size = http2_frames.MAX_FRAME_BYTES
        self.initiate_connection()
        self.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        if not is_client:
            self.receive_data(http2_frames.PREFACE)  # The splitter checks the real one.


class Channel:
    """One stream. Its peer may send more only as fast as `read` takes what has come."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self._connection, self._h2, self.number = connection, connection.h2, number
        self.headers: Headers | None = None
        self.trailers: Headers = []
        self.headers_only = self.has_sent_headers = False
        self.on_cut: Callable[[], object] = lambda: None
        self._unread, self._held_bytes = bytearray(), 0
        self._heard_end = self._sent_end = False
        self._cut: StreamCut | None = None
        self.changed = Signal()
        self._hold(_STREAM_BYTES)

    async def await_headers(self) -> Headers:
        while self.headers is None:
            self._raise_if_cut()
            await self.changed.wait()
        return self.headers

    async def read(self) -> bytes:
        """Return more of the body, or nothing at its end."""
        while not (self._unread or self._heard_end):
            self._raise_if_cut()
            await self.changed.wait()
        data = bytes(memoryview(self._unread)[:READ_BYTES])
        del self._unread[:READ_BYTES]
        self._hold(-len(data))
        self._connection.acknowledge(len(data), self.number)
        return data

    def send_headers(self, headers: Headers, *, ends: bool) -> None:
        with self._sending():
            self._h2.send_headers(self.number, headers, end_stream=ends)
            self.has_sent_headers, self._sent_end = True, ends

    async def write(self, data: bytes) -> None:
        while data:
            await self._connection.await_turn()
            with self._sending():
                room = min(self._h2.local_flow_control_window(self.number), len(data))
                for start in range(0, room, size := self._h2.max_outbound_frame_size):
                    self._h2.send_data(self.number, data[start : min(start + size, room)])
            if room > 0:
                data = data[room:]
            else:
                await self.changed.wait()

    async def finish(self, trailers: Headers) -> None:
        if self._sent_end:
            return
        if trailers:
            self.send_headers(trailers, ends=True)
            return
        with self._sending():
            self._h2.end_stream(self.number)
            self._sent_end = True

    def close(self, code: int | None = None) -> None:
        """Give the stream up. One that has not ended both ways is reset with `code`."""
        if self._connection.channels.pop(self.number, None) is None:
            return
        # h2 ends the whole connection if its first stream is reset before it has begun.
        has_begun = self.has_sent_headers or self.headers is not None
        if has_begun and not (self._heard_end and self._sent_end):
            answered = self._sent_end and not self._h2.config.client_side
            usual = ErrorCodes.NO_ERROR if answered else ErrorCodes.CANCEL
            with contextlib.suppress(ConnectionError), self._sending():
                self._h2.reset_stream(self.number, usual if code is None else code)
        self._hold(-self._held_bytes)
        self._connection.acknowledge(len(self._unread), self.number)
        self._connection.on_change()

    def take(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.DataReceived():
                self._unread += event.data
                self._hold(len(event.data))
                padding = event.flow_controlled_length - len(event.data)
                self._connection.acknowledge(padding, self.number)
            case h2.events.RequestReceived() | h2.events.ResponseReceived():
                self.headers = self._keep(event.headers)
                self.headers_only = event.stream_ended is not None
            case h2.events.TrailersReceived():
                self.trailers = self._keep(event.headers)
            case h2.events.StreamEnded():
                self._heard_end = True
            case h2.events.StreamReset():
                self.cut(event.error_code)
        self.changed.send()

    def cut(self, code: int) -> None:
        self._cut = self._cut or StreamCut(code)
        self.changed.send()
        self.on_cut()

    def _keep(self, headers: Iterable[Any]) -> Headers:
        kept = [(name, value.strip(b" \t")) for name, value in headers]
        # Each is copied a few times on its way.
        self._hold(sum(4 * len(name + value) + buffering.PARSED_ITEM_BYTES for name, value in kept))
        return kept

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self._connection.hold(size)

    def _raise_if_cut(self) -> None:
        if self._cut:
            raise StreamCut(self._cut.code)

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        self._raise_if_cut()
        try:
            yield
        except h2.exceptions.H2Error:
            raise StreamCut from None
        self._connection.flush()


class Connection:
    """With `on_request` it serves a guest, and without it is an origin's client."""

    def __init__(
        self,
        wire: Wire,
        shares: Shares,
        on_change: Callable[[], None],
        on_request: Callable[[Channel], None] | None = None,
    ) -> None:
        self.wire, self._shares = wire, shares
        self.on_change, self._on_request = on_change, on_request
        self.h2 = _Protocol(is_client=on_request is None)
        self.channels: dict[int, Channel] = {}
        self.greeted = self.has_ended = False
        self.ending = False  # It takes no new streams.
        self._held_bytes = 0
        self._turn = asyncio.Lock()
        self.flush()

    @property
    def has_room(self) -> bool:
        return self.greeted and len(self.channels) < self.h2.remote_settings.max_concurrent_streams

    @property
    def is_unused(self) -> bool:
        return not self.h2.highest_outbound_stream_id

    def open(self) -> Channel:
        """Return a new stream, whose headers must be sent before anything is awaited."""
        channel = Channel(self, self.h2.get_next_available_stream_id())
        self.channels[channel.number] = channel
        self.ending |= channel.number + 2 > self.h2.HIGHEST_ALLOWED_STREAM_ID
        return channel

    async def receive(self) -> None:
        """Read until the peer closes. Raise `BrokenFraming` or `TooManyResets` if it misbehaves."""
        splitter = FrameSplitter(expects_preface=self._on_request is not None)
        try:
            while data := await self.wire.read():
                for count, frame in enumerate(splitter.feed(data), 1):
                    if frame.kind == http2_frames.DATA:
                        self._take(frame)
                    else:  # Headers are slow to decode, and other frames come free of flow control.
                        async with self._shares.parsing:
                            self._take(frame)
                    if count % _FRAMES_PER_TURN == 0:
                        await asyncio.sleep(0)
                self.flush()
                if self.wire.unsent_bytes > buffering.BACKLOG_BYTES:  # It asks, and never reads.
                    await self.wire.drain()
        finally:
            self.ending = self.has_ended = True
            for channel in list(self.channels.values()):
                channel.cut(ErrorCodes.INTERNAL_ERROR)
            self.on_change()

    def say_goodbye(self, code: ErrorCodes) -> None:
        with contextlib.suppress(h2.exceptions.H2Error):
            self.h2.close_connection(code)
        self.flush()

    async def await_turn(self) -> None:
        async with self._turn:
            await self.wire.drain()

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self.wire.lost:
            self.wire.put(data)

    def acknowledge(self, size: int, number: int) -> None:
        if size:
            with contextlib.suppress(h2.exceptions.H2Error):
                self.h2.acknowledge_received_data(size, number)
            self.flush()

    def hold(self, size: int) -> None:
        self._held_bytes += size
        self.wire.note_held(self._held_bytes)

    def _take(self, frame: Frame) -> None:
        if frame.kind == http2_frames.GOAWAY:  # h2 would also end the streams that may finish.
            self._wind_down(int.from_bytes(frame.payload[:4]) & 0x7FFFFFFF)
            return
        try:
            events = self.h2.receive_data(frame.whole)
        except h2.exceptions.H2Error:  # Its message may quote a header, so it is not passed on.
            raise BrokenFraming("the connection breaks the rules of HTTP/2") from None
        for event in events:
            self._dispatch(event)

    def _dispatch(self, event: h2.events.Event) -> None:
        number = getattr(event, "stream_id", 0)
        if isinstance(event, h2.events.RequestReceived) and self._on_request:
            self.channels[number] = Channel(self, number)
            self.channels[number].take(event)
            self._on_request(self.channels[number])
        elif channel := self.channels.get(number):
            channel.take(event)
            is_reset = isinstance(event, h2.events.StreamReset)
            if is_reset and self._on_request and not self._shares.resets.take():
                raise TooManyResets
        elif isinstance(event, h2.events.RemoteSettingsChanged):
            if len(self.h2.remote_settings) > _MAX_SETTINGS:
                raise BrokenFraming("there are too many settings")
            self.greeted = True
            self.on_change()
            self._wake_writers()
        elif isinstance(event, h2.events.WindowUpdated) and not number:
            self._wake_writers()

    def _wake_writers(self) -> None:
        for channel in self.channels.values():
            channel.changed.send()

    def _wind_down(self, last_number: int) -> None:
        self.ending = True
        for channel in list(self.channels.values()):
            if channel.number > last_number and not self._on_request:
                channel.cut(ErrorCodes.REFUSED_STREAM)
        self.on_change()
