"""Power loss, full disks, damaged files and upgrades."""

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import struct
import subprocess

import pytest
from e2b import Sandbox, SandboxException

import envd
from tests.conftest import use
from tests.support import assets
from tests.support.filesystems import mount_new
from tests.support.guest import count, sh, start_counter
from tests.support.neighbours import assert_whole, await_log, await_stall, filled, write_notes
from tests.support.server import Server
from tests.support.waiting import eventually

XFS_IOC_GOINGDOWN, WITHOUT_FLUSHING = 0x8004587D, 2


@pytest.fixture(scope="module")
def small_disk(workspace, ca_directory):
    """A server whose whole data directory, records too, is on one small XFS filesystem."""
    home = workspace / "small"
    mount_new(home / "data", "xfs", 4096)
    server = Server(home, ca_directory)
    yield server
    server.remove()


@pytest.fixture
def small(small_disk, monkeypatch):
    yield from use(small_disk, monkeypatch)


def paused_counter(server):
    """Pause a sandbox whose counter is at 1. Return it, the counter's pid and the checkpoint."""
    sandbox = Sandbox.create()
    pid, known = start_counter(sandbox), server.checkpoints()
    count(sandbox, pid)
    sandbox.pause()
    return sandbox, pid, (server.checkpoints() - known).pop()


def test_what_was_acknowledged_survives_a_power_cut(small):
    os.sync()  # The test's own copy of the CA.
    running, source = Sandbox.create(), Sandbox.create()
    source.files.write("note", "snapshot")
    source.create_snapshot("before-the-cut")
    paused, pid, _ = paused_counter(small)
    # The filesystem stops dead, and drops whatever was not synced.
    root = os.open(small.data, os.O_RDONLY)
    fcntl.ioctl(root, XFS_IOC_GOINGDOWN, struct.pack("I", WITHOUT_FLUSHING))
    os.close(root)
    small.crash()
    for name in small.cgroups():
        small.cgroup.child(name).destroy()
    subprocess.run(["umount", small.data], check=True)
    subprocess.run(["mount", "-o", "loop", small.data.with_suffix(".img"), small.data], check=True)
    small.start()
    assert small.listed() == {paused.sandbox_id: "paused"}
    assert "was lost" in small.request("GET", f"/sandboxes/{running.sandbox_id}").text
    assert count(paused.connect(), pid) == 2
    assert Sandbox.create("before-the-cut").files.read("note") == "snapshot"


@pytest.mark.parametrize("leaving_mib", [400, 0])
def test_a_full_disk_loses_nothing(small, leaving_mib):
    doomed, _, _ = paused_counter(small)
    sandbox, victim = Sandbox.create(lifecycle={"on_timeout": "pause"}), Sandbox.create()
    pid = start_counter(sandbox)
    sandbox.create_snapshot("good")
    notes = write_notes(sandbox)
    with filled(small.data, leaving_mib):
        if not leaving_mib:
            assert await_stall(small.get, sandbox) == "the server's disk is full"
        for refused in (sandbox.pause, lambda: sandbox.create_snapshot("good"), sandbox.fork):
            with pytest.raises(SandboxException, match=r"507.*disk is full"):
                refused()
        if leaving_mib:
            assert sh(sandbox, "head -c 8M /dev/zero > new; sync; echo runs") == "runs"
        assert victim.kill() and doomed.kill()
    if not leaving_mib:
        await_log(small.get, sandbox, "Sandbox continues")
    assert_whole(sandbox, notes)
    assert count(sandbox, pid) == 1 and sandbox.pause()
    assert count(Sandbox.create("good"), pid) == 1


def test_a_pause_on_timeout_waits_for_room(small):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause"})
    with filled(small.data, 400):
        sandbox.set_timeout(0)
        eventually(
            lambda: (
                "disk is full" in small.request("GET", f"/sandboxes/{sandbox.sandbox_id}/logs").text
            )
        )
        assert sandbox.is_running()
    eventually(lambda: small.listed() == {sandbox.sandbox_id: "paused"})


def test_a_stalled_checkpoint_holds_up_no_other_sandbox(server, sandbox):
    server.arm("checkpoint.sealed", "sleep 8")
    with contextlib.suppress(Exception):
        sandbox.pause(request_timeout=1)
    other = Sandbox.create()
    assert other.pause() and other.kill()
    eventually(lambda: server.listed() == {sandbox.sandbox_id: "paused"})


def test_a_damaged_checkpoint_is_refused_and_kept(server):
    sandbox, pid, checkpoint = paused_counter(server)

    def alter(path):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"altered")

    def rewrite(path, change):
        path.write_bytes(change(path.read_bytes()))

    for name, damage, complaint in (
        ("memory", alter, "memory file was altered; its disk can still be booted"),
        ("state", lambda path: os.truncate(path, 100), "state file has 100 bytes"),
        ("disk", os.unlink, "disk file is missing"),
        ("manifest.json", lambda path: os.truncate(path, 100), "manifest is damaged"),
        (
            "manifest.json",
            lambda path: rewrite(path, lambda text: text.replace(b'"vcpus":2', b'"vcpus":4')),
            "was altered",
        ),
        (
            "manifest.json",
            lambda path: rewrite(path, lambda text: text.replace(b'"format":1', b'"format":9', 1)),
            "has format 9",
        ),
    ):
        subprocess.run(["cp", "--reflink", checkpoint / name, server.store / "backup"], check=True)
        damage(checkpoint / name)
        with pytest.raises(SandboxException, match=f"422.*{complaint}"):
            sandbox.connect()
        assert server.listed() == {sandbox.sandbox_id: "paused"}
        (server.store / "backup").rename(checkpoint / name)
    assert count(sandbox.connect(), pid) == 2


def test_unreadable_records_stop_the_server_and_remove_nothing(server, sandbox):
    paused, pid, _ = paused_counter(server)
    server.crash()
    database, before = server.data / "sandboxes.db", (server.checkpoints(), server.vmm_pids())
    with contextlib.closing(sqlite3.connect(database)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert "database is locked" in server.refuses_to_start()
    good = database.read_bytes()
    for content, complaint in (
        (b"x" * 5000, "not a database"),
        (good[:4096] + bytes(len(good) - 4096), "cannot use the database"),
        (b"", "missing or empty"),
    ):
        database.write_bytes(content)
        assert complaint in server.refuses_to_start()
    database.write_bytes(good)
    (server.data / "format").write_text("4\n")
    assert "has format '4'" in server.refuses_to_start()
    (server.data / "format").write_text("3\n")
    assert (server.checkpoints(), server.vmm_pids()) == before
    server.start()
    assert sh(sandbox, "echo adopted") == "adopted" and count(paused.connect(), pid) == 2


def test_a_damaged_database_of_keys_stops_the_server_and_loses_no_sandbox(server, sandbox):
    server.stop()
    database = server.data / "api/api.db"
    good = database.read_bytes()
    database.write_bytes(b"x" * 5000)
    said = server.refuses_to_start()
    database.write_bytes(good)
    assert "cannot use the database api.db" in said and "API process did not start" in said
    server.start()
    assert sh(sandbox, "echo runs") == "runs"


def test_a_checkpoint_from_another_processor_says_so_and_its_disk_boots(small):
    sandbox, _, _ = paused_counter(small)
    small.restart(
        prelude="from engine.host import hardware; hardware.cpu_model = lambda: 'Another'"
    )
    with pytest.raises(SandboxException, match=r"422.*its cpu is .*'Another'.*can still be booted"):
        sandbox.connect()
    assert sandbox.connect(on_resume="reboot").files.read("/tmp/count") == "1\n"
    small.clear()
    small.stop()


def test_a_checkpoint_resumes_on_its_own_runtime_after_an_upgrade(small, tmp_path):
    sandbox, pid, _ = paused_counter(small)
    newer = shutil.copytree(os.path.dirname(envd.__file__), tmp_path / "envd")
    (newer / "added.py").write_text("")
    (tmp_path / "cache").mkdir()
    for shelf in ("packages", "template-base"):
        (tmp_path / "cache" / shelf).symlink_to(assets.CACHE / shelf)
    small.restart("--cache-dir", str(tmp_path / "cache"), cwd=tmp_path)
    has_addition = "ls /.runtime/lib/python3*/envd | grep -c added; :"
    assert sh(Sandbox.create(), has_addition) == "1"
    for value in (2, 3):
        assert count(sandbox.connect(), pid) == value
        assert sh(sandbox, f"echo 3 > /proc/sys/vm/drop_caches; {has_addition}", user="root") == "0"
        sandbox.pause()
    small.clear()
    small.stop()


def test_the_store_is_private_and_a_manifest_names_its_origin(server):
    _, _, checkpoint = paused_counter(server)
    manifest = json.loads((checkpoint / "manifest.json").read_text())["manifest"]
    assert manifest["owner"] == "default" and (checkpoint.parent / manifest["parent"]).exists()
    assert set(manifest["files"]) == {path.name for path in checkpoint.iterdir()} - {
        "manifest.json"
    }
    readable = {path.name for path in server.data.iterdir() if path.stat().st_mode & 0o077}
    assert readable <= {"format", "trust", "tls", "cache", "mirrors"}


def test_what_a_vmm_leaves_in_its_jail_is_not_trusted(server, sandbox):
    (disk,) = server.store.glob("vms/*/jail/disk")
    disk.rename(disk.with_name("moved"))
    for plant in (
        lambda: disk.symlink_to(server.data / "secrets.key"),
        lambda: os.mkfifo(disk),
        disk.touch,
    ):
        plant()
        with pytest.raises(SandboxException, match="500"):
            sandbox.pause()
        disk.unlink()
    disk.with_name("moved").rename(disk)
    assert sandbox.pause()
