"""The gateway's copying between two sockets, which moves a backlog through a pipe."""

import asyncio
import contextlib
import os
import random
import socket

import pytest

from engine.egress.gateway import sockets


def pair(stack):
    """Return both ends of a TCP connection: the remote peer's socket, then the gateway's."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        far = stack.enter_context(socket.create_connection(listener.getsockname()))
        return sockets.prepare(far), sockets.prepare(stack.enter_context(listener.accept()[0]))


def open_pipes():
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return sum(os.path.exists(path) and os.readlink(path).startswith("pipe:") for path in paths)


@contextlib.asynccontextmanager
async def stalled_flow(data):
    """Yield the receiving socket and the copying task, once the task holds a pipe.

    The receiver has read nothing yet.
    """
    loop, before = asyncio.get_running_loop(), open_pipes()
    with contextlib.ExitStack() as stack:
        (sender, source), (receiver, sink) = pair(stack), pair(stack)
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2 * sockets.READ_BYTES)

        async def send():
            await loop.sock_sendall(sender, data)
            sender.shutdown(socket.SHUT_WR)

        sending = asyncio.create_task(send())
        await sockets.readable(source)
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        copying = asyncio.create_task(sockets.copy(source, sink))
        async with asyncio.timeout(30):
            while open_pipes() == before:
                await asyncio.sleep(0)
        yield receiver, copying
        for task in (sending, copying):
            task.cancel()
        await asyncio.gather(sending, copying, return_exceptions=True)
    assert open_pipes() == before


@pytest.fixture(scope="module")
def data():
    return random.Random(0).randbytes(48 * 2**20)


async def test_every_byte_arrives_in_order_and_then_the_end(data):
    received = bytearray()
    async with stalled_flow(data) as (receiver, copying):
        while part := await asyncio.get_running_loop().sock_recv(receiver, 50_000):
            received += part
        await copying
    assert received == data


async def test_a_reset_receiver_ends_the_copying(data):
    async with stalled_flow(data) as (receiver, copying):
        receiver.close()
        with pytest.raises(ConnectionError):
            await copying


async def test_a_cut_flow_gives_up_its_pipe(data):
    async with stalled_flow(data) as (_, copying):
        assert not copying.done()
