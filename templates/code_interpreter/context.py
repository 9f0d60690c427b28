"""One kernel and its state. Its cells run one at a time."""

import asyncio
import functools
import json
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from . import outputs
from .languages import LANGUAGES, kernel_language
from .link import Link

Emit = Callable[[outputs.Line], Awaitable[None]]
_IDENTITY = "/run/envd/identity"
_INHERITED = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
_START_TIMEOUT_S = 300
_INTERRUPT_PATIENCE_S = 20
_CHECK_S = 0.25  # How soon a kernel's death, or a client's leaving, is noticed.
# Every sandbox of a template inherits the same state of the warm kernel's random generators.
_RESEED = """
__import__("random").seed()
if "numpy.random" in __import__("sys").modules: __import__("numpy").random.seed()
"""


class KernelDied(Exception):
    pass


async def ignore(_line: outputs.Line) -> None:
    pass


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._kernel = kernel_language(language)
        self._turn = asyncio.Lock()
        self._manager: AsyncKernelManager | None = None
        self._link: Link | None = None
        self._count = 0
        self._variables: dict[str, str] = {}
        self._from_template = False

    @property
    def pid(self) -> int | None:
        """The pid of the context's kernel, if it has one."""
        return getattr(self._manager and self._manager.provisioner, "pid", None)

    def forget_kernel(self) -> None:
        """Disconnect from the kernel, so that it is replaced before the next cell."""
        self._close_link()

    async def start(self) -> None:
        async with self._turn:
            await self._ensure_started()

    async def stop(self) -> None:
        """Shut the kernel down, ending any running cell. The next cell starts a new kernel."""
        manager, self._manager = self._manager, None
        if manager and manager.has_kernel:
            await manager.shutdown_kernel(now=True)

    async def remove(self) -> None:
        await self.stop()
        async with self._turn:
            await self.stop()  # A cell that was waiting may have started a kernel.
            self._close_link()

    async def execute(
        self,
        code: str,
        variables: dict[str, str],
        emit: Emit,
        abandoned: asyncio.Event,
        *,
        counted: bool = True,
    ) -> None:
        async with self._turn:
            if abandoned.is_set():
                return
            try:
                await self._ensure_started()
                await self._prepare(variables)
                if counted:
                    self._count += 1
                    await emit({"type": "number_of_executions", "execution_count": self._count})
                await self._run(code, emit, abandoned, history=counted)
                if variables:
                    await self._prepare({})
            except KernelDied as death:
                await self.stop()
                await emit(
                    outputs.error("ContextRestarting", f"{death}; the context's state is lost")
                )

    async def _ensure_started(self) -> None:
        if self._link and self._manager and await self._manager.is_alive():
            return
        await self.stop()
        self._close_link()
        stem = f"/run/interpreter/{uuid.uuid4().hex}"
        manager = self._manager = AsyncKernelManager(
            transport="ipc", ip=stem, connection_file=f"{stem}.json"
        )
        manager._kernel_spec = KernelSpec(argv=LANGUAGES[self._kernel].argv)
        identity = _identity()
        self._variables = {**_INHERITED, **identity["variables"]}
        self._count, self._from_template = 0, not identity["sandbox_id"]
        client: Any = None
        try:
            await manager.start_kernel(cwd=self.cwd, env=self._variables.copy())
            client = manager.client()
            client.start_channels(hb=False, stdin=False)
            await client.wait_for_ready(_START_TIMEOUT_S)
        except (OSError, RuntimeError) as error:
            if client:
                client.stop_channels()
            raise KernelDied(f"the {self.language} kernel did not start: {error}") from error
        self._link = Link(client)

    def _close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    async def _prepare(self, overrides: dict[str, str]) -> None:
        """Update the kernel's environment variables. The kernel may predate its sandbox."""
        identity, assign = _identity(), LANGUAGES[self._kernel].assign
        wanted = {**_INHERITED, **identity["variables"], **overrides}
        changed = {name for name, _ in self._variables.items() ^ wanted.items()}
        statements = [assign(name, wanted.get(name)) for name in changed]
        if self._from_template and identity["sandbox_id"] and self._kernel == "python":
            self._from_template = False
            statements.append(_RESEED)
        self._variables = wanted
        if statements:
            await self._run("\n".join(statements), ignore, asyncio.Event(), history=False)

    async def _run(self, code: str, emit: Emit, abandoned: asyncio.Event, *, history: bool) -> None:
        manager, link = self._manager, self._link
        assert link
        silent = emit is ignore and self._kernel == "python"
        request, interrupting = link.execute(code, silent=silent, history=history), None
        began = False
        try:
            while True:
                # Until the cell has begun, an interrupt would miss it.
                if began and not interrupting and abandoned.is_set():
                    interrupting = asyncio.create_task(self._interrupt())
                message = await link.receive(request, _CHECK_S)
                if message is None:
                    if manager is not self._manager or not manager or not await manager.is_alive():
                        raise KernelDied("the kernel ended, perhaps for lack of memory")
                    continue
                began, (kind, content) = True, message
                if content.get("execution_state") == "idle":
                    return
                if line := outputs.translate(kind, content):
                    await emit(line)
        finally:
            if interrupting:
                interrupting.cancel()

    async def _interrupt(self) -> None:
        """Interrupt the running cell, and stop the kernel if several tries have no effect.

        A cell that ignores interrupts would otherwise block its context for good.
        """
        for _ in range(4):
            if self._manager and self._manager.has_kernel:
                await self._manager.interrupt_kernel()
            await asyncio.sleep(_INTERRUPT_PATIENCE_S / 4)
        await asyncio.shield(self.stop())


def sandbox_variables() -> dict[str, str]:
    return dict(_identity()["variables"])


def _identity() -> dict[str, Any]:
    with open(_IDENTITY, "rb", buffering=0) as file:
        return _decode(file.read())


_decode: Callable[[bytes], dict[str, Any]] = functools.lru_cache(maxsize=1)(json.loads)
