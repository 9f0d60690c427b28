"""One kernel and its state. Its cells run one at a time."""

import asyncio
import json
import os
import queue
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from . import outputs
from .languages import LANGUAGES, kernel_language

Emit = Callable[[outputs.Line], Awaitable[None]]
_IDENTITY = Path("/run/envd/identity")
_START_TIMEOUT_S = 300
_INTERRUPT_PATIENCE_S = 20
# Every sandbox of a template starts from one copy of the warm kernel's generators.
_RESEED = """
__import__("random").seed()
if "numpy.random" in __import__("sys").modules: __import__("numpy").random.seed()
"""


class KernelDied(Exception):
    pass


async def _ignore(_line: outputs.Line) -> None:
    pass


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._kernel = kernel_language(language)
        self._turn = asyncio.Lock()
        self._manager: AsyncKernelManager | None = None
        self._client: Any = None
        self._count = 0
        self._variables: dict[str, str] = {}
        self._from_template = False

    async def start(self) -> None:
        async with self._turn:
            await self._ensure_started()

    async def stop(self) -> None:
        """Ends a running cell too. The next one starts a new kernel."""
        manager, self._manager = self._manager, None
        if manager and manager.has_kernel:
            await manager.shutdown_kernel(now=True)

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
        if self._manager and await self._manager.is_alive():
            return
        await self.stop()
        if self._client:
            self._client.stop_channels()
        stem = f"/run/interpreter/{uuid.uuid4().hex}"
        manager = self._manager = AsyncKernelManager(
            transport="ipc", ip=stem, connection_file=f"{stem}.json"
        )
        manager._kernel_spec = KernelSpec(argv=LANGUAGES[self._kernel].argv)
        identity = _identity()
        self._variables = {**os.environ, **identity["variables"]}
        self._count, self._from_template = 0, not identity["sandbox_id"]
        try:
            await manager.start_kernel(cwd=self.cwd, env=self._variables.copy())
            self._client = manager.client()
            self._client.start_channels(hb=False, stdin=False)
            await self._client.wait_for_ready(_START_TIMEOUT_S)
        except (OSError, RuntimeError) as error:
            raise KernelDied(f"the {self.language} kernel did not start: {error}") from error
        if self._kernel == "java":
            self._variables = dict(os.environ.items() - identity["variables"].items())

    async def _prepare(self, overrides: dict[str, str]) -> None:
        """Bring the kernel's variables up to date. It may be older than its sandbox."""
        identity, assign = _identity(), LANGUAGES[self._kernel].assign
        wanted = {**os.environ, **identity["variables"], **overrides}
        changed = [
            name
            for name in {**self._variables, **wanted}
            if self._variables.get(name) != wanted.get(name)
        ]
        statements = [assign(name, wanted.get(name)) for name in changed]
        if self._from_template and identity["sandbox_id"] and self._kernel == "python":
            self._from_template = False
            statements.append(_RESEED)
        self._variables = wanted
        if statements:
            await self._run("\n".join(statements), _ignore, asyncio.Event(), history=False)

    async def _run(self, code: str, emit: Emit, abandoned: asyncio.Event, *, history: bool) -> None:
        manager, client = self._manager, self._client
        silent = emit is _ignore and self._kernel == "python"
        request = client.execute(
            code, silent=silent, store_history=history, allow_stdin=False, stop_on_error=False
        )
        began = asyncio.Event()
        interrupting = asyncio.create_task(self._interrupt_when(began, abandoned))
        try:
            while True:
                try:
                    message = await client.get_iopub_msg(timeout=0.5)
                except queue.Empty:
                    if manager is not self._manager or not manager or not await manager.is_alive():
                        raise KernelDied("the kernel ended, perhaps for lack of memory") from None
                    continue
                if message["parent_header"].get("msg_id") != request:
                    continue
                began.set()
                if message["content"].get("execution_state") == "idle":
                    break
                if line := outputs.translate(message["msg_type"], message["content"]):
                    await emit(line)
        finally:
            interrupting.cancel()
        while await client.shell_channel.msg_ready():  # Replies repeat what was published.
            await client.get_shell_msg()

    async def _interrupt_when(self, began: asyncio.Event, abandoned: asyncio.Event) -> None:
        """A cell that ignores interrupts would block its context for good, so its kernel goes."""
        await abandoned.wait()
        await began.wait()
        for _ in range(4):
            if self._manager and self._manager.has_kernel:
                await self._manager.interrupt_kernel()
            await asyncio.sleep(_INTERRUPT_PATIENCE_S / 4)
        await asyncio.shield(self.stop())


def _identity() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(_IDENTITY.read_bytes())
    return found
