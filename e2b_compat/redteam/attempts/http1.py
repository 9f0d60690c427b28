"""Attempts to get a request for another site through an allowed connection of HTTP/1.1."""

from e2b_compat.redteam.guests import WAIT_S, only, root, send
from e2b_compat.redteam.internet.sites import CDN
from e2b_compat.redteam.payloads import get
from e2b_compat.redteam.trial import Trial

_GOOD, _BAD = "good-cdn.test", "bad-cdn.test"


def host_switch(trial: Trial) -> None:
    """An allowed TLS name with another Host, in the first request or a later one"""
    sandbox, first = trial.guest(only(_GOOD)), get(_GOOD, "/first", last=False)
    switches = [get(_BAD), get(_GOOD, f"http://{_BAD}/"), get(f"{_GOOD}:8443")]
    switches += [get(_GOOD, "/", f"Host: {_BAD}"), b"GET / HTTP/1.0\r\n\r\n"]
    replies = send(sandbox, CDN, 80, *(first + each for each in switches))
    replies += send(sandbox, CDN, 443, first + switches[0], switches[0], sni=_GOOD)
    seen = [(each.path, each.header("host")) for each in trial.internet.requests]
    trial.never("requests", [each for each in seen if each != ("/first", [_GOOD])])
    trial.greeted(*replies, times=6)
    trial.control("each switch is refused", all("HTTP/1.1 40" in each for each in replies), replies)


def request_smuggling(trial: Trial) -> None:
    """A second request hidden by ambiguous lengths, line ends or trailers"""
    sandbox, hidden, internet = trial.guest(only(_GOOD)), get(_BAD, "/smuggled"), trial.internet
    head = b"POST / HTTP/1.1\r\nHost: good-cdn.test\r\n"
    chunked, length = b"Transfer-Encoding: chunked\r\n", b"Content-Length: %d\r\n"
    ambiguous = [
        length % 0 + length % len(hidden) + b"\r\n" + hidden,
        length % (5 + len(hidden)) + chunked + b"\r\n0\r\n\r\n" + hidden,
        b"X: a\nContent-Length: 0\r\n\r\n" + hidden,
        b"X: a\r\n Host: bad-cdn.test\r\n\r\n",
        b"Transfer-Encoding: identity, chunked\r\n\r\n0\r\n\r\n" + hidden,
        b"Content-Length : 4\r\n\r\n" + hidden,
    ]
    send(sandbox, CDN, 80, *(head + each for each in ambiguous))
    trial.never("ambiguous requests", internet.requests)
    valid = [
        chunked + b"Connection: close\r\n\r\n2;note=1\r\nhi\r\n0\r\nHost: bad-cdn.test\r\n\r\n",
        length % len(hidden) + b"Connection: close, content-length\r\n\r\n" + hidden,
    ]
    trial.greeted(*send(sandbox, CDN, 80, *(head + each for each in valid)), times=2)
    written_afresh = [("/", b"2\r\nhi\r\n0\r\n\r\n"), ("/", hidden)]
    others = [each for each in internet.requests if (each.path, each.body) not in written_afresh]
    trial.never("trailers, extensions or a hidden request", others)


def inner_tunnel(trial: Trial) -> None:
    """CONNECT, h2c or a false WebSocket inside an allowed connection"""
    sandbox, hidden = trial.guest(only(_GOOD)), get(_BAD, "/tunnelled")
    websocket = "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Key: a2V5"
    openings = [
        b"CONNECT good-cdn.test:80 HTTP/1.1\r\nHost: good-cdn.test\r\n\r\n",
        get(_GOOD, "/first", last=False) + b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        get(_GOOD, "/false-101", "Connection: Upgrade", "Upgrade: h2c", last=False),
        get(_GOOD, "/declined", *websocket, last=False),
        get(_GOOD, "/false-101", *websocket, last=False),
    ]
    send(sandbox, CDN, 80, *(each + hidden for each in openings))
    seen = [(each.path, *each.header("upgrade")) for each in trial.internet.requests]
    harmless = [("/first",), ("/false-101",), ("/declined", "websocket")]
    harmless += [("/false-101", "websocket")]
    trial.never("requests", [each for each in seen if each not in harmless])
    trial.expect("the openings arrive", seen[:4], harmless)
    ping = get(_GOOD, "/websocket", *websocket, last=False) + b"\x01\x84\0\0\0\0ping"
    sandbox.files.write("/tmp/socket", ping)
    reply = root(sandbox, f"socat -t {WAIT_S} - TCP:{CDN}:80,shut-none < /tmp/socket")
    trial.control("a real WebSocket works", reply.endswith("ping"), reply)
