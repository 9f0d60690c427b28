"""The server's real TLS, HTTP, routes and guest client in a process, with no engine behind them.

Every sandbox id exists, and its guest is whatever listens on one loopback port.
"""

import asyncio
import collections
import gc
import resource
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import uvloop

from e2b_compat.http.protocol import serving
from e2b_compat.server import tls
from e2b_compat.server.router import Router
from e2b_compat.services.credentials import Credentials
from e2b_compat.services.gaps import Gaps
from engine import Environment, Guest, NotFound, Options, Sandbox, State
from engine.guest import client
from engine.util.nonblocking import connect

CREDENTIALS = Credentials(None, b"key")


class Sandboxes:
    def __init__(self):
        self._guests = collections.defaultdict(lambda: Guest(self._new_socket))

    def find(self, name):
        fields = {"state": State.RUNNING, "options": Options(1), "environment": Environment()}
        return Sandbox(SimpleNamespace(id=name, owner="a", **fields))

    def get(self, _owner, name):
        raise NotFound(name)

    async def reach(self, sandbox, reading=False):
        return self._guests[sandbox.id]

    def _new_socket(self):
        sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)  # Spares the kernel's memory.
        return sock


async def serve(home, guest_port):
    client.connect = lambda sock, *_: connect(sock, "127.0.0.1", guest_port)
    services = SimpleNamespace(
        engine=SimpleNamespace(sandboxes=Sandboxes()),
        credentials=CREDENTIALS,
        teams=SimpleNamespace(limits={"a": None, "b": None}),
        gaps=Gaps(),
        metrics=mock.Mock(),
    )
    sock = socket.create_server(("127.0.0.1", 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    async with serving(Router(services), [sock], tls.issue_private(home, "a.test")[0]):
        print(sock.getsockname()[1], flush=True)
        await asyncio.Event().wait()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # Large buffers must not wait for a collection, which counts only objects.
    uvloop.run(serve(Path(sys.argv[1]), int(sys.argv[2])))
