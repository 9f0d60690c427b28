"""Lets pages of any origin call an API, as E2B does.

That gives a page nothing by itself: every call needs a key, a token or a signature, and a browser
adds none of those unasked.
"""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_EXPOSED = (
    *("X-Next-Token", "X-Total-Running", "Retry-After", "Should-Retry"),
    *("Accept-Ranges", "Content-Disposition", "Content-Range"),
)
_PREFLIGHT_LIFETIME_S = 7200  # The longest that Chromium remembers one.


def open_to_pages(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, which then never sees a preflight."""

    async def inner(scope: Scope, receive: Receive, send: Send) -> None:
        scope["send"] = send  # For the 500 that the connection sends if `app` fails.
        await app(scope, receive, send)
        scope.pop("send", None)  # It refers back to the scope.

    return CORSMiddleware(
        inner,
        allow_origins=["*"],
        allow_methods=_METHODS,
        allow_headers=["*"],
        expose_headers=_EXPOSED,
        max_age=_PREFLIGHT_LIFETIME_S,
    )
