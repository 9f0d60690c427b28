"""Exchanges messages with a running kernel directly over its sockets.

jupyter_client's own calls parse every date and make several futures for each message, which takes
nearly as long as the kernel does to run a small cell.
"""

import asyncio
import contextlib
import time
import uuid
from typing import Any

import zmq

_DELIMITER = b"<IDS|MSG>"
_MESSAGES_PER_TURN = 16


class Link:
    """A connection to a kernel.

    It takes over a jupyter_client client, which must not be used afterwards.
    """

    def __init__(self, client: Any) -> None:
        self._client, self._session = client, client.session
        self._shell = _blocking(client.shell_channel)
        self._published = _blocking(client.iopub_channel)
        self._header = self._session.unpack(
            self._session.pack(self._session.msg_header("execute_request"))
        )
        self._received = 0
        self._stirred = asyncio.Event()
        self._fd = int(self._published.getsockopt(zmq.FD))
        asyncio.get_running_loop().add_reader(self._fd, self._on_stirred)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        self._client.stop_channels()

    def execute(self, code: str, *, silent: bool, history: bool) -> bytes:
        """Send `code` to the kernel, and return the request's id."""
        with contextlib.suppress(zmq.Again):
            while True:  # Discard old replies: they only repeat what the kernel published.
                self._shell.recv(zmq.NOBLOCK)
        request, session = uuid.uuid4().hex, self._session
        content = {"code": code, "silent": silent, "store_history": history}
        content |= {"user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        header = session.pack({**self._header, "msg_id": request})
        parts = [header, b"{}", b"{}", session.pack(content)]
        self._shell.send_multipart([_DELIMITER, session.sign(parts), *parts])
        return request.encode()

    async def receive(self, request: bytes, timeout_s: float) -> tuple[str, dict[str, Any]] | None:
        """Return the type and content of the next message about `request`, if one comes in time."""
        deadline = time.monotonic() + timeout_s
        while self._has_message() or await self._await_message(timeout_s):
            frames = self._published.recv_multipart()
            header, parent, _, content = frames[frames.index(_DELIMITER) + 2 :][:4]
            self._received += 1
            if self._received % _MESSAGES_PER_TURN == 0:  # A flood must not shut out an interrupt.
                await asyncio.sleep(0)
            if request in parent:
                return self._session.unpack(header)["msg_type"], self._session.unpack(content)
            if time.monotonic() > deadline:  # An earlier cell's thread may print without end.
                break
        return None

    def _has_message(self) -> bool:
        return bool(int(self._published.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value)

    def _on_stirred(self) -> None:
        if self._has_message():  # Reading zmq.EVENTS also resets the descriptor.
            self._stirred.set()

    async def _await_message(self, timeout_s: float) -> bool:
        self._stirred.clear()
        timer = asyncio.get_running_loop().call_later(timeout_s, self._stirred.set)
        try:
            await self._stirred.wait()
        finally:
            timer.cancel()
        return self._has_message()


def _blocking(channel: Any) -> "zmq.Socket[bytes]":
    return zmq.Socket.shadow(channel.socket.underlying)
