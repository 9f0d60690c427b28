"""Interception between real clients and real servers, on loopback and with no VM."""

import asyncio
import contextlib
import hashlib
import queue
import random
import socket
import ssl
import subprocess
import threading

import grpc
import h2.config
import h2.connection
import h2.events
import h2.exceptions
import hpack
import pytest
import uvloop
from h2.errors import ErrorCodes
from hyperframe.frame import ContinuationFrame, HeadersFrame, RstStreamFrame, SettingsFrame

from e2b_compat.redteam.internet.origin import serve_http2
from e2b_compat.redteam.internet.record import Record
from e2b_compat.redteam.payloads import stream_fields
from engine import Injection, SecretReference, make_egress
from engine.egress.gateway import http2, leaves, limits, origins, sockets
from engine.egress.gateway.http2_frames import PREFACE
from engine.egress.gateway.interception import intercept
from engine.egress.gateway.route import Route
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Plan, Site
from engine.util import buffering, certificates
from tests.support import assets, grpc_echo
from tests.support.egress import CANARY
from tests.support.internet import PUBLIC_CA
from tests.support.server import free_port
from tests.support.waiting import accepts, eventually

NAME, MASK = "api.test", "*" * len(CANARY)
EGRESS_CA = certificates.make_ca("Egress")
BLOB = random.Random(1).randbytes(12 * 2**20)
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
    access_log access.log; client_max_body_size 0; keepalive_requests 25;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl {option}; ssl_certificate site.pem; ssl_certificate_key site.pem;
        root .; dav_methods PUT; http2_max_concurrent_streams 10; add_header X-Version $server_protocol;
    }}
}}
"""


class Gateway:
    """Intercepts each connection to `port` as one for NAME, which it finds at `origin_port`."""

    def __init__(self, listener):
        self.listener, self.port, self.origin_port = listener, listener.getsockname()[1], None
        self.decisions, self.flows, self.dials = [], [], 0
        self.ledger = buffering.Ledger(2**40)
        self.tenant = Tenant(Plan(make_egress(), {}, EGRESS_CA), Site(), self.report)

    def report(self, decision):
        self.decisions.append(decision)
        return True

    def inject(self):
        egress = make_egress(rules={NAME: [Injection("X-Key", [SecretReference("key")])]})
        self.tenant.adopt(Plan(egress, {"key": CANARY.encode()}, EGRESS_CA), Site())

    def refusals(self):
        return {each.reason for each in self.decisions if not each.allowed}

    async def dial(self):
        self.dials += 1
        return sockets.prepare(socket.create_connection(("127.0.0.1", self.origin_port)))

    async def carry(self, guest):
        buffering.Account(self.ledger, 0, lambda: None, self).make_current()
        route = Route(self.tenant, "93.184.1.40", 443)
        route.name, route.dial = NAME, self.dial
        await intercept(route, sockets.prepare(guest))

    async def run(self, stopping):
        def accept():
            self.flows.append(asyncio.create_task(self.carry(self.listener.accept()[0])))

        asyncio.get_running_loop().add_reader(self.listener.fileno(), accept)
        await asyncio.to_thread(stopping.wait)
        for flow in self.flows:
            flow.cancel()
        await asyncio.gather(*self.flows, return_exceptions=True)


@pytest.fixture
def gateway(monkeypatch):
    def trusting(*, http2):
        context = ssl.create_default_context(cadata=certificates.public_part(PUBLIC_CA))
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
        return context

    monkeypatch.setattr(leaves, "for_origin", trusting)
    stopping, claimed = threading.Event(), limits.Allowance._all
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = Gateway(listener)
        thread = threading.Thread(target=uvloop.run, args=[gateway.run(stopping)])
        thread.start()
        yield gateway
        stopping.set()
        thread.join()
    assert not [
        flow.exception() for flow in gateway.flows if not flow.cancelled() and flow.exception()
    ]
    assert (gateway.tenant.shares.open_streams, limits.Allowance._all) == (0, claimed)


@pytest.fixture
def echo(gateway):
    with grpc_echo.serving(NAME, "127.0.0.1:0") as (service, gateway.origin_port):
        yield service


@pytest.fixture
def channel(gateway, echo):
    trust = grpc.ssl_channel_credentials(certificates.public_part(EGRESS_CA).encode())
    options = [("grpc.ssl_target_name_override", NAME), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{gateway.port}", trust, options) as channel:
        yield channel


@contextlib.contextmanager
def nginx(gateway, home, option):
    gateway.origin_port = port = free_port()
    (home / "site.pem").write_bytes(certificates.issue_certificate(PUBLIC_CA, NAME, 9))
    (home / "ca.pem").write_text(certificates.public_part(EGRESS_CA))
    (home / "blob").write_bytes(BLOB)
    (home / "small").write_text("small\n")
    (home / "nginx.conf").write_text(NGINX.format(port=port, option=option))
    with subprocess.Popen(
        [assets.nginx(), "-p", home, "-c", "nginx.conf", "-e", "stderr"]
    ) as server:
        try:
            eventually(lambda: accepts("127.0.0.1", port))
            yield server
        finally:
            server.kill()


def curl(gateway, home, *arguments):
    route = "--noproxy", "*", "--connect-to", f"{NAME}:443:127.0.0.1:{gateway.port}"
    command = ["curl", "-sS", "--max-time", "120", "--cacert", "ca.pem", *route, *arguments]
    return subprocess.check_output(command, cwd=home)


def test_grpc_calls_carry_messages_trailers_and_errors_on_one_connection(gateway, channel):
    once = channel.unary_unary("/Echo/Once")
    reply, call = once.with_call(b"hi", metadata=[("x-key", "mine")], timeout=120)
    assert reply == b"himine" and ("x-said", "mine") in call.trailing_metadata()
    assert once(BLOB[: 3 * 2**20], timeout=120) == BLOB[: 3 * 2**20]
    with pytest.raises(grpc.RpcError) as failure:
        once(b"fail", timeout=120)
    assert (failure.value.code(), failure.value.details()) == (
        grpc.StatusCode.NOT_FOUND,
        "nothing for",
    )
    calls = [once.future(b"%d" % n, timeout=120) for n in range(3 * http2.MAX_STREAMS)]
    assert [int(each.result()) for each in calls] == list(range(len(calls)))
    assert (gateway.dials, len(gateway.flows), gateway.refusals()) == (1, 1, set())


def test_a_grpc_stream_gets_each_masked_message_before_it_sends_the_next(gateway, echo, channel):
    gateway.inject()
    outbox = queue.Queue()
    call = channel.stream_stream("/Echo/Chat")(iter(outbox.get, None), timeout=120)
    for message in (b"one", b"", BLOB[:100_000]):
        outbox.put(message)
        assert next(call) == message + MASK.encode()
    outbox.put(None)
    assert not list(call) and ("x-said", MASK) in call.trailing_metadata()
    once = channel.unary_unary("/Echo/Once")
    with pytest.raises(grpc.RpcError) as failure:
        once(b"fail", metadata=[("x-key", "mine")], timeout=120)
    assert failure.value.details() == f"nothing for {MASK}"
    with pytest.raises(grpc.RpcError, match="encoded_reply"):
        once(b"compress", timeout=120)
    assert set(echo.keys) == {CANARY}


def test_a_cancelled_call_ends_at_the_origin_and_spares_the_connection(gateway, echo, channel):
    outbox = queue.Queue()
    call = channel.stream_stream("/Echo/Chat")(iter(outbox.get, None), timeout=120)
    outbox.put(b"one")
    assert next(call) == b"one" and call.cancel() and echo.cancelled.wait(120)
    outbox.put(None)
    assert channel.unary_unary("/Echo/Once")(b"more", timeout=120) == b"more"
    assert gateway.dials == 1


def test_a_stream_whose_server_goes_away_ends_in_a_status_that_clients_retry(echo, channel):
    outbox = queue.Queue()
    call = channel.stream_stream("/Echo/Chat")(iter(outbox.get, None), timeout=120)
    outbox.put(b"one")
    assert next(call) == b"one"
    echo.stop()
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    outbox.put(None)


def test_a_grpc_client_is_told_why_it_was_refused(gateway, channel):
    gateway.tenant.adopt(
        Plan(
            make_egress(rules={NAME: [Injection("X-Key", [SecretReference("gone")])]}),
            {},
            EGRESS_CA,
        ),
        Site(),
    )
    with pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary("/Echo/Once")(b"", timeout=120)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "egress gateway (secret_unusable)" in failure.value.details()
    gateway.inject()  # The refusal has not spoilt the connection to the site.
    assert channel.unary_unary("/Echo/Once")(b"", timeout=120) == MASK.encode()
    assert gateway.dials == 1


@pytest.mark.parametrize(
    ("asked", "offered", "guests", "sites"),
    [
        ("--http2", "http2", "2", "2.0"),
        ("--http2", "", "2", "1.1"),
        ("--http1.1", "http2", "1.1", "1.1"),
    ],
)
def test_curl_and_nginx_meet_in_any_version(gateway, tmp_path, asked, offered, guests, sites):
    def fetch(*arguments):
        return curl(gateway, tmp_path, asked, *arguments)

    site = f"https://{NAME}"
    with nginx(gateway, tmp_path, offered):
        head = fetch("-I", f"{site}/blob").decode().lower()
        assert head.startswith(f"http/{guests} 200") and f"x-version: http/{sites}" in head
        assert f"content-length: {len(BLOB)}" in head
        fetch("-T", "blob", "-H", "Expect: 100-continue", f"{site}/copy")
        assert hashlib.sha1(fetch(f"{site}/copy")).digest() == hashlib.sha1(BLOB).digest()
        unchanged = "-H", "If-None-Match: *", "-w", "%{http_code}"
        assert fetch(*unchanged, f"{site}/small", f"{site}/small") == b"304304"
        # The site takes 10 streams at once, and ends a connection after 25 requests.
        assert fetch("-fZ", "--no-progress-meter", f"{site}/small?[1-120]") == b"small\n" * 120
    assert not gateway.refusals()


@contextlib.contextmanager
def site_with_only_http2(gateway, home):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                with (
                    contextlib.suppress(ssl.SSLError, ConnectionError, h2.exceptions.ProtocolError),
                    context.wrap_socket(listener.accept()[0], server_side=True) as peer,
                ):
                    serve_http2(peer, record)

    record, context = Record(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    record.forget()
    (home / "site.pem").write_bytes(certificates.issue_certificate(PUBLIC_CA, NAME, 9))
    (home / "ca.pem").write_text(certificates.public_part(EGRESS_CA))
    context.load_cert_chain(home / "site.pem")
    context.set_alpn_protocols(["h2"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway.origin_port = listener.getsockname()[1]
        threading.Thread(target=serve, daemon=True).start()
        yield record
        listener.shutdown(socket.SHUT_RDWR)


def test_a_client_of_http1_reaches_a_site_that_has_only_http2(gateway, tmp_path):
    gateway.inject()
    with site_with_only_http2(gateway, tmp_path) as record:
        reply = curl(gateway, tmp_path, "--http1.1", "-i", f"https://{NAME}/echo").decode()
    assert reply.startswith("HTTP/1.1 200 OK") and f"key={MASK};x-trailer: {MASK}" in reply
    assert [each.header("x-key") for each in record.requests] == [[CANARY]]


@pytest.mark.parametrize("offered", ["http2", ""])
def test_a_download_that_is_cut_short_fails(gateway, tmp_path, offered):
    with nginx(gateway, tmp_path, offered) as server, connected(gateway) as (sock, client):
        with (tmp_path / "blob").open("r+b") as blob:
            blob.truncate(2**30)
        client.send_headers(1, stream_fields(NAME, "/blob"), end_stream=True)
        for event in events(sock, client):
            assert not isinstance(event, h2.events.StreamEnded)
            if isinstance(event, h2.events.DataReceived):
                server.kill()
                client.acknowledge_received_data(event.flow_controlled_length, 1)
            elif isinstance(event, h2.events.StreamReset):
                break
        assert event.error_code == ErrorCodes.INTERNAL_ERROR


@contextlib.contextmanager
def connected(gateway):
    context = ssl.create_default_context(cadata=certificates.public_part(EGRESS_CA))
    context.set_alpn_protocols(["h2"])
    client = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
    client.initiate_connection()
    sock = socket.create_connection(("127.0.0.1", gateway.port), timeout=120)
    with context.wrap_socket(sock, server_hostname=NAME) as secured:
        yield secured, client


def events(sock, client):
    while True:
        sock.sendall(client.data_to_send())
        data = sock.recv(65536)
        assert data
        yield from client.receive_data(data)


@pytest.mark.parametrize("offered", ["http2", ""])
def test_a_stream_that_is_not_read_holds_little_and_blocks_no_other(gateway, tmp_path, offered):
    with nginx(gateway, tmp_path, offered), connected(gateway) as (sock, client):
        with (tmp_path / "blob").open("r+b") as blob:
            blob.truncate(2**30)
        client.increment_flow_control_window(2**30)
        client.send_headers(1, stream_fields(NAME, "/blob"), end_stream=True)
        stream = events(sock, client)
        for number in range(3, 43, 2):
            client.send_headers(number, stream_fields(NAME, "/small"), end_stream=True)
            ended = next(each for each in stream if isinstance(each, h2.events.StreamEnded))
            assert ended.stream_id == number
    assert gateway.ledger.total < 10 * 2**20


def test_streams_to_a_site_of_http1_share_a_bounded_number_of_connections(gateway, tmp_path):
    with nginx(gateway, tmp_path, ""), connected(gateway) as (sock, client):
        numbers = range(1, 2 * http2.MAX_STREAMS, 2)
        for number in numbers:  # Each holds its connection until its body ends.
            client.send_headers(number, stream_fields(NAME, f"/{number}", "PUT"))
        sock.sendall(client.data_to_send())
        eventually(lambda: len(gateway.decisions) >= origins.MAX_CONNECTIONS, timeout=120)
        assert gateway.dials == origins.MAX_CONNECTIONS
        for number in numbers:
            client.send_data(number, b"x", end_stream=True)
        heads = (
            each for each in events(sock, client) if isinstance(each, h2.events.ResponseReceived)
        )
        assert [next(heads).headers[0] for _ in numbers] == [(":status", "201")] * len(numbers)


async def test_an_update_cuts_a_connection_for_any_address_that_it_uses():
    async def connect(*_):
        return socket.socket()

    async def resolve(_):
        return [next(addresses)]

    addresses, egress = (
        iter(["93.184.1.1", "93.184.1.2"]),
        {"rules": {NAME: [Injection("X", ["y"])]}},
    )
    route = Route(Tenant(Plan(make_egress(**egress), {}, b""), Site(), print), "93.184.1.3", 443)
    route.name, route._connect, route._resolve = NAME, connect, resolve
    route.judge()
    with await route.dial(), await route.dial():
        assert not route.revoked()
        route.tenant.adopt(Plan(make_egress(deny=["93.184.1.1"], **egress), {}, b""), Site())
        assert route.revoked()


def head(number, *more, flags=("END_HEADERS",)):
    block = hpack.Encoder().encode(
        [*stream_fields(NAME, "/Echo/Chat", "POST"), *more], huffman=False
    )
    return HeadersFrame(number, block, flags=flags).serialize()


FLOODS = {
    "resets": (
        lambda: [head(n) + RstStreamFrame(n, 8).serialize() for n in range(1, 40_000, 2)],
        "too_many_resets",
    ),
    "streams": (
        lambda: [head(n) for n in range(1, 2 * http2.MAX_STREAMS + 3, 2)],
        "malformed_request",
    ),
    "continuations": (
        lambda: [head(1, flags=()), *[ContinuationFrame(1, bytes(2000)).serialize()] * 40],
        "malformed_request",
    ),
    "expanding headers": (lambda: [head(1, *[("x", "y" * 3000)] * 30)], "malformed_request"),
    "a long frame": (lambda: [b"\xff\xff\xff\0\0\0\0\0\1"], "malformed_request"),
    "settings": (
        lambda: [SettingsFrame(0, {n: 1}).serialize() for n in range(100, 200)],
        "malformed_request",
    ),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_ends_its_connection(gateway, kind):
    frames, reason = FLOODS[kind]
    with socket.create_server(("127.0.0.1", 0)) as silent, connected(gateway) as (sock, _):
        gateway.origin_port = silent.getsockname()[1]
        with contextlib.suppress(OSError):
            sock.sendall(PREFACE + SettingsFrame(0).serialize() + b"".join(frames()))
            while sock.recv(65536):
                pass
    eventually(gateway.flows[0].done, timeout=120)
    assert gateway.refusals() == {reason}
