"""Connecting a socket to a numeric address."""

import asyncio
import errno
import os
import socket


async def connect(sock: socket.socket, address: str, port: int) -> None:
    """uvloop's `sock_connect` would first pass the address through a resolver's thread."""
    error = sock.connect_ex((address, port))
    if error == errno.EINPROGRESS:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_writer(sock.fileno(), ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_writer(sock.fileno())
        error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if error:
        raise OSError(error, os.strerror(error))
