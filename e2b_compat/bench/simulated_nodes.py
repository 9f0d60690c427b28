"""Serves simulated nodes, each on a port of its own, with a real node's TLS, HTTP and link."""

import argparse
import asyncio
import contextlib
import functools
import gc
import signal
import socket
import ssl
from pathlib import Path

import uvloop
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

import engine
from e2b_compat.cluster.configuration import cluster_config
from e2b_compat.envd_api.envelopes import END, envelope
from e2b_compat.http.protocol import serving
from e2b_compat.server import tls
from e2b_compat.server.main import prepare_process
from e2b_compat.services.credentials import DEFAULT_TEAM
from e2b_compat.settings import Settings, add_flags, load_settings
from engine import cluster

_STEP_S = 0.002  # Each part of a command's reply reaches the front on its own, as a guest's does.
_REPLY = (
    envelope({"event": {"start": {"pid": 1000}}}),
    envelope({"event": {"end": {"exited": True, "status": "exit status 0"}}}),
    envelope({}, END),
)


async def _answer(node: cluster.SimulatedNode, scope: Scope, receive: Receive, send: Send) -> None:
    """Serve the link, and answer any other request as a command that prints nothing."""
    if scope["path"] == engine.LINK_PATH:
        streams = scope["connection"].take_over()
        streams[1].write(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
        await engine.serve_calls(streams, engine.NodeApi, node)
        return
    await Request(scope, receive).body()
    headers = [(b"content-type", b"application/connect+json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for part in _REPLY:
        await asyncio.sleep(_STEP_S)
        await send({"type": "http.response.body", "body": part, "more_body": part != _REPLY[-1]})


def _context(authorities: cluster.ClusterAuthorities, node_id: str, file: Path) -> ssl.SSLContext:
    file.write_bytes(authorities.for_node(node_id))
    context = tls.server_context(file, file)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authorities.fronts_ca)
    return context


async def _run(settings: Settings, count: int, running: int) -> None:
    home = settings.data_path
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    home.mkdir(mode=0o700)
    configs = [
        cluster.NodeConfig(f"simulated-{number}", *sock.getsockname())
        for number, sock in enumerate(sockets, 1)
    ]
    async with contextlib.AsyncExitStack() as stack:
        joined = await stack.enter_async_context(cluster.connect(cluster_config(settings), 2))
        authorities = await cluster.ClusterAuthorities.load(joined.keyring)
        simulation = cluster.simulate(joined, configs, home, DEFAULT_TEAM, running)
        nodes = await stack.enter_async_context(simulation)
        for node, sock in zip(nodes, sockets, strict=True):
            app = functools.partial(_answer, node)
            context = _context(authorities, node.id, home / "node.pem")
            await stack.enter_async_context(serving(app, [sock], context))
            node.presence.is_ready = True
        gc.freeze()
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("nodes", type=int)
    parser.add_argument("running", type=int)
    add_flags(parser)
    arguments = parser.parse_args()
    settings = load_settings(vars(arguments))
    prepare_process(settings)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # There is nothing to save.
    gc.set_threshold(500_000)  # With so many nodes in one process, it would take half the time.
    uvloop.run(_run(settings, arguments.nodes, arguments.running))


if __name__ == "__main__":
    main()
