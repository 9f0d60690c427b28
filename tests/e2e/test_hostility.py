"""Nothing that a guest or a client sends can crash, stall or bloat the server."""

import contextlib
import gzip
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException, TimeoutException

from e2b_compat.envd_api.envelopes import envelope
from e2b_compat.http.protocol import HEAD_TIMEOUT_S
from envd import framing, wire
from tests.support.guest import run_python, sh
from tests.support.waiting import eventually

STREAM = {"Content-Type": "application/connect+json"}
# Takes envd's place, and answers each connection with the next of its scripts.
IMPOSTOR = """
import os, signal, socket, subprocess, threading, time
subprocess.run(["mount", "--bind", "/bin/false", "/.runtime/lib/ld.so"])
time.sleep(1)
os.kill({envd}, signal.SIGKILL)
time.sleep(1)
listener = socket.create_server(("", 49983))
scripts = {scripts}
def serve(peer):
    while request := peer.recv(65536):
        for word, (first, repeated) in scripts.items():
            if word.encode() in request:
                peer.sendall(first)
                while repeated:
                    peer.sendall(repeated * 5000)
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
"""


@contextlib.contextmanager
def flat_memory(server, limit_mib=50):
    before, done, samples = server.resident_mib(), threading.Event(), []

    def sample():
        while not done.wait(0.05):
            samples.append(server.resident_mib())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    print(f"the server grew by {max(samples) - before:.1f} MiB")
    assert max(samples) - before < limit_mib


@pytest.mark.parametrize("mib", [128, pytest.param(1024, marks=pytest.mark.soak)])
def test_large_files_stream_both_ways(server, sandbox, mib):
    with flat_memory(server):
        sandbox.files.write("big", (bytes(2**20) for _ in range(mib)), request_timeout=0)
        chunks = iter(sandbox.files.read("big", format="stream", request_timeout=0))
        size = len(next(chunks))
        time.sleep(3)
        assert size + sum(map(len, chunks)) == mib * 2**20
        bomb = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
        assert server.envd(
            sandbox, "POST", "/files?path=/dev/null", bomb, content=gzip.compress(bytes(2**27))
        ).is_success


def test_stalled_readers_cost_no_memory_and_stall_no_one(server, sandbox):
    sh(sandbox, "mkdir w; truncate -s 5G w/huge; /.runtime/bin/busybox httpd -p 8000")
    endless = {"process": {"cmd": "cat", "args": ["/dev/zero"]}}
    with flat_memory(server), contextlib.ExitStack() as stack:
        for path, message in (
            ("/process.Process/Start", endless),
            ("/process.Process/Start", {**endless, "pty": {}}),
            ("/filesystem.Filesystem/WatchDir", {"path": "w"}),
        ):
            stack.enter_context(
                server.envd_stream(sandbox, "POST", path, STREAM, content=envelope(message))
            )
        stack.enter_context(server.envd_stream(sandbox, "GET", "/files?path=/dev/zero"))
        stack.enter_context(server.stream("GET", "/w/huge", host=f"8000-{sandbox.sandbox_id}"))
        sh(sandbox, "for n in $(seq 3000); do : > w/$n; done; sleep 3")
        received, pid = 0, sandbox.commands.list()[0].pid
        for stdout, _, _ in sandbox.commands.connect(pid, timeout=0):
            received += len(stdout or "")
            if received > 30 * 2**20:
                break
        assert received > 30 * 2**20


def test_half_sent_messages_cost_no_more_than_their_sandboxs_budget(server, sandbox):
    head = (
        f"POST /process.Process/SendInput HTTP/1.1\r\nHost: 49983-{sandbox.sandbox_id}.x\r\n"
        f"X-Access-Token: {server.token(sandbox)}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {2**24}\r\n\r\n"
    )
    nearly_whole = head.encode() + bytes(2**24 - 1)

    def send(sock):
        sock.settimeout(3)  # Most are never read.
        with contextlib.suppress(TimeoutError):
            sock.sendall(nearly_whole)

    with flat_memory(server, 150), contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(server.tls_socket()) for _ in range(30)]
        list(stack.enter_context(ThreadPoolExecutor(30)).map(send, sockets))
        assert sh(sandbox, "echo fine") == "fine"


def test_parallel_inputs_beyond_the_budget_wait_and_all_arrive(sandbox):
    def feed(handle):
        sandbox.commands.send_stdin(handle.pid, bytes(size), request_timeout=300)
        sandbox.commands.close_stdin(handle.pid)
        return int(handle.wait().stdout)

    size, run = 11 * 2**20, sandbox.commands.run
    handles = [run("wc -c", stdin=True, background=True, timeout=0) for _ in range(5)]
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(feed, handles)) == [size] * 5


def test_an_impostor_daemon_harms_only_its_own_sandbox(server, sandbox):
    bystander, encode = Sandbox.create(), framing.encode
    nested = b"\x82\xa1x" + b"\x91" * 30_000 + b"\x00\xa2op\xa4Done"
    entry = wire.Entry("/x", "?", -1, -1, -1, "", "", 2**64 - 1)
    scripts = {
        "oversized": (b"\1\xff\xff\xff\xff", b""),
        "nested": (framing.HEADER.pack(0, len(nested)) + nested, b""),
        "mismatched": (encode(wire.Started(1)), b""),
        "miscoded": (encode(wire.Failure("teapot", "x" * 20_000)), b""),
        "silent": (b"", b""),
        "flooding": (b"", b"\0\0\0\0\6\x81\xa2op\xa1?"),
        "absurd": (encode(entry), b""),
        "overlong": (
            encode(wire.Opened(3, -(2**63))) + encode(b"too long") + encode(wire.Done()),
            b"",
        ),
        "short": (encode(wire.Opened(30, 2**64 - 1)) + encode(b"short") + encode(wire.Done()), b""),
        "negative": (encode(wire.Opened(-5, 0)) + encode(wire.Done()), b""),
        "GetUsage": (encode(wire.Usage(2**63, -1, 0, 2**63, 2**63)), b""),
    }
    run_python(
        sandbox, IMPOSTOR.format(envd=sh(sandbox, "echo $PPID"), scripts=scripts), user="root"
    )

    def stat(word):
        reply = server.envd(
            sandbox,
            "POST",
            "/filesystem.Filesystem/Stat",
            {"Connect-Timeout-Ms": "3000"},
            json={"path": word},
        )
        return reply.json()

    eventually(lambda: "over the" in stat("oversized")["message"])
    with flat_memory(server):
        assert [stat(word)["code"] for word in ("nested", "mismatched", "miscoded")] == [
            "unavailable",
            "unavailable",
            "internal",
        ]
        assert [stat(word)["code"] for word in ("silent", "flooding")] == ["deadline_exceeded"] * 2
        for word in ("overlong", "short"):
            with pytest.raises(httpx.RemoteProtocolError):
                server.envd(sandbox, "GET", f"/files?path={word}")
        assert server.envd(sandbox, "GET", "/files?path=negative").content == b""
        with server.envd_stream(
            sandbox,
            "POST",
            "/process.Process/Start",
            STREAM | {"Connect-Timeout-Ms": "1000"},
            content=envelope({"process": {"cmd": "flooding"}}),
        ):
            assert sh(bystander, "echo fine") == "fine"
        assert stat("absurd")["entry"]["path"] == "/x"
    latest = eventually(
        lambda: [each for each in sandbox.get_metrics() if each.mem_used == 0 < each.mem_total]
    )[-1]
    assert (latest.mem_total, latest.disk_total) == (512 * 2**20, 12 * 2**30)
    assert sandbox.kill()


def test_no_key_or_token_enters_the_guest(server, sandbox):
    canary = "canary" * 5
    sh(sandbox, "/.runtime/bin/busybox httpd -p 8000", envs={"CANARY": canary})
    sandbox.files.write("f", "x")
    token, known = server.token(sandbox), server.checkpoints()
    server.request(
        "GET",
        "/f",
        host=f"8000-{sandbox.sandbox_id}",
        headers={"X-API-Key": server.api_key, "X-Access-Token": token},
    )
    sandbox.pause()
    memory = ((server.checkpoints() - known).pop() / "memory").read_bytes()
    assert [secret.encode() in memory for secret in (canary, token, server.api_key)] == [
        True,
        False,
        False,
    ]


def test_expiry_kill_and_pause_need_nothing_from_the_guest(server):
    expiring, killed, paused = sandboxes = [Sandbox.create() for _ in range(3)]
    for sandbox in sandboxes:
        sandbox.files.write("kept", "yes")
        sh(sandbox, "sync")
        with pytest.raises(TimeoutException):
            sh(sandbox, "ip link set eth0 down", user="root", timeout=3)
    expiring.set_timeout(1)
    assert killed.kill()
    refusal = server.request(
        "POST", f"/sandboxes/{paused.sandbox_id}/pause", json={"requireHealthyGuest": True}
    )
    assert refusal.status_code == 503
    eventually(lambda: server.listed() == {paused.sandbox_id: "running"})
    assert paused.pause() and not server.vms()
    reply = server.request("POST", f"/v2/sandboxes/{paused.sandbox_id}/connect", json={})
    assert reply.json()["error_code"] == "sandbox_snapshot_guest_agent_unresponsive"
    assert paused.connect(on_resume="reboot").files.read("kept") == "yes"


def test_a_guests_users_cannot_reach_envd(sandbox):
    hello = "".join(f"\\x{byte:02x}" for byte in framing.encode(wire.Hello()))
    for address in ("127.0.0.1", "169.254.0.21"):
        assert (
            sh(sandbox, f"exec 3<> /dev/tcp/{address}/49983; (printf '{hello}' >&3); cat <&3; :")
            == ""
        )


def test_floods_stay_inside_their_sandbox(server, sandbox):
    bystander, logged = Sandbox.create(), server.log.stat().st_size
    packets = """
        import socket
        udp = socket.socket(type=socket.SOCK_DGRAM)
        while True:
            for port in range(1, 65536):
                udp.sendto(bytes(5000), ("169.254.0.22", port))
                with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as tcp:
                    tcp.connect_ex(("169.254.0.22", port))
    """
    with flat_memory(server):
        run_python(sandbox, packets)
        for flood in (
            "yes $'\\e[2J' > /dev/console",
            "cat /dev/zero > fill",
            "f() { f | f & }; sleep 3; f",
        ):
            sandbox.commands.run(flood, user="root", background=True, timeout=0).disconnect()
        for _ in range(8):
            assert sh(bystander, "sleep 1; echo fine") == "fine"
        sandbox.kill()
    assert server.log.stat().st_size - logged < 10_000


def test_trickled_and_oversized_heads_are_dropped_while_streams_live_on(server, sandbox):
    quiet = sandbox.commands.run(
        f"sleep {HEAD_TIMEOUT_S + 3}; echo done", background=True, timeout=0
    )
    with server.tls_socket() as huge, contextlib.suppress(ConnectionError):
        huge.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 100_000)
        assert b'{"code":400' in huge.recv(1000)
    with server.tls_socket() as silent, server.tls_socket() as trickling:
        trickling.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"204" in trickling.recv(1000)
        with pytest.raises(OSError):
            for _ in range(3 * HEAD_TIMEOUT_S):
                trickling.sendall(b"G")
                time.sleep(1)
        with contextlib.suppress(ConnectionError):
            assert silent.recv(1) == b""
    assert quiet.wait().stdout == "done\n"


def test_a_cut_transfer_never_looks_whole(server, sandbox):
    def cut():
        yield b"x" * 1000
        raise KeyError

    with pytest.raises((KeyError, SandboxException, httpx.HTTPError)):
        sandbox.files.write("f", cut())
    sh(sandbox, "truncate -s 2G f")
    with (
        server.envd_stream(sandbox, "GET", "/files?path=f") as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        sh(sandbox, ": > f")
        reply.read()


def test_few_descriptors_mean_early_refusals_and_a_working_control_plane(server):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
    server.restart(
        prelude="import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    )
    sandbox = Sandbox.create()
    with contextlib.ExitStack() as stack:
        watch = ("POST", "/filesystem.Filesystem/WatchDir", STREAM)
        replies = [
            stack.enter_context(
                server.envd_stream(sandbox, *watch, content=envelope({"path": "/tmp"}))
            )
            for _ in range(72)
        ]
        assert [reply.status_code for reply in replies] == [200] * 64 + [429] * 8
        for _ in range(200):
            stack.enter_context(server.tls_socket())
        statuses = [
            server.request("POST", "/v2/sandboxes", json={"templateID": "base"}).status_code
            for _ in range(8)
        ]
        assert statuses == [201] * 7 + [429]
        assert sandbox.kill()
    server.clear()
    server.stop()
