"""A guest's files. Whatever they hold or are named, a browser never gets one as a page."""

import posixpath
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.types import Message, Send

from e2b_compat.console.envd import Envd, as_console_status

_PASSED_BACK = (b"content-length", b"content-range")
_JSON, _BYTES = "application/json", "application/octet-stream"


async def list_directory(envd: Envd, request: Request, send: Send) -> None:
    route, body = "POST /filesystem.Filesystem/ListDir", msgspec.json.encode(_path(request))
    await envd.exchange(route, {}, {"content-type": _JSON}, body, _labelled(send, _JSON))


async def download(envd: Envd, request: Request, send: Send) -> None:
    query = _path(request)
    name = quote(posixpath.basename(query["path"]), safe="")
    saving = _labelled(send, _BYTES, f"attachment; filename*=utf-8''{name}")
    await envd.exchange("GET /files", query, _chosen(request, "range"), b"", saving)


async def upload(envd: Envd, request: Request, send: Send) -> None:
    headers = {"content-type": _BYTES, **_chosen(request, "content-length", "transfer-encoding")}
    reply = _labelled(send, _JSON)
    await envd.exchange("POST /files", _path(request), headers, request.receive, reply)


def _path(request: Request) -> dict[str, str]:
    return {"path": request.query_params.get("path", "")}


def _chosen(request: Request, *names: str) -> dict[str, str]:
    return {name: request.headers[name] for name in names if name in request.headers}


def _labelled(send: Send, content_type: str, disposition: str = "") -> Send:
    """Return a `send` that replaces the headers which a file's name or a node could choose."""

    async def relabel(message: Message) -> None:
        if message["type"] == "http.response.start":
            succeeded = message["status"] < 300
            headers = [each for each in message["headers"] if each[0] in _PASSED_BACK]
            headers.append((b"content-type", (content_type if succeeded else _JSON).encode()))
            if succeeded and disposition:
                headers.append((b"content-disposition", disposition.encode()))
            message.update(headers=headers, status=as_console_status(message["status"]))
        await send(message)

    return relabel
