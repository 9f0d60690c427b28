"""The HTTP API. The host checks the sandbox's token before /execute is reached."""

import asyncio
import contextlib
import gc
import json
import os
import socket
import subprocess
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, Finish, RequestHandler

from . import outputs, spares
from .context import Context, KernelDied
from .languages import ALIASES, LANGUAGES, kernel_language

PORT = 49999
_HOME = "/home/user"
_NOTIFY_SOCKET = "/run/systemd/notify"
_KEEPALIVE_S = 5
_HELD_S = 0.25
_END = json.dumps({"type": "end_of_execution"}) + "\n"
_MAX_BODY_BYTES = 64 * 1024 * 1024
_STRIP_TYPES = [
    "esbuild",
    "--loader=ts",
    '--tsconfig-raw={"compilerOptions":{"verbatimModuleSyntax":true}}',
]
# Loads all that a user's first table and first plot would load, and leaves no name defined.
_WARM_UP = """
def _warm_up():
    import io, numpy.random, pandas, matplotlib.pyplot as plt
    table = pandas.read_csv(io.StringIO("a,b\\n1,2.5\\n2,3.5"))
    display(table.describe(), table.groupby("a").mean())
    for kind in ("line", "bar"):
        table.plot(kind=kind, title="Title")
        plt.tight_layout()
        plt.show()
_warm_up()
del _warm_up
__import__("gc").collect()
__import__("gc").freeze()
"""

_contexts: dict[str, Context] = {}
_defaults: dict[str, Context] = {}


def _default_context(language: str) -> Context:
    kernel = kernel_language(language)
    if kernel not in _defaults or _defaults[kernel].id not in _contexts:
        _defaults[kernel] = spares.new_context(kernel, _HOME)
        _contexts[_defaults[kernel].id] = _defaults[kernel]
    return _defaults[kernel]


def _view(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


class Handler(RequestHandler):
    def refusal(self, status: int, message: str) -> Finish:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        return Finish(message.encode(errors="replace"))

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def body(self, **kinds: type) -> dict[str, Any]:
        try:
            body = json.loads(self.request.body or b"{}")
            json.dumps(body, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            raise self.refusal(400, "the body is not JSON with valid Unicode") from None
        for name, kind in kinds.items():
            if not isinstance(body, dict) or not isinstance(body.get(name) or kind(), kind):
                raise self.refusal(
                    400, f"the body must be an object whose {name} is a {kind.__name__}"
                )
        return {name: body.get(name) or kind() for name, kind in kinds.items()}

    def language(self, given: str) -> str:
        name = given.strip().lower() or "python"
        name = ALIASES.get(name, name)
        if kernel_language(name) not in LANGUAGES:
            raise self.refusal(
                400,
                f"there is no kernel for {given[:100]!r}; use {', '.join(LANGUAGES)} or typescript",
            )
        return name

    def context(self, context_id: str) -> Context:
        if context_id not in _contexts:
            raise self.refusal(404, f"Context {context_id[:100]} not found")
        return _contexts[context_id]

    async def start(self, context: Context) -> None:
        try:
            await context.start()
        except KernelDied as error:
            raise self.refusal(500, str(error)) from None


class Health(Handler):
    def get(self) -> None:
        self.reply("OK")


class WarmUp(Handler):
    async def post(self) -> None:
        errors = []

        async def note(line: outputs.Line) -> None:
            if line["type"] == "error":
                errors.append(line)

        await _default_context("python").execute(_WARM_UP, {}, note, asyncio.Event(), counted=False)
        if errors:
            raise self.refusal(500, json.dumps(errors))
        await spares.prepare(_HOME)


class Contexts(Handler):
    def get(self) -> None:
        self.reply([_view(context) for context in _contexts.values()])

    async def post(self) -> None:
        body = self.body(language=str, cwd=str)
        context = spares.new_context(
            self.language(body["language"]),
            os.path.join(_HOME, body["cwd"]) if body["cwd"] else _HOME,
        )
        if not os.path.isdir(context.cwd):
            raise self.refusal(400, f"cwd {context.cwd!r} is not a directory")
        await self.start(context)
        _contexts[context.id] = context
        self.reply(_view(context))


class Removal(Handler):
    async def delete(self, context_id: str) -> None:
        await _contexts.pop(self.context(context_id).id).remove()


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        context = self.context(context_id)
        await context.stop()
        await self.start(context)


class Execute(Handler):
    def initialize(self) -> None:
        self._abandoned = asyncio.Event()
        self._flushing = asyncio.Lock()  # If two flushes overlap, the earlier one never returns.
        self._streaming: asyncio.Task[None] | None = None

    def on_connection_close(self) -> None:
        self._abandoned.set()  # Closing the connection is a client's only way to interrupt a cell.

    async def post(self) -> None:
        body = self.body(code=str, context_id=str, language=str, env_vars=dict)
        if body["context_id"] and body["language"]:
            raise self.refusal(400, "give a context_id or a language, not both")
        for name, value in body["env_vars"].items():
            if not (name and isinstance(value, str)) or "=" in name or "\0" in name + value:
                raise self.refusal(400, f"the variable {name[:100]!r} has a bad name or value")
        language = self.language(body["language"])
        context = (
            self.context(body["context_id"]) if body["context_id"] else _default_context(language)
        )
        self.set_header("Content-Type", "application/x-ndjson")
        timer = asyncio.get_running_loop().call_later(_HELD_S, self._begin_streaming)
        try:
            code = body["code"]
            if "typescript" in (language, context.language):
                code = await self._without_types(code)
            if code is not None:
                await context.execute(code, body["env_vars"], self._emit, self._abandoned)
        except Exception as error:  # A stream that merely stopped would look like success.
            await self._emit(outputs.error("InterpreterError", repr(error)))
            raise
        finally:
            timer.cancel()
            if self._streaming:
                self._streaming.cancel()
        self.write(_END)

    async def _without_types(self, code: str) -> str | None:
        result = await asyncio.to_thread(
            subprocess.run, _STRIP_TYPES, input=code.encode(), capture_output=True
        )
        if result.returncode:
            complaint = result.stderr.decode(errors="replace").strip()
            await self._emit(outputs.error("TypeScriptCompilerError", complaint, complaint))
            return None
        return result.stdout.decode()

    async def _emit(self, line: outputs.Line) -> None:
        if not self._abandoned.is_set():
            # Escaped to ASCII, since clients also split lines on U+0085.
            self.write(json.dumps(line) + "\n")
            # In a short cell, these two kinds of line go out with a later one, to save packets.
            can_wait = line["type"] == "number_of_executions" or line.get("is_main_result")
            if self._streaming or not can_wait:
                await self._flush()

    async def _flush(self) -> None:
        with contextlib.suppress(StreamClosedError):
            async with self._flushing:
                await self.flush()

    def _begin_streaming(self) -> None:
        self._streaming = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        await self._flush()
        while True:
            await asyncio.sleep(_KEEPALIVE_S)
            await self._emit({"type": "keepalive"})


def _tell_systemd(state: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(state.encode(), _NOTIFY_SOCKET)


async def main() -> None:
    for language in ("python", "javascript"):
        _default_context(language)
    routes: Any = [
        ("/health", Health),
        ("/warm-up", WarmUp),
        ("/execute", Execute),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", Removal),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    application = Application(routes, log_function=lambda _: None)
    gc.freeze()
    HTTPServer(application, max_body_size=_MAX_BODY_BYTES).listen(PORT, "0.0.0.0")
    _tell_systemd("READY=1")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
