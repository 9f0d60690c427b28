"""What the server's processes may do, read from the running processes themselves."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from e2b import Sandbox

from tests.support.guest import count, sh, start_counter
from tests.support.waiting import PATIENCE, eventually

MIB = 2**20

DATABASES = ("/.home/api.db", "/.home/webhooks.db", "/.home/console.db")


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def client_sockets(server):
    """Return the server's ends of clients' connections, without the listeners."""
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    ours = (row for row in rows if int(row[1].split(":")[1], 16) == server.port)
    return {f"socket:[{row[9]}]" for row in ours if row[3] == "01"}


def test_the_process_that_accepts_connections_has_no_rights_and_sees_only_its_own_files(server):
    api, root = server.api_pid(), server.process.pid
    with server.tls_socket():
        assert client_sockets(server) & set(server.descriptors(api))
        assert not client_sockets(server) & set(server.descriptors(root))
    uid = status(api)["Uid"][0]
    assert uid not in ("0", status(server.gateway_pid())["Uid"][0])
    for thread in os.listdir(f"/proc/{api}/task"):
        found = status(thread)
        assert found["Uid"] == found["Gid"] == [uid] * 4 and found["Groups"] == []
        assert {
            int(found[f"Cap{each}"][0], 16) for each in ("Inh", "Prm", "Eff", "Bnd", "Amb")
        } == {0}
        assert found["NoNewPrivs"] == ["1"]
    for kind in ("mnt", "pid", "net", "ipc"):
        assert os.readlink(f"/proc/{api}/ns/{kind}") != os.readlink(f"/proc/{root}/ns/{kind}")

    view = Path(f"/proc/{api}/root")
    assert not (view / server.data.relative_to("/")).exists() and not (view / "proc").exists()
    assert (view / ".home").samefile(server.data / "api")
    for link in Path(f"/proc/{api}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            name = str(link.readlink())
            own = name.startswith(DATABASES) or link.samefile(view)
            assert own or name in (os.devnull, str(server.log)) or not name.startswith("/")
    # Even outside its namespace, its uid opens nothing else in the data directory.
    private = [server.data / name for name in ("secrets.key", "store.key", "sandboxes.db", "store")]
    script = 'for each; do test -r "$each" && echo "$each"; done; :'
    readable = subprocess.check_output(
        ["sh", "-c", script, "sh", *private, server.data / "tls", server.data / "client.json"],
        user=int(uid),
        group=int(uid),
        extra_groups=[],
    )
    assert readable == b""


def test_traffic_flows_while_the_root_process_is_stopped(server, sandbox):
    sh(sandbox, "truncate -s 16M /tmp/large; /.runtime/bin/busybox httpd -p 8000 -h /tmp")
    data = os.urandom(MIB)
    with server.stream("GET", "/large", host=f"8000-{sandbox.sandbox_id}") as download:
        # Only root can make a socket to a guest. These commands leave some open for reuse.
        for each in [sandbox.commands.run("cat", background=True, stdin=True) for _ in range(3)]:
            sandbox.commands.close_stdin(each.pid)
            each.wait()
        os.kill(server.process.pid, signal.SIGSTOP)
        try:
            assert len(download.read()) == 16 * MIB
            sandbox.files.write("file", data)
            assert sandbox.files.read("file", "bytes") == data
            assert sh(sandbox, "stat -c %s file") == str(MIB)
        finally:
            os.kill(server.process.pid, signal.SIGCONT)


def test_a_killed_api_process_is_started_again_and_no_sandbox_is_lost(server, sandbox):
    pid, vmms, old = start_counter(sandbox), server.vmm_pids(), server.api_pid()
    assert count(sandbox, pid) == 1
    os.kill(old, signal.SIGKILL)
    eventually(lambda: server.api_pid() not in (old, None))
    # The port stays open, so this request waits for the new process.
    assert server.listed() == {sandbox.sandbox_id: "running"} and server.vmm_pids() == vmms
    assert count(Sandbox.connect(sandbox.sandbox_id, request_timeout=60 * PATIENCE), pid) == 2
    assert "The API process ended with status -9" in server.log.read_text()
