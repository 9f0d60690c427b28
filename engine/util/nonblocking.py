"""Waiting on non-blocking sockets."""

import asyncio
import errno
import os
import select
import socket
from collections.abc import Callable


async def connect(sock: socket.socket, address: str, port: int) -> None:
    """Connect to a numeric address, which uvloop's `sock_connect` would resolve in a thread."""
    error = sock.connect_ex((address, port))
    if error == errno.EINPROGRESS:
        await writable(sock)
        error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if error:
        raise OSError(error, os.strerror(error))


async def readable(sock: socket.socket | select.epoll) -> None:
    loop = asyncio.get_running_loop()
    await _ready(sock.fileno(), loop.add_reader, loop.remove_reader)


async def writable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(sock.fileno(), loop.add_writer, loop.remove_writer)


async def _ready(fd: int, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(fd, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)
