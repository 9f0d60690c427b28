import asyncio
import os
import socket
import time

# Inside the emulated host of the Firecracker lane, everything takes longer.
PATIENCE = float(os.environ.get("TEST_PATIENCE", 1))


def eventually(condition, timeout=30, interval=0.05):
    deadline = time.monotonic() + timeout * PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout * PATIENCE} s"
        time.sleep(interval * PATIENCE)
    return result


def accepts(address, port):
    with socket.socket() as sock:
        return sock.connect_ex((address, port)) == 0


async def until(condition, timeout=30, interval=0.02):
    """Like `eventually`, for a test whose event loop must keep running."""
    async with asyncio.timeout(timeout * PATIENCE):
        while not condition():
            await asyncio.sleep(interval)
