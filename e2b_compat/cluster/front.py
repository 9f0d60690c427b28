"""A front: one unprivileged process that clients connect to. Its directory holds only copies."""

import asyncio
import contextlib
import functools
import gc
import logging
import secrets
import socket
import ssl
from pathlib import Path

import uvloop

import engine
from e2b_compat.client_file import ClientFile
from e2b_compat.cluster.configuration import cluster_config, public_domain
from e2b_compat.cluster.node_routes import NodeMetrics, node_routes
from e2b_compat.cluster.relay import FrontRouter
from e2b_compat.cluster.shared import open_services
from e2b_compat.control.app import ControlPlane
from e2b_compat.http.protocol import serving
from e2b_compat.server import tls
from e2b_compat.server.main import (
    announce_ready,
    bound,
    local_address,
    prepare_process,
    stop_signal,
)
from e2b_compat.server.publishing import Publisher
from e2b_compat.services.history_settings import HistorySettings
from e2b_compat.settings import Settings
from engine import cluster

_CONNECTIONS = 16
_GRACE_S = 20
_CERTIFICATE_CHECK_S = 10
_log = logging.getLogger(__name__)


def run_front(settings: Settings) -> None:
    """Return once SIGINT or SIGTERM has stopped the front."""
    prepare_process(settings)
    shared = cluster_config(settings)
    settings.data_path.mkdir(parents=True, exist_ok=True)
    with bound(*settings.address) as sockets:
        uvloop.run(_run(settings, shared, sockets))
    _log.info("Stopped")


async def _run(
    settings: Settings, shared: cluster.ClusterConfig, sockets: list[socket.socket]
) -> None:
    async def publish(api_key: str, operator_key: str) -> None:
        with engine.explained("write the client file"):
            publisher.publish(api_key, operator_key)

    domain, (host, port) = public_domain(settings), local_address(sockets[0])
    history = engine.HistoryConfig(settings.history_days, settings.history_size_mib)
    async with contextlib.AsyncExitStack() as stack:
        joined = await stack.enter_async_context(cluster.connect(shared, _CONNECTIONS))
        await cluster.require_joined(joined)
        context = await _open_certificate(stack, settings, joined.keyring)
        publisher = Publisher(settings.data_path, ClientFile(domain, "", host, port, context.ca))
        front = await stack.enter_async_context(cluster.open_front(joined, history, port))
        kept = HistorySettings(settings.history_days, settings.history_commands)
        services = await stack.enter_async_context(
            open_services(joined.database, joined.keyring, front.api, domain, kept, publish)
        )
        services.metrics.add(NodeMetrics(front.nodes))
        router = FrontRouter(services, front, ControlPlane(services, node_routes(front.nodes)))
        stop = stop_signal()
        await stack.enter_async_context(serving(router, sockets, context, _GRACE_S))
        gc.freeze()
        announce_ready(domain)
        await stop.wait()
        _log.info("Stopping")


async def _open_certificate(
    stack: contextlib.AsyncExitStack, settings: Settings, keyring: cluster.Keyring
) -> tls.ReloadableContext:
    def load() -> tuple[ssl.SSLContext, str | None]:
        return (tls.server_context(*files), None) if files else tls.issue_private(directory, name)

    files = [Path(each) for each in (settings.tls_cert, settings.tls_key) if each]
    directory, name = settings.data_path / "tls", public_domain(settings).partition(":")[0]
    if not files:
        make = functools.partial(engine.make_ca, f"e2b-compat CA {secrets.token_hex(4)}", name)
        directory.mkdir(mode=0o700, exist_ok=True)
        engine.write_durably(
            directory / f"ca-{name}.pem", await keyring.get(f"tls/ca-{name}.pem", make)
        )
    context = await asyncio.to_thread(tls.ReloadableContext, load)
    stack.enter_context(context.reloading_on_hangup())
    tasks = engine.Tasks()
    stack.push_async_callback(tasks.stop_loops)
    tasks.keep(functools.partial(_follow_files, files, context))
    return context


async def _follow_files(files: list[Path], context: tls.ReloadableContext) -> None:
    """Kubernetes replaces the files of a Secret, and sends no signal."""

    def stamps() -> list[int]:
        with contextlib.suppress(OSError):
            return [each.stat().st_mtime_ns for each in files]
        return []

    loaded = stamps()
    while files:
        await asyncio.sleep(_CERTIFICATE_CHECK_S)
        if loaded != (loaded := stamps()):
            await asyncio.to_thread(context.reload)
