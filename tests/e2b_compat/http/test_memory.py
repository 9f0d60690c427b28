"""No client or guest can make the server hold much more than its limits, or lock others out."""

import asyncio
import contextlib
import functools
import gzip
import json
import resource
import socket
import ssl
import sys
from pathlib import Path

import pytest

from e2b_compat.envd_api.envelopes import envelope
from envd import framing, wire
from tests.support.assets import REPOSITORY
from tests.support.front import CREDENTIALS
from tests.support.waiting import until

MIB = 2**20
READS, STALLS, MISSING = 1, 2, 3  # The guest's processes, by what becomes of their input.
UNARY, STREAM = "application/json", "application/connect+json"
CLIENT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CLIENT.check_hostname, CLIENT.verify_mode = False, ssl.CERT_NONE


def rpc(method, length, kind=UNARY, sandbox="a"):
    service = "filesystem.Filesystem" if method in ("Stat", "ListDir") else "process.Process"
    return envd(f"POST /{service}/{method}", length, f"content-type: {kind}\r\n", sandbox)


def envd(line, length=0, headers="", sandbox="a"):
    headers += f"x-access-token: {CREDENTIALS.access_token(sandbox)}\r\n"
    return head(line, f"49983-{sandbox}", length, headers)


def control(length, team="a"):
    key = f"x-api-key: {CREDENTIALS.operator_key}{team.encode().hex()}\r\n"
    return head("GET /sandboxes/x/egress", "api", length, key)


def head(line, host, length=0, headers=""):
    size = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
    return f"{line} HTTP/1.1\r\nhost: {host}.a.test\r\n{size}\r\n{headers}\r\n".encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def call(method, message, kind=UNARY, sandbox="a"):
    body = json.dumps(message).encode() if kind == UNARY else envelope(message)
    return rpc(method, len(body), kind, sandbox), body


@functools.cache
def send_input(pid, size=16 * MIB - 100):
    return json.dumps({"process": {"pid": pid}, "input": {"stdin": "A" * size}}).encode()


@functools.cache
def stream_input(pid, size=16 * MIB - 100):
    start = envelope({"start": {"process": {"pid": pid}}})
    return start + envelope({"data": {"input": {"stdin": "A" * size}}})


class Front:
    """Runs `tests.support.front` in a process, with clients and a scripted guest around it."""

    def __init__(self):
        self.writers, self.tasks = [], []
        self.inputs, self.calls, self.unstalled = 0, 0, asyncio.Event()

    async def start(self, home, **constants):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            listener.setsockopt(socket.SOL_SOCKET, option, 2**16)
        self.guest = await asyncio.start_server(self._guest, sock=listener, backlog=1024)
        program = "from tests.support import front\n"
        program += "import e2b_compat.http as http, e2b_compat.server.router as router\n"
        program += "".join(f"{name} = {value}\n" for name, value in constants.items())
        self.log = home / "log"
        with self.log.open("w") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", program + "front.main()", home),
                str(listener.getsockname()[1]),
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=REPOSITORY,
            )
        self.port = int(await self.process.stdout.readline())
        self.at_rest = self._peak_mib()

    async def stop(self):
        grown = self.growth_mib()
        self.process.kill()
        print(f"the server grew by {grown:.0f} MiB")
        await self.process.wait()
        self.guest.close()
        for writer in self.writers:
            writer.transport.abort()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        assert "Traceback" not in self.log.read_text()

    def growth_mib(self):
        return self._peak_mib() - self.at_rest

    def _peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    async def settle(self):
        """Wait until the server has done all that it can with what it was sent."""

        def work():
            return Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]

        quiet = 0
        while quiet < 4:
            before = work()
            await asyncio.sleep(0.05)
            quiet = quiet + 1 if work() == before else 0

    async def connect(self, tls=CLIENT):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**18)
        sock.connect(("127.0.0.1", self.port))
        names = {"ssl": tls, "server_hostname": "a.test"} if tls else {}
        reader, writer = await asyncio.open_connection(sock=sock, **names)
        self.writers.append(writer)
        return reader, writer

    async def send(self, *pieces, reading=True):
        """Send in the background, and return the reply's reader."""
        reader, writer = await self.connect()
        if not reading:
            writer.transport._ssl_protocol._transport.pause_reading()
        self.tasks.append(asyncio.create_task(pour(writer, pieces)))
        return reader

    async def ask(self, *pieces):
        return await status(await self.send(*pieces))

    async def serves_others(self):
        kill = call("SendSignal", {"process": {"pid": 1}, "signal": 9}, sandbox="other")
        body = send_input(READS, MIB)
        return [
            await self.ask(*kill),
            await self.ask(rpc("SendInput", len(body), sandbox="other"), body),
            await self.ask(control(0, "b")),
        ] == [200, 200, 404]

    async def _guest(self, reader, writer):
        self.writers.append(writer)
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while (header := await reader.readexactly(framing.HEADER.size)) != b"GET /":
                kind, length = framing.decode_header(header)
                frame = framing.decode_payload(kind, await reader.readexactly(length))
                self.calls += 1
                await self._answer(frame, writer)
            upgrade = b"websocket" in await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 %d \r\n\r\n" % (101 if upgrade else 200))
            await pour(writer, [bytes(MIB)] * 8)

    async def _answer(self, frame, writer):
        def reply(*frames):
            return pour(writer, map(framing.encode, frames))

        entry = wire.Entry("/x", "file", 0, 0, 0, "", "", 0)
        match frame:
            case wire.WriteInput(process) if process.pid == MISSING:
                await reply(wire.Failure("not_found", "no such process"))
            case wire.WriteInput(process, data):
                if process.pid == STALLS:
                    await self.unstalled.wait()
                self.inputs += len(data)
                await reply(wire.Done())
            case wire.Signal():
                await reply(wire.Done())
            case wire.Start():
                await reply(wire.Started(1))
            case wire.ReadFile():
                await reply(wire.Opened(None, 0), *[bytes(MIB // 2)] * 8, wire.Done())
            case wire.ListDir():
                await reply(*[wire.Entries([entry] * 1500)] * 8)
            case wire.Stat():
                await pour(writer, [framing.HEADER.pack(0, 2 * MIB), bytes(2 * MIB - 1)])
            case wire.WriteFile("stalls"):
                writer.transport.pause_reading()
                await self.unstalled.wait()
            case wire.Done():
                await reply(entry)


async def pour(writer, pieces):
    with contextlib.suppress(OSError):
        for piece in pieces:
            for start in range(0, len(piece), 2**18):
                if writer.is_closing():
                    return
                writer.write(piece[start : start + 2**18])
                await writer.drain()


async def status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


@pytest.fixture
async def start(tmp_path):
    front, limits = Front(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))

    async def start(**constants):
        await front.start(tmp_path, **constants)
        return front

    yield start
    await front.stop()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def cases(names, daily):
    return [pytest.param(each, marks=[] if each in daily else pytest.mark.soak) for each in names]


LARGE = {
    "half-sent": lambda box: (rpc("SendInput", 16 * MIB, sandbox=box), send_input(READS)),
    "chunked": lambda box: (rpc("SendInput", None, sandbox=box), b"ffffff\r\n", send_input(READS)),
    "unread": lambda box: (
        rpc("SendInput", len(send_input(STALLS)), sandbox=box),
        send_input(STALLS),
    ),
    "half-streamed": lambda box: (
        rpc("StreamInput", 2**30, STREAM, box),
        memoryview(stream_input(READS))[:-1],
    ),
    "streamed-unread": lambda box: (rpc("StreamInput", 2**30, STREAM, box), stream_input(STALLS)),
}


@pytest.mark.parametrize("kind", cases(LARGE, daily=("half-sent", "streamed-unread")))
async def test_one_tokens_large_messages_wait_for_room(start, kind):
    front = await start()
    for _ in range(20):
        await front.send(*LARGE[kind]("a"))
    await front.settle()
    assert front.growth_mib() < 64 + 80
    assert await front.ask(*call("SendSignal", {"process": {"pid": 1}, "signal": 9})) == 200


async def test_many_sandboxes_share_one_budget_and_lock_no_one_out(start):
    front = await start()
    for number in range(32):
        await front.send(*LARGE["half-sent"](f"s{number % 8}"))
    await front.settle()
    assert front.growth_mib() < 256 + 80 and await front.serves_others()
    command = chunk(envelope({"process": {"envs": {"A": "x" * 100_000}}})) + chunk(b"")
    reply = await front.send(rpc("Start", None, STREAM, "other"), command)
    assert b'"pid":1' in await reply.readuntil(b"}")


async def test_messages_that_waited_all_arrive_and_none_is_kept(start):
    front = await start()
    unary = [await front.send(*LARGE["unread"]("a")) for _ in range(3)]
    for _ in range(9):
        await front.send(*LARGE["streamed-unread"]("a"))  # These then stay open.
    front.unstalled.set()
    assert [await status(each) for each in unary] == [200] * 3
    await until(lambda: front.inputs == 12 * (16 * MIB - 100) * 3 // 4, timeout=120)
    for _ in range(8):
        body = send_input(MISSING)
        assert await front.ask(rpc("SendInput", len(body)), body) == 404
    assert front.growth_mib() < 64 + 80


async def test_a_long_queue_or_wait_is_refused_as_exhausted(start):
    front = await start(**{"http.budget.MAX_WAITING": 1, "http.budget.WAIT_S": 1})
    for _ in range(4):
        await front.send(rpc("SendInput", 16 * MIB))
    assert await front.serves_others()
    refused = [await front.send(*LARGE[kind]("a")) for kind in ("half-sent", "half-streamed")]
    assert [await status(each) for each in refused] == [429, 200]
    for each in refused:
        assert b'"code":"resource_exhausted"' in await each.readuntil(b"}")


async def test_half_a_message_times_out_but_an_idle_stream_does_not(start):
    front = await start(**{"http.requests.BODY_TIMEOUT_S": 1})
    whole = stream_input(READS, 4)
    idle, writer = await front.connect()
    writer.write(rpc("StreamInput", None, STREAM) + chunk(whole))
    await until(lambda: front.inputs)
    halves = [
        await front.send(*pieces)
        for pieces in (
            (rpc("StreamInput", None, STREAM), chunk(whole + b"\0")),
            (rpc("StreamInput", None, STREAM), chunk(whole[:-1])),
            (rpc("StreamInput", None, STREAM), chunk(stream_input(READS, MIB)[:-1])),
            (rpc("SendInput", MIB), b"{"),
            (rpc("Start", None, STREAM), chunk(envelope("x" * MIB)[:-1])),
        )
    ]
    for each in halves:
        assert b'"code":"deadline_exceeded"' in await each.readuntil(b"}")
    writer.write(chunk(whole) + chunk(b""))
    assert await status(idle) == 200 and b"error" not in await idle.readuntil(b"0\r\n\r\n")


async def test_one_teams_bodies_wait_for_room(start):
    front = await start(**{"http.budget.MAX_WAITING": 4})
    replies = [await front.send(control(MIB), b"{") for _ in range(16 + 4 + 1)]
    assert await status(replies[-1]) == 429
    assert [await front.ask(control(0)), await front.ask(control(MIB, "b"), bytes(MIB))] == [
        404
    ] * 2


async def test_one_sandbox_cannot_take_every_request_slot(start):
    front = await start(**{"router.MAX_REQUESTS": 5})
    replies = [await front.send(rpc("SendInput", 10)) for _ in range(6)]
    assert await status(replies[-1]) == 429 and await front.serves_others()


async def test_a_message_of_countless_values_is_not_decoded(start):
    front = await start()
    reply = await front.send(*call("Start", {"process": {"args": ["ab"] * 3_000_000}}, STREAM))
    assert b"invalid_argument" in await reply.readuntil(b"}") and front.growth_mib() < 80


def upload(path, *pieces, kind="application/octet-stream", encoding="identity"):
    headers = f"content-type: {kind}\r\ncontent-encoding: {encoding}\r\n"
    return envd(f"POST /files?path={path}", 2**30, headers), *pieces


PART = b'--b\r\ncontent-disposition: form-data; name="file"; filename="%d%s"\r\n\r\n\r\n'
WEBSOCKET = "connection: upgrade\r\nupgrade: websocket\r\n"
# How many connections to open, and what each sends. None of them reads.
FLOODS = {
    "downloads": lambda: (100, [envd("GET /files?path=x")]),
    "listings": lambda: (60, call("ListDir", {})),
    "half-sent frames": lambda: (60, call("Stat", {})),
    "uploads": lambda: (120, upload("stalls", bytes(4 * MIB))),
    "gzip": lambda: (150, upload("stalls", gzip.compress(bytes(8 * MIB)), encoding="gzip")),
    "upload replies": lambda: (
        30,
        upload(
            "",
            *(PART % (number, b"x" * 15_000) for number in range(250)),
            kind="multipart/form-data; boundary=b",
        ),
    ),
    "arguments": lambda: (120, call("Start", {"process": {"args": ["ab"] * 12_000}}, STREAM)),
    "ports": lambda: (150, [head("GET /", "80-a", 2**30), bytes(2 * MIB)]),
    "tunnels": lambda: (150, [head("GET /", "80-a", 0, WEBSOCKET), bytes(2 * MIB)]),
    "anonymous bodies": lambda: (200, [head("POST /x", "api", 2**30), bytes(2 * MIB)]),
    "anonymous heads": lambda: (50, [head("GET /x", "api", 0, "ab:cd\r\n" * 9000)]),
    "unfinished heads": lambda: (700, [b"GET /" + b"x" * 60_000]),
}


@pytest.mark.parametrize("flood", cases(FLOODS, daily=("downloads", "tunnels", "anonymous heads")))
async def test_a_flood_of_connections_is_cut_down_and_a_neighbours_stream_lives_on(start, flood):
    front = await start(**{"http.protocol.BUFFER_LIMIT_BYTES": 24 * MIB})
    neighbour, writer = await front.connect()
    writer.write(rpc("StreamInput", None, STREAM, "other") + chunk(stream_input(READS, 4)))
    await until(lambda: front.inputs)
    count, pieces = FLOODS[flood]()
    for _ in range(count):
        with contextlib.suppress(OSError):
            await front.send(*pieces, reading=False)
    await front.settle()
    assert front.growth_mib() < 48 and await front.serves_others()
    writer.write(chunk(b""))
    assert await status(neighbour) == 200


async def test_unfinished_handshakes_make_way_for_new_clients(start):
    front = await start(**{"http.protocol.BUFFER_LIMIT_BYTES": 24 * MIB})
    readers = [(await front.connect(tls=None))[0] for _ in range(300)]
    await until(lambda: sum(each.at_eof() for each in readers) >= 100, timeout=10)
    assert await front.serves_others()


@pytest.mark.soak
async def test_heavy_ordinary_use_is_not_cut_at_the_smallest_limit(start):
    front = await start(**{"http.protocol.BUFFER_LIMIT_BYTES": 512 * MIB})
    command = call("Start", {"process": {"envs": {"A": "x" * 10_000}}}, STREAM)
    write = (
        envd("POST /files?path=x", MIB, "content-type: application/octet-stream\r\n"),
        bytes(MIB),
    )
    requests = [command] * 120 + [write] * 200 + [[envd("GET /files?path=x")]] * 60
    assert set(await asyncio.gather(*(front.ask(*each) for each in requests))) == {200}
    await front.settle()
    assert "Cut" not in front.log.read_text()
