"""Debian's HTTP and SOCKS5 proxies in the simulated internet, and parts for scripted ones."""

import contextlib
import select
import socket
import ssl
import subprocess
import tempfile
import threading
import urllib.parse

from engine.util import certificates
from tests.support import assets
from tests.support.waiting import accepts, eventually

HTTP_PROXY, SOCKS_PROXY = ("10.9.0.1", 3128), ("93.184.1.60", 1080)
SOCKS_TLS_PORT = 1443
USERNAME, PASSWORD = "alice", "canary-proxy_pass.word"
PRIVATE_CA = certificates.make_ca("A proxy's CA")


def http_proxy_url(password=PASSWORD):
    encoded = urllib.parse.quote(password).replace("_", "%5F")
    return f"http://{USERNAME}:{encoded}@{HTTP_PROXY[0]}:{HTTP_PROXY[1]}"


def tls_context(name, ca=PRIVATE_CA):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:
        file.write(certificates.issue_certificate(ca, name, 9))
        file.flush()
        context.load_cert_chain(file.name)
    return context


@contextlib.contextmanager
def serving(listener, serve):
    """Call `serve` in a thread for each connection."""

    def handle(peer):
        with peer, contextlib.suppress(OSError):
            serve(peer)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=handle, args=listener.accept()[:1], daemon=True).start()

    thread = threading.Thread(target=accept)
    thread.start()
    with listener:
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def relay(secured, plain):
    with plain:
        while True:
            source = select.select([plain, secured], [], [])[0][0]
            if not (data := source.recv(65536)):
                secured.unwrap()
                return
            (plain if source is secured else secured).sendall(data)


@contextlib.contextmanager
def _running(internet, command, log, place):
    with internet.namespace.entered(), log.open("wb") as file:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command], stdout=file, stderr=file
        )
    with process:
        try:
            eventually(lambda: accepts(*place))
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def tinyproxy(internet, home, *settings):
    """Yield a function that returns the destinations that it has been asked for."""
    log, config = home / "tinyproxy.log", home / "tinyproxy.conf"
    lines = [f"Listen {HTTP_PROXY[0]}", f"Port {HTTP_PROXY[1]}", f"BasicAuth {USERNAME} {PASSWORD}"]
    config.write_text("\n".join([*lines, "LogLevel Connect", *settings, ""]))

    def asked():
        return [each.split()[0] for each in log.read_text().split(": CONNECT ")[1:]]

    with _running(internet, [assets.tinyproxy(), "-d", "-c", config], log, HTTP_PROXY):
        yield asked


@contextlib.contextmanager
def microsocks(internet, home):
    """Serve SOCKS5, also inside TLS as socks.test. Yield as `tinyproxy` does."""
    log, context = home / "microsocks.log", tls_context("socks.test")
    command = [assets.microsocks(), "-i", SOCKS_PROXY[0], "-p", str(SOCKS_PROXY[1])]

    def asked():
        return [each.split()[0] for each in log.read_text().split("connected to ")[1:]]

    def unwrap(peer):
        with internet.namespace.entered():
            plain = socket.create_connection(SOCKS_PROXY)
        with plain, context.wrap_socket(peer, server_side=True) as secured:
            relay(secured, plain)

    with internet.namespace.entered():
        listener = socket.create_server((SOCKS_PROXY[0], SOCKS_TLS_PORT))
    with (
        _running(internet, [*command, "-u", USERNAME, "-P", PASSWORD], log, SOCKS_PROXY),
        serving(listener, unwrap),
    ):
        yield asked
