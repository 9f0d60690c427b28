"""SIGHUP handling, in a process that serves HTTPS as the server does but has no engine."""

import contextlib
import http.client
import os
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from e2b_compat.server import tls
from engine import issue_certificate, make_ca, public_part
from tests.support.assets import REPOSITORY
from tests.support.waiting import eventually

PROGRAM = """
import asyncio, logging, os, signal, socket, subprocess, sys, uvloop
from pathlib import Path
from starlette.responses import Response
from e2b_compat.server import hangups
from e2b_compat.server import tls
from e2b_compat.http.protocol import serving

home = Path(sys.argv[1])
logging.basicConfig(filename=home / "log", level="INFO")
hangups.catch()
context = tls.ReloadableContext(lambda: (tls.server_context(home / "cert", home / "key"), None))
if "early" in sys.argv:
    os.kill(os.getpid(), signal.SIGHUP)

async def main():
    stop, sock = asyncio.Event(), socket.create_server(("127.0.0.1", 0))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    child = subprocess.run(["sh", "-c", "kill -HUP $$"])
    with context.reloading_on_hangup():
        async with serving(Response(), [sock], context):
            (home / "ready").write_text(f"{os.getpid()} {sock.getsockname()[1]} {child.returncode}")
            await stop.wait()

uvloop.run(main())
logging.info("Stopped")
"""
# As sudo does, it gives its command a terminal that stays open, and passes SIGHUP on.
SUDO = """
import os, pty, signal, sys
pid, terminal = pty.fork()
if not pid:
    os.execv(sys.argv[1], sys.argv[1:])
signal.signal(signal.SIGHUP, lambda *_: os.kill(pid, signal.SIGHUP))
os.waitpid(pid, 0)
"""
CA = make_ca("test", only_for="a.test")


def new_pair():
    """Return a new certificate alone, and the same certificate together with its key."""
    both = issue_certificate(CA, "*.a.test", 30)
    return public_part(both).encode(), both


class Process:
    def __init__(self, home, stack, *wrapper, arguments=()):
        self.home, self._stack = home, stack
        self.first = self.install(*new_pair())
        self.terminal, inner = (
            stack.enter_context(open(fd, "rb", buffering=0))  # noqa: SIM115
            for fd in os.openpty()
        )
        command = ["env", "--default-signal=HUP"]  # The tests may themselves run under nohup.
        command += ["setsid", "--ctty", *wrapper, sys.executable, "-c", PROGRAM, home, *arguments]
        stack.enter_context(subprocess.Popen(command, stdin=inner, cwd=REPOSITORY))
        ready = eventually(lambda: (home / "ready").exists() and (home / "ready").read_text())
        self.pid, self.port, self.child_status = map(int, ready.split())
        stack.callback(lambda: self.said("Stopped") or os.kill(self.pid, signal.SIGKILL))

    def install(self, certificate, key):
        for name, content in (("cert", certificate), ("key", key)):
            (self.home / name).unlink(missing_ok=True)
            if content is not None:
                (self.home / name).write_bytes(content)
        return certificate

    def said(self, words):
        return (self.home / "log").read_text().count(words)

    def hang_up(self, answer):
        before = self.said(answer)
        os.kill(self.pid, signal.SIGHUP)
        eventually(lambda: self.said(answer) > before)

    def connect(self):
        trust = ssl.create_default_context(cadata=public_part(CA))
        trust.check_hostname = False
        client = http.client.HTTPSConnection("127.0.0.1", self.port, context=trust, timeout=30)
        client.connect()
        return self._stack.enter_context(contextlib.closing(client))


def certificate_of(client):
    client.request("GET", "/")
    assert client.getresponse().read() == b""
    return ssl.DER_cert_to_PEM_cert(client.sock.getpeercert(binary_form=True)).encode()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *wrapper, **options: Process(tmp_path, stack, *wrapper, **options)


def test_a_reload_takes_only_a_good_pair_and_drops_no_connection(start):
    process = start()
    early = process.connect()
    certificate, key = new_pair()
    for bad in (
        (certificate, new_pair()[1]),
        (certificate, None),
        (certificate, b""),
        (None, key),
        (certificate[:300], key),
        (certificate + certificate[:300], key),
    ):
        process.install(*bad)
        process.hang_up("The old certificate stays in use")
        assert certificate_of(process.connect()) == process.first
    process.install(certificate, key)
    process.hang_up("Reloaded")
    assert certificate_of(process.connect()) == certificate
    assert certificate_of(early) == process.first


def test_a_sighup_during_the_start_is_obeyed_later(start):
    process = start(arguments=["early"])
    assert eventually(lambda: process.said("Reloaded"))


@pytest.mark.parametrize("wrapper", [(), (sys.executable, "-c", SUDO)], ids=["alone", "sudo"])
def test_closing_the_terminal_stops_the_server_cleanly(start, wrapper):
    process = start(*wrapper)
    process.terminal.close()
    assert eventually(lambda: process.said("Stopped"))


def test_under_nohup_it_outlives_the_terminal_and_children_do_not_ignore_sighup(start):
    process = start("nohup")
    process.terminal.close()
    eventually(lambda: process.said("Reloaded"))
    assert len(list(Path(f"/proc/{process.pid}/task").iterdir())) == 2  # No timer is to stop it.
    assert certificate_of(process.connect()) == process.first
    assert process.child_status == -signal.SIGHUP


def test_the_private_ca_issues_a_new_leaf_and_another_ca_is_refused(tmp_path, caplog):
    def leaf():
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        trust = ssl.create_default_context(cadata=context.ca)
        client = trust.wrap_bio(down, up, server_hostname="x.a.test")
        for side in (client, context.wrap_bio(up, down, server_side=True), client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.getpeercert()["serialNumber"]

    context = tls.ReloadableContext(lambda: tls.issue_private(tmp_path, "a.test"))
    first = leaf()
    context.reload()
    second = leaf()
    (tmp_path / "ca-a.test.pem").unlink()
    context.reload()
    assert first != second == leaf() and "needs a restart" in caplog.text
