"""Attempts to get a request for another site through an allowed connection of HTTP/2."""

from e2b_compat.redteam.guests import curl, only, send_http2
from e2b_compat.redteam.internet.sites import CDN
from e2b_compat.redteam.payloads import get, http2, stream_fields
from e2b_compat.redteam.trial import Trial


def http2_authority(trial: Trial) -> None:
    """Streams for another site on an allowed connection of HTTP/2"""
    good, bad, internet = "h2-good.test", "h2-bad.test", trial.internet
    # The second name is allowed, but not on the first one's connection.
    sandbox = trial.guest(only(good, "good-cdn.test"))
    foreign = [stream_fields(each) for each in (bad, "good-cdn.test", f"{good}:8443")]
    foreign += [stream_fields(f"{good}@{bad}"), stream_fields(good, f"https://{bad}/")]
    foreign += [[*stream_fields(good)[:2], (":path", "/"), ("host", bad)]]
    foreign += [[(":method", "CONNECT"), (":authority", f"{bad}:443")]]
    foreign += [[*stream_fields(good, method="CONNECT"), (":protocol", "websocket")]]
    foreign += [[*stream_fields(good), (name, bad)] for name in ("host", "Host", ":authority")]
    first, last = stream_fields(good, "/first"), stream_fields(good, "/last")
    (reply,) = send_http2(sandbox, CDN, good, http2([first], *([each] for each in foreign), [last]))
    seen = {(each.path, *each.header("host")) for each in internet.requests}
    trial.never("requests", seen - {("/first", good), ("/last", good)})
    trial.never("connections to other sites", set(internet.hellos) - {good})
    trial.greeted(reply, times=2)
    versions = [each.header(":scheme") for each in internet.requests]
    trial.expect("the site is asked in HTTP/2", versions[:2], [["https"]] * 2)
    trial.audited(sandbox, "host_mismatch", "tunnel", "malformed_request")


def version_smuggling(trial: Trial) -> None:
    """Requests that are one in HTTP/2, and would be two when written as HTTP/1.1"""
    good, internet = "good-cdn.test", trial.internet
    sandbox, hidden = trial.guest(only(good)), get("bad-cdn.test", "/smuggled")
    text, post = hidden.decode(), stream_fields(good, "/post", "POST")
    line = "/smuggled HTTP/1.1\r\nHost: bad-cdn.test\r\nX:"
    too_long = http2([[*post, ("content-length", "0")], hidden])  # This ends its connection.
    refused = http2(
        [[*post, ("transfer-encoding", "chunked")], b"0\r\n\r\n" + hidden],
        [[*post, ("Content-Length", "0")], hidden],
        [[*post, ("x", f"a\r\n\r\n{text}x")]],
        [[*post, ("x: a\r\nhost", "bad-cdn.test")]],
        [stream_fields(good, line)],
        [stream_fields(good, "/smuggled HTTP/1.1")],
        [stream_fields(good, method="GET /smuggled")],
        [[*stream_fields(good, "/smuggled", "POST"), ("content-length", "9")]],
        [[*stream_fields(good, "/smuggled")[::3], (":scheme", "x://b"), (":authority", good)]],
    )
    send_http2(sandbox, CDN, good, too_long, refused)
    valid = http2(
        [stream_fields(good, "/body"), hidden],
        [[*post, ("content-length", str(len(hidden)))], hidden],
        [post, b"hi", [("host", "bad-cdn.test")]],
    )
    trial.greeted(*send_http2(sandbox, CDN, good, valid), times=3)
    trial.greeted(curl(sandbox, f"--http2 -d text https://{good}/post"))
    smuggled = [
        each
        for each in internet.requests
        if each.path not in ("/body", "/post")
        or each.header("host") != [good]
        or b"bad-cdn" in each.body.replace(hidden, b"")
    ]
    trial.never("requests", smuggled)
    trial.audited(sandbox, "malformed_request")
