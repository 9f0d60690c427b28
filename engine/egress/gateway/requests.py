"""A guest's HTTP requests, parsed strictly and checked against their connection, with no I/O."""

import re
from typing import Any

import h11

from engine.egress.gateway.sniffing import MAX_HEAD_BYTES, authority_name
from engine.records import Injection
from engine.util.hop_by_hop import HOP_BY_HOP, Headers, end_to_end

_HEAD_END = re.compile(rb"\n\r?\n")
_BARE_LF_OR_FOLD = re.compile(rb"(?<!\r)\n|\n[ \t]|\r(?!\n)")
_ABSOLUTE = re.compile(rb"(https?)://([^/?#]*)(.*)", re.IGNORECASE)
_NOT_IN_A_HEADER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_NO_TUNNEL = "an inspected connection allows no CONNECT, and HTTP/2 only as agreed in TLS"
_NOT_HTTP2 = "the request is not valid HTTP/2"
_NOT_IN_HTTP2 = HOP_BY_HOP - {b"te", b"trailer", b"expect"}
_GRPC = re.compile(rb"application/grpc(?:-web)?(?:[+;]|\Z)", re.IGNORECASE)


class Refused(Exception):
    def __init__(self, status: int, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.reason = status, reason

    @property
    def explanation(self) -> str:
        return f"Refused by the sandbox's egress gateway ({self.reason}): {self}"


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


def from_http2(fields: Headers, *, ends: bool) -> h11.Request:
    """Return the HTTP/1.1 request that a stream's headers stand for, or refuse them.

    Both versions then pass the same checks, so nothing in one can mean more in the other.
    """
    pseudo = dict(pair for pair in fields if pair[0].startswith(b":"))
    headers = fields[len(pseudo) :]  # h11 refuses any late or repeated name with a colon.
    sent, malformed = dict(headers), Refused(400, "malformed_request", _NOT_HTTP2)
    if pseudo.get(b":method") == b"CONNECT":
        raise Refused(403, "tunnel", _NO_TUNNEL)
    if (
        pseudo.keys() - {b":authority"} != {b":method", b":scheme", b":path"}
        or pseudo[b":scheme"] != b"https"
        or any(name in _NOT_IN_HTTP2 or name != name.lower() for name in sent)
    ):
        raise malformed
    if b":authority" in pseudo and sent.get(b"host") != pseudo[b":authority"]:
        headers.insert(0, (b"host", pseudo[b":authority"]))
    if b"content-length" not in sent and not ends:
        headers.append((b"transfer-encoding", b"chunked"))
    elif b"content-length" not in sent and pseudo[b":method"] in (b"POST", b"PUT", b"PATCH"):
        headers.append((b"content-length", b"0"))  # Servers of HTTP/1.1 insist on a length.
    try:
        request = h11.Request(method=pseudo[b":method"], target=pseudo[b":path"], headers=headers)
    except h11.LocalProtocolError:
        raise malformed from None
    if ends and has_body(request):
        raise malformed
    return request


def check(request: h11.Request, name: str, port: int) -> bytes:
    """Return the target to send upstream, or refuse a request that is not plainly for `name`."""
    headers = dict(request.headers)
    if request.method == b"CONNECT" or request.http_version not in (b"1.0", b"1.1"):
        raise Refused(403, "tunnel", _NO_TUNNEL)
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


def has_body(request: h11.Request) -> bool:
    headers = dict(request.headers)
    return b"transfer-encoding" in headers or bool(headers.get(b"content-length", b"").strip(b"0"))


def is_grpc(content_type: bytes) -> bool:
    return bool(_GRPC.match(content_type))


def wants_websocket(request: h11.Request) -> bool:
    upgrade = dict(request.headers).get(b"upgrade", b"").lower()
    return request.method == b"GET" and upgrade == b"websocket" and not has_body(request)


def upstream_trailers(trailers: Headers, injections: list[Injection]) -> Headers:
    """Leave out those that could change where a request goes, its length, or an injected header."""
    fixed = {b"host", b"content-length", *(each.header.lower().encode() for each in injections)}
    try:
        valid = h11.EndOfMessage(headers=trailers).headers
    except h11.LocalProtocolError:
        raise Refused(400, "malformed_request", "a trailer is not valid") from None
    return [pair for pair in end_to_end(valid) if pair[0] not in fixed]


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
        replaced |= {b"accept-encoding", b"grpc-accept-encoding"}
        if is_grpc(sent.get(b"content-type", b"")):
            added.append((b"grpc-accept-encoding", b"identity"))
        added.append((b"Accept-Encoding", b"identity"))
    if b"transfer-encoding" in sent:
        added.append((b"Transfer-Encoding", b"chunked"))
    if wants_websocket(request):
        added += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    kept = [
        pair for pair in end_to_end(request.headers.raw_items()) if pair[0].lower() not in replaced
    ]
    return [(b"Host", name.encode()), *kept, *added], used
