"""Calls a sandbox's envd API from inside the server, by the way that the SDK's requests take.

So in a cluster the call is relayed to the sandbox's node. No call from here resumes a sandbox.
"""

from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import urlencode

import msgspec
from starlette.requests import Request
from starlette.types import Message, Receive, Send

from e2b_compat.envd_api.app import NO_RESUME
from e2b_compat.http.errors import ApiError
from e2b_compat.services.bundle import Services
from engine import SandboxRecord, wire

ToSandbox = Callable[[Request, Send, str, int], Awaitable[None]]
Sink = Callable[[bytes], Awaitable[None]]
_MAX_REFUSAL_BYTES = 64 * 1024


class Refusal(msgspec.Struct):
    code: str | int = ""
    message: str = ""


class Envd:
    def __init__(self, to_sandbox: ToSandbox, record: SandboxRecord, token: str) -> None:
        self._to_sandbox, self.record, self._token = to_sandbox, record, token

    @classmethod
    async def open(
        cls, services: Services, to_sandbox: ToSandbox, team: str, sandbox_id: str
    ) -> "Envd":
        """Refuse unless the sandbox is the team's, and runs."""
        status = (await services.engine.describe(team, sandbox_id)).status
        if status.paused:
            raise ApiError(409, "this sandbox is paused; resume it first")
        return cls(to_sandbox, status.record, services.credentials.access_token(sandbox_id))

    async def exchange(
        self,
        route: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        body: bytes | Receive,
        send: Send,
    ) -> None:
        """Make a request to `route`, which is a method and a path, and pass its reply to `send`."""

        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        method, path = route.split()
        fields = {**headers, "x-access-token": self._token, NO_RESUME: "1"}
        if isinstance(body, bytes):
            fields["content-length"] = str(len(body))
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "raw_path": path.encode(),
            "query_string": urlencode(query).encode(),
            "headers": [(name.encode(), text.encode("latin-1")) for name, text in fields.items()],
        }
        request = Request(scope, whole_body if isinstance(body, bytes) else body)
        await self._to_sandbox(request, send, self.record.id, wire.PORT)

    async def stream(
        self, route: str, query: Mapping[str, str], kind: str, body: bytes, sink: Sink | None
    ) -> None:
        """Like `exchange`, for a body of this content type. A refusal is raised."""
        status, refusal = 0, bytearray()

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status >= 300:
                refusal.extend(message.get("body", b"")[: _MAX_REFUSAL_BYTES - len(refusal)])
            elif sink and (data := message.get("body")):
                await sink(data)

        await self.exchange(route, query, {"content-type": kind}, body, send)
        if status >= 300:
            try:
                reason = msgspec.json.decode(refusal, type=Refusal).message
            except (msgspec.MsgspecError, UnicodeError):  # It was cut at the limit.
                reason = "the sandbox refused"
            raise ApiError(as_console_status(status), reason)

    async def call(self, method: str, message: object) -> None:
        """Call an RPC method whose reply says nothing."""
        body = msgspec.json.encode(message)
        await self.stream(f"POST {method}", {}, "application/json", body, None)


def as_console_status(status: int) -> int:
    """envd answers 401 for an unknown user, which the page would take for the end of a sign-in."""
    return 400 if status == 401 else status
