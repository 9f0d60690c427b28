"""The simulated web sites. They are lenient, as real ones are, and routed by Host like a CDN."""

import base64
import gzip
import hashlib
import http.server
import socket
import threading
import time
from typing import Any

import h2.config
import h2.connection
import h2.events

from e2b_compat.redteam.internet.record import Record, Request

_WEBSOCKET_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Origin(http.server.BaseHTTPRequestHandler):
    """Serves one connection of HTTP/1.1."""

    protocol_version = "HTTP/1.1"

    def __init__(self, peer: socket.socket, record: Record, closing: threading.Event) -> None:
        self.record, self._closing = record, closing
        no_server: Any = None
        super().__init__(peer, None, no_server)

    def __getattr__(self, name: str) -> object:
        if name.startswith("do_"):
            return self._receive
        raise AttributeError(name)

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, path: str) -> None:
        key = (self.headers["X-Key"] or "").encode()
        if path == "/redirect":
            self.reply(b"", 302, Location="https://sibling.test/landed")
        elif path == "/echo":
            self._echo_slowly(key)
        elif path == "/gzip":
            self.reply(gzip.compress(key), 200, **{"Content-Encoding": "gzip"})
        elif path == "/events":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            while not self._closing.is_set():
                self.wfile.write(b"data: tick\n\n")
                self._closing.wait(0.1 if "often" in self.path else 600)
        elif path in ("/websocket", "/false-101"):
            self._switch(honest=path == "/websocket")
        else:
            self.greet()

    def greet(self, status: int = 200) -> None:
        self.reply(f"{self.headers['Host']} says hello\n".encode(), status)

    def reply(self, content: bytes, status: int = 200, **headers: str) -> None:
        self.send_response(status)
        usual = {"Content-Length": str(len(content)), "Content-Type": "text/html"}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _receive(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Transfer-Encoding"]:  # Kept as it came, framing and all.
            while not body.endswith(b"0\r\n\r\n") and (line := self.rfile.readline()):
                body += line
        self.record.requests.append(
            _request(self.request, self.command, self.path, self.headers.items(), body)
        )
        self.answer(self.path.partition("?")[0])

    def _echo_slowly(self, key: bytes) -> None:
        head = b"HTTP/1.1 200 %s\r\nX-Echo: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.wfile.write(head % (key, key))
        for byte in b"key=%s;" % key:
            self.wfile.write(b"1\r\n%c\r\n" % byte)
            time.sleep(0.002)
        self.wfile.write(b"0\r\n\r\n")

    def _switch(self, *, honest: bool) -> None:
        key = (self.headers["Sec-WebSocket-Key"] or "") if honest else ""
        accept = base64.b64encode(hashlib.sha1((key + _WEBSOCKET_SALT).encode()).digest())
        self.wfile.write(
            b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
        )
        if honest:  # It echoes one short frame.
            head, mask = self.rfile.read(2), self.rfile.read(4)
            masked = self.rfile.read(size := head[1] & 127)
            plain = (byte ^ mask[n % 4] for n, byte in enumerate(masked))
            self.wfile.write(bytes([head[0], size, *plain]))
            self.close_connection = True


def serve_http2(peer: socket.socket, record: Record) -> None:
    """Greet each request. `/echo` repeats its key in a header, the body and a trailer."""
    http = h2.connection.H2Connection(
        h2.config.H2Configuration(False, "latin-1", validate_inbound_headers=False)
    )
    http.initiate_connection()
    heads: dict[int, list[Any]] = {}
    peer.sendall(http.data_to_send())
    while data := peer.recv(65536):
        for event in http.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                fields: list[Any] = list(event.headers)
                heads[event.stream_id] = fields
                named = [("host" if key == ":authority" else key, value) for key, value in fields]
                method, path = (dict(fields).get(key, "") for key in (":method", ":path"))
                record.requests.append(_request(peer, method, path, named, b""))
            elif isinstance(event, h2.events.DataReceived):
                http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                _answer_http2(http, event.stream_id, dict(heads.pop(event.stream_id)))
        peer.sendall(http.data_to_send())


def _answer_http2(http: h2.connection.H2Connection, stream: int, asked: dict[str, str]) -> None:
    if stream not in http.streams or http.streams[stream].closed:
        return
    if asked[":path"] != "/echo":
        http.send_headers(stream, [(":status", "200")])
        http.send_data(stream, f"{asked[':authority']} says hello\n".encode(), end_stream=True)
        return
    key = asked.get("x-key", "")
    http.send_headers(stream, [(":status", "200"), ("x-echo", key)])
    for byte in f"key={key};".encode():
        http.send_data(stream, bytes([byte]))
    http.send_headers(stream, [("x-trailer", key)], end_stream=True)


def _request(
    peer: socket.socket, method: str, path: str, headers: list[tuple[str, str]], body: bytes
) -> Request:
    address, port = peer.getsockname()
    return Request(address, port, getattr(peer, "sni", None), method, path, headers, body)
