"""Joins a page's terminal to a shell in a sandbox.

Binary messages carry the terminal's bytes both ways. The page's texts are `Control` messages. The
server sends one text, `open`, and says in its close why the terminal ended.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

import msgspec
from starlette.requests import Request

from e2b_compat.console.envd import Envd, Refusal
from e2b_compat.console.websocket import WebSocket
from e2b_compat.envd_api.envelopes import EnvelopeReader, RpcError, envelope
from e2b_compat.http.errors import Abort, ApiError
from e2b_compat.http.requests import int_parameter
from engine import EngineError, buffers

# The codes of the close. After INTERRUPTED, the shell may still be there for another try.
EXITED, SIGNED_OUT, INTERRUPTED, REFUSED = 4000, 4001, 4002, 4003
MAX_INPUT_BYTES = 1024 * 1024  # That the shell has not read yet.
_UNSHOWN_BYTES = 256 * 1024  # A browser reads without limit, so the page reports what it has shown.
_MAX_CELLS = 1000
_CHECK_S, _KILL_S = 1, 5
_SHELL = {
    "cmd": "/bin/bash",
    "args": ["-i", "-l"],
    "envs": {"TERM": "xterm-256color", "LANG": "C.UTF-8"},
}
_FAILURES = (ApiError, EngineError, RpcError, Abort, OSError)
_Cells = Annotated[int, msgspec.Meta(ge=1, le=_MAX_CELLS)]
Check = Callable[[], Awaitable[object]]  # It raises `ApiError` once the sign-in has ended.


class Size(msgspec.Struct):
    cols: _Cells
    rows: _Cells


class Control(msgspec.Struct, forbid_unknown_fields=True):
    size: Size | None = None
    shown: Annotated[int, msgspec.Meta(ge=0)] = 0  # Bytes, since the last report.


class _Output(msgspec.Struct):
    pty: bytes = b""


class _End(msgspec.Struct):
    status: str = ""


class _Event(msgspec.Struct):
    start: dict[str, int] | None = None
    data: _Output | None = None
    end: _End | None = None


class _Reply(msgspec.Struct):
    event: _Event = msgspec.field(default_factory=_Event)
    error: Refusal | None = None


class _Ending(NamedTuple):
    code: int
    reason: str
    kills_shell: bool = False


async def serve(envd: Envd, request: Request, check: Check) -> None:
    """The page names its shell, so that it finds the same one after a broken connection."""
    name = request.query_params.get("shell", "")
    if not re.fullmatch("[a-z0-9-]{1,64}", name):
        raise ApiError(400, "shell must be up to 64 lower-case letters, digits and dashes")
    size = Size(*(int_parameter(request, each, 80, 1, _MAX_CELLS) for each in ("cols", "rows")))
    socket = WebSocket(request)
    try:
        await _Terminal(envd, socket, f"console-{name}", size, check).run()
    finally:
        socket.abandon()


class _Terminal:
    def __init__(self, envd: Envd, socket: WebSocket, tag: str, size: Size, check: Check) -> None:
        self._envd, self._socket, self._tag, self._check = envd, socket, tag, check
        self._size, self._typed, self._unshown = size, bytearray(), 0
        self._opened, self._has_input = asyncio.Event(), asyncio.Event()
        self._caught_up = asyncio.Event()

    async def run(self) -> None:
        jobs = self._show_output(), self._read_page(), self._pass_input(), self._watch_sign_in()
        tasks = list(map(asyncio.create_task, jobs))
        try:
            ending = await next(asyncio.as_completed(tasks))
        except _FAILURES as error:
            ending = _Ending(INTERRUPTED, str(error))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        self._socket.close(ending.code, ending.reason)
        if ending.kills_shell:
            with contextlib.suppress(*_FAILURES):
                async with asyncio.timeout(_KILL_S):
                    await self._call("SendSignal", signal="SIGNAL_SIGKILL")

    async def _show_output(self) -> _Ending:
        last = await self._follow("Connect", {"process": {"tag": self._tag}})
        if last.error and last.error.code == "not_found":
            start = {"process": _SHELL, "pty": {"size": self._size}, "tag": self._tag}
            last = await self._follow("Start", start)
        if last.event.end:
            return _Ending(EXITED, last.event.end.status)
        error = last.error or Refusal("unavailable", "the sandbox stopped answering")
        passing = self._opened.is_set() or error.code == "unavailable"
        return _Ending(INTERRUPTED if passing else REFUSED, error.message)

    async def _follow(self, method: str, message: object) -> _Reply:
        """Pass a process's output on, and return the reply that ended it."""
        reader, last = EnvelopeReader(allow_end=True), _Reply()

        async def show(data: bytes) -> None:
            nonlocal last
            for each in reader.feed(data):
                reply = msgspec.json.decode(each, type=_Reply)
                if reply.error or reply.event.end:
                    last = reply
                elif reply.event.start is not None:
                    self._opened.set()
                    await self._socket.send("open")
                elif reply.event.data:
                    await self._show(reply.event.data.pty)

        route, kind = f"POST /process.Process/{method}", "application/connect+json"
        await self._envd.stream(route, {}, kind, envelope(message), show)
        return last

    async def _show(self, data: bytes) -> None:
        self._unshown += len(data)
        await self._socket.send(data)
        while self._unshown > _UNSHOWN_BYTES:
            self._caught_up.clear()
            await self._caught_up.wait()

    async def _read_page(self) -> _Ending:
        """This never waits for the shell, which may itself be waiting for the page's report."""
        async for message in self._socket.messages():
            if isinstance(message, bytes):
                self._typed += message
                buffers.note("request", len(self._typed))
                if len(self._typed) > MAX_INPUT_BYTES:
                    return _Ending(REFUSED, f"over {MAX_INPUT_BYTES} bytes of input wait", True)
            else:
                try:
                    control = msgspec.json.decode(message, type=Control)
                except msgspec.MsgspecError as error:
                    return _Ending(REFUSED, f"invalid message: {error}", True)
                self._size = control.size or self._size
                self._unshown = max(0, self._unshown - control.shown)
                self._caught_up.set()
            self._has_input.set()
        return _Ending(EXITED, "", True)

    async def _pass_input(self) -> _Ending:
        await self._opened.wait()
        size = None
        while True:
            self._has_input.clear()
            typed, self._typed = bytes(self._typed), bytearray()
            if typed and (ending := await self._sign_out()):
                return ending
            try:
                if size != (size := self._size):
                    await self._call("Update", pty={"size": size})
                if typed:
                    await self._call("SendInput", input={"pty": typed})
            except ApiError as error:
                if error.status >= 500 or error.status == 429:
                    raise  # Any other refusal means that the shell has ended, as its output says.
            await self._has_input.wait()

    async def _watch_sign_in(self) -> _Ending:
        while not (ending := await self._sign_out()):
            await asyncio.sleep(_CHECK_S)
        return ending

    async def _sign_out(self) -> _Ending | None:
        try:
            await self._check()
        except ApiError as error:
            return _Ending(SIGNED_OUT, str(error), True)
        return None

    async def _call(self, method: str, **fields: object) -> None:
        message = {"process": {"tag": self._tag}, **fields}
        await self._envd.call(f"/process.Process/{method}", message)
