"""Keeps other pages out of the console.

Guests serve pages on sibling subdomains. A browser counts those as the same site, so it adds even a
`SameSite` cookie to their requests. Only the origin tells them apart.
"""

from collections.abc import Iterable

from starlette.requests import Request

from e2b_compat.http.errors import ApiError

_HEADERS = {
    # A page replaces this with its own policy. Nothing else may run or load anything.
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'; sandbox",
    b"x-frame-options": b"DENY",
    b"x-content-type-options": b"nosniff",
    b"cross-origin-opener-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"origin-agent-cluster": b"?1",
    b"referrer-policy": b"same-origin",
    b"cache-control": b"no-store",
}


def page_policy(nonce: str) -> str:
    """The nonce is for the style sheets that the terminal makes."""
    return (
        f"default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; "
        "img-src 'self' blob:; font-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )


def with_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return list((_HEADERS | dict(headers)).items())


def require_own_page(request: Request, url: str) -> None:
    """Refuse whatever another page asked for, and any change or WebSocket that names no origin."""
    headers = request.headers
    # The port in `Host` differs from the console's own if it is reached through a tunnel.
    own: list[str | None] = [url, f"https://{headers['host']}"]
    if request.method == "GET" and "upgrade" not in headers:
        own.append(None)
    site = headers.get("sec-fetch-site", "none")
    if headers.get("origin") not in own or site not in ("same-origin", "none"):
        raise ApiError(403, f"only the console's own pages may call this, with the Origin {url}")
