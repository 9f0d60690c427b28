"""Writing bodies."""

from collections.abc import Iterable

import msgspec
from starlette.responses import Response
from starlette.types import Send

from e2b_compat.timestamps import timestamp as timestamp


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


async def begin(send: Send, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": list(headers)})


async def write(send: Send, data: bytes, *, last: bool = False) -> None:
    """Send part of a response's body. This waits while the client is not reading."""
    await send({"type": "http.response.body", "body": data, "more_body": not last})
