"""The server's real TLS, HTTP, routes and guest client in a process, with no engine behind them.

Every sandbox id exists, and its guest is whatever listens on one loopback port.
"""

import asyncio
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
from e2b_compat.services.bundle import Services
from e2b_compat.services.credentials import Credentials
from e2b_compat.services.gaps import Gaps
from engine import Limits, NotFound, SandboxStatus, State
from engine.guest import client
from engine.sandboxes.events import EventLog
from engine.util.nonblocking import connect
from tests.support.records import sandbox_record

CREDENTIALS = Credentials(None, b"key")


class Engine:
    async def find(self, name):
        return SandboxStatus(sandbox_record(name, state=State.RUNNING), 0, serving=True)

    reach = find

    async def decisions(self, _owner, name):
        raise NotFound(name)

    async def guest_socket(self, *_):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)  # Spares the kernel's memory.
        return sock

    async def add_notes(self, _notes):
        pass

    add_processes = add_notes

    def events(self, after):
        return EventLog().after(after)


async def serve(home, guest_port):
    client.connect = lambda sock, *_: connect(sock, "127.0.0.1", guest_port)
    teams = SimpleNamespace(limits={"a": Limits(), "b": Limits()})
    services = Services(Engine(), CREDENTIALS, None, "a.test", teams, Gaps(), mock.Mock(), None)
    sock = socket.create_server(("127.0.0.1", 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    async with serving(Router(services), [sock], tls.issue_private(home, "a.test")[0]):
        print(sock.getsockname()[1], flush=True)
        await asyncio.Event().wait()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # Large buffers must not wait for a collection, which counts only objects.
    uvloop.run(serve(Path(sys.argv[1]), int(sys.argv[2])))
