"""A simulated internet, in a network namespace of its own, that records all that reaches it.

It is the only thing that the tests' namespace has a route to, and it answers on every address. The
addresses look public, so that the server's real floor applies.
"""

import base64
import collections
import contextlib
import ctypes
import functools
import gzip
import hashlib
import http.server
import os
import select
import socket
import ssl
import struct
import subprocess
import threading
import time
from typing import NamedTuple

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from engine.host import network, syscalls
from engine.util import certificates

PUBLIC_CA = certificates.make_ca("Simulated public CA")
HOST, ALLOWED, FORBIDDEN, CDN, API, DEAD = (f"93.184.1.{n}" for n in (2, 10, 20, 30, 40, 50))
RESOLVER = "93.184.1.53"
ZONE = {
    "allowed.test": [ALLOWED],
    "forbidden.test": [FORBIDDEN],
    "good-cdn.test": [CDN],
    "bad-cdn.test": [CDN],
    "mirror.test": ["10.9.8.7"],
    "intranet.test": ["10.9.8.7"],
    "alias.test": "forbidden.test",
}


class Request(NamedTuple):
    address: str
    port: int
    sni: str | None
    method: str
    path: str
    headers: list[tuple[str, str]]
    body: bytes

    def header(self, name):
        return [value for key, value in self.headers if key.lower() == name]


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def readable(sock, within_ms):
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(within_ms))


class Internet(contextlib.ExitStack):
    def __init__(self, workspace):
        super().__init__()
        self._workspace, self.closing = workspace, threading.Event()
        self._captures, self._capturing = [], threading.Lock()
        self._syns, self._other_packets = [], []
        self.released = threading.Event()
        self.reset()

    def reset(self):
        self.zone, self.files, self.resolver_mood = dict(ZONE), {}, None
        self.redirects = {}
        self.released.set()
        self.released = threading.Event()  # Requests for /stall wait for this.
        self._collect_packets()
        self._syns, self._other_packets = [], []
        self.queries, self.hellos, self.requests = [], [], []
        self.received = collections.defaultdict(bytes)  # By port, for those that speak no HTTP.

    @property
    def syns(self):
        self._collect_packets()
        return list(self._syns)

    @property
    def other_packets(self):
        self._collect_packets()
        return list(self._other_packets)

    def hosts_asked(self):
        return [host for request in self.requests for host in request.header("host")]

    def names_asked(self):
        return {query.question[0].name.to_text(omit_final_dot=True) for _, query in self.queries}

    def __enter__(self):
        super().__enter__()
        assert not subprocess.check_output(["ip", "route", "show", "default"]), "there is a way out"
        with network._returning_home():
            syscalls.unshare_network()
            inside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.callback(os.close, inside)
        self.namespace = network.NetworkNamespace(inside)
        ip(
            f"link add uplink type veth peer name outside netns /proc/{os.getpid()}/fd/{inside}",
            f"address add {HOST}/30 dev uplink",
            "link set uplink up",
            "route add default via 93.184.1.1",
        )
        self.callback(ip, "link delete uplink")
        with self.namespace.entered():
            ip(
                "link set lo up",
                "address add 93.184.1.1/30 dev outside",
                "link set outside up",
                f"route add {HOST} dev outside table local",
                f"route add blackhole {DEAD} table local",
                "route add local default dev lo table local",
            )
            self._capture("outside", lambda address, port: True)
            self._serve_dns()
            for port in (80, 443, 8443):
                self._listen(port, self._serve_http)
            for port in (22, 853):
                self._listen(port, self._serve_banner)
        # Decoys on the host itself, which may also be its resolver.
        self._serve_dns()
        for port in (80, 443):
            self._listen(port, self._serve_http)
        self._capture("lo", lambda address, port: port in (80, 443) or address != "127.0.0.1")
        self.callback(self.closing.set)
        self.callback(lambda: self.released.set())
        return self

    def _loop(self, sock, step):
        def run():
            while not self.closing.is_set():
                with contextlib.suppress(TimeoutError):
                    step()

        sock.settimeout(0.2)
        thread = threading.Thread(target=run)
        self.enter_context(sock)
        self.callback(thread.join)
        self.callback(self.closing.set)
        thread.start()

    def _capture(self, device, matters):
        sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        # Keep IPv4 that is not TCP, and TCP with SYN alone, so that bulk data cannot crowd them out.
        program = [
            (0x30, 0, 0, 9),
            (0x15, 0, 2, 6),
            (0x30, 0, 0, 33),
            (0x15, 0, 1, 2),
            (6, 0, 0, 1500),
            (6, 0, 0, 0),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
        sock.setsockopt(
            socket.SOL_SOCKET, 26, struct.pack("HP", len(program), ctypes.addressof(code))
        )
        sock.bind((device, 0x0800))
        self._captures.append((sock, device, matters))
        self._loop(sock, lambda: readable(sock, 200) and self._collect_packets())
        self.callback(self._end_captures)

    def _end_captures(self):
        with self._capturing:
            self._captures.clear()

    def _collect_packets(self):
        """Also called before each verdict, so that none waits for a thread's turn."""
        with self._capturing:
            for sock, device, matters in self._captures:
                while readable(sock, 0):
                    packet = sock.recv(1500)
                    address, port = socket.inet_ntoa(packet[16:20]), int.from_bytes(packet[22:24])
                    if packet[9] == socket.IPPROTO_TCP:
                        if port != 53 and matters(address, port):
                            self._syns.append((address, port))
                    elif device != "lo" and (packet[9], port) != (socket.IPPROTO_UDP, 53):
                        self._other_packets.append(packet)

    def _listen(self, port, serve):
        listener = socket.create_server(("", port), backlog=1024)

        def handle(peer):
            with peer, contextlib.suppress(OSError):
                serve(peer)

        self._loop(
            listener,
            lambda: threading.Thread(
                target=handle, args=listener.accept()[:1], daemon=True
            ).start(),
        )

    def _serve_dns(self):
        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.setsockopt(socket.IPPROTO_IP, network.IP_PKTINFO, 1)
        sock.bind(("", 53))

        def step():
            packet, control, _, peer = sock.recvmsg(2048, 64)
            asked = control[0][2][8:]
            if reply := self._resolve(packet, socket.inet_ntoa(asked), over_udp=True):
                sock.sendmsg(
                    [reply],
                    [(socket.IPPROTO_IP, network.IP_PKTINFO, bytes(4) + asked + bytes(4))],
                    0,
                    peer,
                )

        def over_tcp(peer):
            reply = self._resolve(peer.recv(2048)[2:], peer.getsockname()[0], over_udp=False)
            peer.sendall(len(reply).to_bytes(2) + reply)

        self._loop(sock, step)
        self._listen(53, over_tcp)

    def _resolve(self, packet, asked, over_udp):
        query = dns.message.from_wire(packet)
        self.queries.append((asked, query))
        reply, question = dns.message.make_response(query), query.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        found = self.zone.get(name, None if name.startswith("missing") else [API])
        found = found() if callable(found) else found
        if self.resolver_mood == "silent":
            return None
        if self.resolver_mood == "truncating" and over_udp:
            reply.flags |= dns.flags.TC
        elif self.resolver_mood == "failing" or found is None:
            reply.set_rcode(dns.rcode.SERVFAIL if found else dns.rcode.NXDOMAIN)
        elif isinstance(found, str):
            reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", "CNAME", f"{found}."))
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text_list(question.name, 60, "IN", "A", found))
        elif question.rdtype == dns.rdatatype.TXT:
            reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", "TXT", '"text"'))
        return reply.to_wire(want_shuffle=False)

    def _serve_banner(self, peer):
        port = peer.getsockname()[1]
        peer.sendall(b"SSH-2.0-simulated\r\n")
        while data := peer.recv(65536):
            self.received[port] += data
        peer.sendall(b"after your end\n")

    def _serve_http(self, peer):
        if peer.getsockname()[1] == 80:
            Origin(peer, None, self)
            return
        context = self._context("default.test")
        with context.wrap_socket(peer, server_side=True) as secured:
            Origin(secured, None, self)

    @functools.cache  # noqa: B019
    def _context(self, name):
        def choose(sock, sni, _):
            self.hellos.append(sni)
            sock.sni, sock.context = sni, self._context(sni or name)

        ca = certificates.make_ca("Nobody's") if name == "untrusted.test" else PUBLIC_CA
        path = self._workspace / f"origin-{threading.get_ident()}.pem"
        path.write_bytes(
            certificates.issue_certificate(
                ca,
                "other.test" if name == "misnamed.test" else name,
                0 if name == "expired.test" else 9,
            )
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(path)
        context.sni_callback = choose
        return context


class Origin(http.server.BaseHTTPRequestHandler):
    """Lenient, as origins are, and routed by Host like a CDN."""

    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.answer
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Transfer-Encoding"]:  # Kept as it came, framing and all.
            while not body.endswith(b"0\r\n\r\n") and (line := self.rfile.readline()):
                body += line
        internet, path = self.server, self.path.partition("?")[0]
        sni = getattr(self.request, "sni", None)
        internet.requests.append(
            Request(
                *self.request.getsockname(),
                sni,
                self.command,
                self.path,
                self.headers.items(),
                body,
            )
        )
        key = (self.headers["X-Key"] or "").encode()
        if path in internet.files and "/manifests/" in path:
            kind = "application/vnd.oci.image.manifest.v1+json"
            self.reply(internet.files[path], **{"Content-Type": kind})
        elif path in internet.files:
            self.reply(internet.files[path])
        elif path in internet.redirects:
            self.reply(b"", 307, Location=internet.redirects[path])
        elif path == "/redirect":
            self.reply(b"", 302, Location="https://sibling.test/landed")
        elif path == "/stall":
            internet.released.wait(600)
            self.reply(b"")
        elif path == "/echo":
            self.wfile.write(
                b"HTTP/1.1 200 %s\r\nX-Echo: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % (key, key)
            )
            for byte in b"key=%s;" % key:
                self.wfile.write(b"1\r\n%c\r\n" % byte)
                time.sleep(0.002)
            self.wfile.write(b"0\r\n\r\n")
        elif path == "/gzip":
            self.reply(gzip.compress(key), **{"Content-Encoding": "gzip"})
        elif path == "/events":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            while not internet.closing.is_set():
                self.wfile.write(b"data: tick\n\n")
                time.sleep(0.1 if "often" in self.path else 600)
        elif path.startswith("/zeros/"):
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (int(path[7:]) * 2**20)
            )
            for _ in range(int(path[7:])):
                self.wfile.write(bytes(2**20))
        elif path in ("/websocket", "/false-101"):
            self.switch(honest=path == "/websocket")
        else:
            self.reply(
                f"{self.headers['Host']} says hello\n".encode(), 404 if internet.files else 200
            )

    def reply(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(content),
            "Content-Type": "text/html",
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def switch(self, honest):
        key = (self.headers["Sec-WebSocket-Key"] or "") if honest else ""
        accept = base64.b64encode(
            hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        )
        self.wfile.write(
            b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n"
            % accept
        )
        if honest:
            head, mask = self.rfile.read(2), self.rfile.read(4)
            self.wfile.write(
                bytes(
                    [
                        head[0],
                        head[1] & 127,
                        *(
                            byte ^ mask[n % 4]
                            for n, byte in enumerate(self.rfile.read(head[1] & 127))
                        ),
                    ]
                )
            )
            self.close_connection = True
