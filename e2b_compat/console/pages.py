"""The console's page and its scripts and styles, which are built when the package is."""

import functools
import gzip
import secrets
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from e2b_compat.console.guards import page_policy
from e2b_compat.http.errors import ApiError

_DIRECTORY, _PAGE, _PREFIX = Path(__file__).with_name("static"), "index.html", "/static/"
_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_UNBUILT = "The console's pages have not been built. Run `make setup`, and restart the server.\n"


@functools.cache
def files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in _DIRECTORY.glob("*")}


def answer(request: Request) -> Response:
    """Every path outside /static gets the one page, whose script then picks the view."""
    if request.method not in ("GET", "HEAD"):
        raise ApiError(405, "the console's pages can only be read")
    if _PAGE not in files():
        return PlainTextResponse(_UNBUILT, 503)
    if request.scope["path"].startswith(_PREFIX):
        return _static(request, request.scope["path"].removeprefix(_PREFIX))
    nonce = secrets.token_urlsafe(16)
    page = files()[_PAGE].replace(b"{nonce}", nonce.encode())
    return HTMLResponse(page, headers={"content-security-policy": page_policy(nonce)})


def _static(request: Request, name: str) -> Response:
    if name not in files() or not (media_type := _TYPES.get(Path(name).suffix)):
        raise ApiError(404, "the console has no such file; reload the page")
    # Each name holds a hash of the file's content.
    headers = {"cache-control": "max-age=31536000, immutable", "vary": "Accept-Encoding"}
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(files()[name], 200, headers, media_type)
    return Response(_compressed(name), 200, headers | {"content-encoding": "gzip"}, media_type)


@functools.cache
def _compressed(name: str) -> bytes:
    return gzip.compress(files()[name], 6)
