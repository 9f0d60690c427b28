"""The root process's side of the API process: starts it, answers it, and starts it again."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Protocol

import prometheus_client

import engine
from e2b_compat.client_file import ClientFile
from e2b_compat.server import api_directory, tls
from e2b_compat.server.publishing import Publisher
from e2b_compat.server.root_calls import Certificate, RootCalls, Setup
from e2b_compat.services.history_settings import DEFAULT_HISTORY, HistorySettings
from e2b_compat.settings import UsageError
from engine import confinement

_RETRY_S = 1
_STOP_S = 60  # A create with an idempotency key is finished first.
_SUMMED = ("cpu_seconds", "memory_bytes", "open_fds")
_log = logging.getLogger(__name__)


class Reloadable(Protocol):
    current: Certificate

    def reload(self) -> bool: ...


class _Child:
    """One run of the API process."""

    def __init__(self, module: str, home: Path, uid: int, listeners: list[socket.socket]) -> None:
        (self.root_link, to_root), (self.engine_link, to_engine) = (
            socket.socketpair() for _ in range(2)
        )
        # With TZ set, the C library keeps the zone that it read while it still could.
        zone = os.environ.get("TZ", ":/etc/localtime")
        environment = {api_directory.VARIABLE: str(home), "TZ": zone}
        with to_root, to_engine, confinement.own_process_namespace():
            self.process = confinement.start_python(
                module, uid, [to_root, to_engine, *listeners], environment
            )
        self.ready = asyncio.Event()

    def end(self) -> None:
        """Kill the process if it still runs, and wait for it. This call blocks."""
        self.process.kill()
        self.process.wait()
        self.root_link.close()
        self.engine_link.close()


class Supervisor:
    """Implements `RootCalls`. The listeners stay open here, so clients wait out a restart."""

    MODULE = "e2b_compat.server.api_process"
    INTERFACE: type = engine.EngineApi

    def __init__(
        self,
        home: Path,
        uid: int,
        listeners: list[socket.socket],
        certificate: Reloadable,
        client: ClientFile,
        *,
        json_log: bool,
        history: HistorySettings = DEFAULT_HISTORY,
    ) -> None:
        self._home, self._uid, self._listeners = home, uid, listeners
        self._certificate, self._publisher = certificate, Publisher(home.parent, client)
        self._domain, self._json_log, self._history = client.domain, json_log, history
        self._stopping = False

    @contextlib.contextmanager
    def launched(self) -> Iterator[None]:
        """Start the process, which loads its code and then waits for `serving`."""
        self._child = _Child(self.MODULE, self._home, self._uid, self._listeners)
        try:
            yield
        finally:
            self._child.end()

    @contextlib.asynccontextmanager
    async def serving(self, api: engine.EngineApi) -> AsyncIterator[None]:
        """Enter once clients are served. On exit, let the API process finish and stop."""
        async with asyncio.TaskGroup() as group:
            supervising = group.create_task(self._supervise(api))
            ready = group.create_task(self._child.ready.wait())
            await asyncio.wait([supervising, ready], return_when=asyncio.FIRST_COMPLETED)
            if ready.done():
                with tls.calling_on_hangup(self._reload_certificate):
                    yield
                await self._stop(supervising)
                return
            ready.cancel()
        raise UsageError("the API process did not start")

    async def setup(self) -> Setup:
        return Setup(self._domain, self._json_log, self._publisher.api_key, self._history)

    async def certificate(self) -> Certificate:
        return self._certificate.current

    async def publish(self, api_key: str, operator_key: str) -> None:
        with engine.explained("write the client file"):
            self._publisher.publish(api_key, operator_key)

    async def ready(self) -> None:
        self._child.ready.set()

    async def process_metrics(self) -> bytes:
        registry = prometheus_client.CollectorRegistry()
        registry.register(_BothProcesses(self._child.process.pid))
        return prometheus_client.generate_latest(registry)

    async def _supervise(self, api: engine.EngineApi) -> None:
        await self._answer(api)
        if not self._child.ready.is_set():
            return  # The first start failed, and another would fail in the same way.
        while not self._stopping:
            status = self._child.process.returncode
            _log.error("The API process ended with status %s, and is started again", status)
            if not self._child.ready.is_set():
                await asyncio.sleep(_RETRY_S)
            try:
                self._child = _Child(self.MODULE, self._home, self._uid, self._listeners)
            except OSError as error:
                _log.error("Cannot start the API process: %s", error)
                self._child.ready.clear()
            else:
                await self._answer(api)

    async def _answer(self, api: engine.EngineApi) -> None:
        """Serve the calls of this run of the process until it ends or breaks the protocol."""
        child = self._child
        links = [
            asyncio.create_task(engine.serve_calls(child.root_link, RootCalls, self)),
            asyncio.create_task(engine.serve_calls(child.engine_link, self.INTERFACE, api)),
        ]
        try:
            await asyncio.wait(links, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for link in links:
                link.cancel()
            for result in await asyncio.gather(*links, return_exceptions=True):
                if isinstance(result, Exception):
                    _log.error("The API process is killed, since its link failed: %r", result)
            await asyncio.to_thread(child.end)

    async def _stop(self, supervising: asyncio.Task[None]) -> None:
        self._stopping = True
        for listener in self._listeners:
            listener.close()
        if self._child.ready.is_set():
            self._child.process.terminate()
            await asyncio.wait([supervising], timeout=_STOP_S)
        supervising.cancel()

    def _reload_certificate(self) -> None:
        if self._certificate.reload():
            self._child.process.send_signal(signal.SIGHUP)


class _BothProcesses(prometheus_client.ProcessCollector):
    def __init__(self, other: int) -> None:
        super().__init__(registry=None)
        self._other = prometheus_client.ProcessCollector(pid=lambda: other, registry=None)

    def collect(self) -> list[prometheus_client.Metric]:
        metrics = list(super().collect())
        others = {each.name: each.samples[0].value for each in self._other.collect()}
        for each in metrics:
            if each.name.endswith(_SUMMED):
                sample = each.samples[0]
                each.samples[0] = sample._replace(value=sample.value + others.get(each.name, 0))
        return metrics
