import os
import runpy
import time

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.assets import REPOSITORY
from tests.support.guest import listening, serve_python, sh
from tests.support.server import trusting
from tests.support.waiting import eventually

WEBSOCKET_SERVER = runpy.run_path(REPOSITORY / "examples/websocket_server.py")["SERVER"]
WEB_SERVER = r"""
import http.server, json, os, pathlib, ssl, time

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        if self.path == "/events":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
            try:
                self.rfile.read(1)
            finally:
                pathlib.Path("disconnected").touch()
        elif self.path == "/raw":
            self.wfile.write(pathlib.Path("raw").read_bytes())
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen = {"path": self.path, "size": len(body)} | {k.lower(): v for k, v in self.headers.items()}
            self.wfile.write(b"HTTP/1.0 200 OK\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n\r\n")
            self.wfile.write(json.dumps(seen).encode())
    do_GET = do_POST = answer

server = http.server.ThreadingHTTPServer((os.environ.get("HOST", ""), 8000), Handler)
if os.path.exists("tls.pem"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("tls.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def host(sandbox, port=8000):
    return f"{port}-{sandbox.sandbox_id}"


def test_plain_http_is_redirected_and_a_port_gets_no_cors_headers(server, sandbox):
    serve_python(sandbox, WEB_SERVER, 8000)
    url, page = f"http://{sandbox.get_host(8000)}/a%2Fb?c=%0d%0a", {"Origin": "https://page.test"}
    with httpx.Client(verify=trusting(), trust_env=False, follow_redirects=True) as client:
        reply = client.post(url, content=bytes(2**23), headers=page, timeout=120)
        assert [each.status_code for each in reply.history] == [307]
        assert (reply.json()["path"], reply.json()["size"]) == ("/a%2Fb?c=%0d%0a", 2**23)
        preflight = client.options(url, headers=page | {"Access-Control-Request-Method": "PUT"})
        assert preflight.status_code == 501  # The guest's own answer.
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    routed = server.request("GET", "/", headers=page | routing)
    assert routed.json()["origin"] == page["Origin"]
    for each in (reply, preflight, routed):
        assert not [name for name in each.headers if name.startswith(("access-control", "vary"))]


def test_requests_pass_unchanged_but_for_our_secrets(server, sandbox):
    serve_python(sandbox, WEB_SERVER, 8000)
    ours = {
        "X-API-Key": server.api_key,
        "X-Access-Token": server.token(sandbox),
        "E2B-Traffic-Access-Token": "t",
    }
    h2c = {"Connection": "Upgrade", "Upgrade": "h2c"}
    reply = server.request(
        "POST", "/a%2Fb?c=%20", host=host(sandbox), headers=ours | h2c, content=bytes(10**6)
    )
    seen = reply.json()
    assert (seen["path"], seen["size"], seen["host"]) == (
        "/a%2Fb?c=%20",
        10**6,
        sandbox.get_host(8000),
    )
    assert not [name for name in seen if name.startswith(("x-", "e2b", "upgrade"))]
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"] and "server" not in reply.headers
    assert (
        server.request("GET", "/", host=host(sandbox), headers={"X-API-Key": "mine"}).json()[
            "x-api-key"
        ]
        == "mine"
    )


@pytest.mark.parametrize("address", ["", "127.0.0.1"])
def test_events_arrive_at_once_and_a_disconnect_reaches_the_guest(server, sandbox, address):
    serve_python(sandbox, WEB_SERVER, 8000, envs={"HOST": address})
    with server.stream("GET", "/events", host=host(sandbox)) as reply:
        chunks = reply.iter_raw()
        assert next(chunks) == b"data: 1\n\n" and not sandbox.files.exists("disconnected")
    eventually(lambda: sandbox.files.exists("disconnected"))
    with (
        server.stream("GET", "/events", host=host(sandbox)) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        sandbox.kill()
        reply.read()


def test_a_guests_bad_replies_harm_no_other_request(server, sandbox):
    serve_python(sandbox, WEB_SERVER, 8000)
    url = f"https://{sandbox.get_host(8000)}"
    with httpx.Client(verify=trusting(), trust_env=False, timeout=60) as client:

        def replying(raw):
            sandbox.files.write("raw", raw)
            return client.get(f"{url}/raw")

        ok = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
        assert replying(ok + b"hi" + ok + b"no").text == "hi"
        assert client.get(f"{url}/next").json()["path"] == "/next"
        for raw in (
            b"",
            b"garbage\r\n\r\n",
            b"HTTP/1.1 999 X\r\n\r\n",
            b"HTTP/1.1 101 X\r\n\r\n",
            ok[:-2] + b"X: y\r\n" * 50_000,
        ):
            assert replying(raw).json()["code"] == 502
        with pytest.raises(httpx.RemoteProtocolError):
            replying(ok + b"h")
        # One connection may name several sandboxes, and each request is judged by itself.
        elsewhere = client.get(f"{url}/envs", headers={"Host": sandbox.get_host(49983)})
        assert elsewhere.status_code == 401


@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]"])
def test_loopback_servers_are_reached_across_restarts(server, sandbox, address):
    sandbox.files.write("index.html", "up")
    for _ in range(2):
        closed = server.request("GET", "/", host=host(sandbox))
        assert (closed.status_code, closed.json()["port"]) == (
            502,
            8000,
        ) and "port is not open" in closed.text
        web = sandbox.commands.run(
            f"/.runtime/bin/busybox httpd -f -p {address}:8000", background=True
        )
        eventually(lambda: listening(sandbox, 8000))
        assert server.request("GET", "/", host=host(sandbox)).text == "up"
        web.kill()


@pytest.mark.parametrize("idle_s", [25, pytest.param(90, marks=pytest.mark.soak)])
def test_a_websocket_carries_messages_until_the_sandbox_is_killed(sandbox, idle_s):
    url = f"wss://{sandbox.get_host(8000)}/"
    with pytest.raises(InvalidStatus, match="502"):
        connect(url, ssl=trusting(), proxy=None)
    serve_python(sandbox, WEBSOCKET_SERVER, 8000)
    with connect(url, ssl=trusting(), proxy=None, ping_interval=None) as websocket:
        assert websocket.recv(60) == "welcome"
        for pause_s, message in ((0, "téxt"), (0, os.urandom(300_000)), (idle_s, "still there")):
            time.sleep(pause_s)
            websocket.send(message)
            assert websocket.recv(60) == message
        sandbox.kill()
        with pytest.raises(ConnectionClosed):
            websocket.recv(60)


def test_a_private_tls_port_needs_its_traffic_token_and_sees_the_masked_host(server):
    network = {
        "allow_public_traffic": False,
        "mask_request_host": "app:${PORT}",
        "https_ports": [8000],
    }
    sandbox, other = Sandbox.create(network=network), Sandbox.create(network=network)
    assert sandbox.get_info().network == {**network, "expose_localhost_ports": True}
    sandbox.files.write("tls.pem", (server.data / "tls/server.pem").read_bytes())
    serve_python(sandbox, WEB_SERVER, 8000)

    def get(token):
        return server.request(
            "GET", "/", host=host(sandbox), headers={"e2b-traffic-access-token": token}
        )

    for token in ("", other.traffic_access_token, server.token(sandbox)):
        assert get(token).status_code == 403 and "e2b-traffic-access-token" in get(token).text
    seen = get(sandbox.traffic_access_token).json()
    assert (seen["host"], seen["x-forwarded-host"]) == ("app:8000", sandbox.get_host(8000))


def test_loopback_can_be_kept_private(server):
    sandbox = Sandbox.create(network={"expose_localhost_ports": False})
    sh(
        sandbox,
        "echo up > index.html; b=/.runtime/bin/busybox; $b httpd -p 127.0.0.1:8000; $b httpd -p 8001",
    )
    assert server.request("GET", "/", host=host(sandbox)).status_code == 502
    assert server.request("GET", "/", host=host(sandbox, 8001)).text == "up\n"
