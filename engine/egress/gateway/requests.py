"""A guest's HTTP requests, parsed strictly and checked against their connection, with no I/O."""

import re
from typing import Any

import h11

from engine.egress.gateway.sniffing import MAX_HEAD_BYTES, authority_name
from engine.records import Injection
from engine.util.hop_by_hop import Headers, end_to_end

_HEAD_END = re.compile(rb"\n\r?\n")
_BARE_LF_OR_FOLD = re.compile(rb"(?<!\r)\n|\n[ \t]|\r(?!\n)")
_ABSOLUTE = re.compile(rb"(https?)://([^/?#]*)(.*)", re.IGNORECASE)
_NOT_IN_A_HEADER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Refused(Exception):
    def __init__(self, status: int, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.reason = status, reason


class RequestParser:
    """Parses one request strictly, and holds the h11 state for its response.

    h11 alone would accept bare line feeds and folded headers.
    """

    def __init__(self) -> None:
        self.http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._head: bytearray | None = bytearray()
        self._refusal: Refused | None = None

    def feed(self, data: bytes) -> None:
        if self._head is None:
            self.http.receive_data(data)
            return
        searched = max(0, len(self._head) - 2)
        self._head += data
        end = _HEAD_END.search(self._head, searched, MAX_HEAD_BYTES)
        if end and not _BARE_LF_OR_FOLD.search(self._head, 0, end.end()):
            self.http.receive_data(bytes(self._head))
            self._head = None
        elif end or len(self._head) >= MAX_HEAD_BYTES:
            detail = "the head is too long, or has a bare line feed or a folded header"
            self._refusal = Refused(400, "malformed_request", detail)

    def next_event(self) -> Any:
        if self._refusal:
            raise self._refusal
        try:
            return self.http.next_event()
        except h11.RemoteProtocolError:  # h11's message may quote a header, so it is not passed on.
            raise Refused(400, "malformed_request", "the request is not valid HTTP/1.1") from None


def check(request: h11.Request, name: str, port: int) -> bytes:
    """Return the target to send upstream, or refuse a request that is not plainly for `name`."""
    headers = dict(request.headers)
    if request.method == b"CONNECT" or request.http_version not in (b"1.0", b"1.1"):
        raise Refused(
            403, "tunnel", "CONNECT and HTTP/2 are not allowed on an inspected connection"
        )
    if b"transfer-encoding" in headers and (
        b"content-length" in headers or request.http_version == b"1.0"
    ):
        raise Refused(400, "malformed_request", "the request's length is ambiguous")
    authorities, target = [headers.get(b"host", b"")], request.target
    if absolute := _ABSOLUTE.fullmatch(target):
        right_scheme = absolute[1].lower() == (b"https" if port == 443 else b"http")
        authorities.append(absolute[2] if right_scheme else b"")
        target = b"/" + absolute[3].removeprefix(b"/")
    if any(authority_name(each, port) != name for each in authorities):
        raise Refused(
            403, "host_mismatch", f"this connection is for {name}, and the request is not"
        )
    if not target.startswith(b"/") and (request.method, target) != (b"OPTIONS", b"*"):
        raise Refused(400, "malformed_request", "the request's target is not a path")
    return target


def wants_websocket(request: h11.Request) -> bool:
    headers = dict(request.headers)
    has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
    return (
        request.method == b"GET"
        and headers.get(b"upgrade", b"").lower() == b"websocket"
        and not has_body
    )


def upstream_headers(
    request: h11.Request, name: str, injections: list[Injection], secrets: dict[str, bytes]
) -> tuple[Headers, list[bytes]]:
    """Return the headers to send, and the secrets that they hold."""
    sent, added, used = dict(request.headers), [], []
    for injection in injections:
        if (
            injection.trigger is not None
            and sent.get(injection.header.lower().encode()) != injection.trigger.encode()
        ):
            continue
        value = b""
        for part in injection.parts:
            piece = part.encode() if isinstance(part, str) else secrets.get(part.handle)
            if piece is None or _NOT_IN_A_HEADER.search(piece):
                detail = (
                    f"a secret for the header {injection.header} is missing or holds a line break"
                )
                raise Refused(502, "secret_unusable", detail)
            value += piece
            used += [] if isinstance(part, str) else [piece.strip(b" \t")]
        added.append((injection.header.encode(), value.strip(b" \t")))
    if injections and request.method.upper() in (b"TRACE", b"TRACK"):
        raise Refused(403, "trace", "TRACE would echo the injected headers")
    replaced = {b"host", *(injection.header.lower().encode() for injection in injections)}
    if used:  # A compressed reply could not be searched for the secrets.
        replaced.add(b"accept-encoding")
        added.append((b"Accept-Encoding", b"identity"))
    if b"transfer-encoding" in sent:
        added.append((b"Transfer-Encoding", b"chunked"))
    if wants_websocket(request):
        added += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    kept = [
        pair for pair in end_to_end(request.headers.raw_items()) if pair[0].lower() not in replaced
    ]
    return [(b"Host", name.encode()), *kept, *added], used
