"""What must hold on every VMM. The Firecracker lane runs this directory again."""

import os
import signal
import time
from pathlib import Path

import pytest
from e2b import AsyncSandbox, Sandbox, SandboxNotFoundException, Template, TimeoutException

import e2b_compat
from engine.store.extents import differences, read_extents
from tests.support.builds import build, start
from tests.support.guest import count, listening, sh, start_counter
from tests.support.server import VMM
from tests.support.waiting import PATIENCE, eventually

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def assert_clock_is_right(sandbox):
    before = time.time()
    now = float(sh(sandbox, "echo $EPOCHREALTIME"))
    assert before - PATIENCE < now < time.time() + PATIENCE


def random_bytes(sandbox):
    return sh(sandbox, "head -c 16 /dev/urandom | base64")


@pytest.mark.quick
def test_a_sandbox_runs_commands_keeps_files_and_serves_a_port(server, sandbox):
    assert_clock_is_right(sandbox)
    chunks = []
    sandbox.commands.run("whoami; nproc", on_stdout=chunks.append)
    assert "".join(chunks) == "user\n2\n"
    # With a periodic tick, twenty idle guests keep two cores busy.
    assert "tick_handle_periodic" not in sandbox.files.read("/proc/timer_list")
    content = os.urandom(700_000)
    sandbox.files.write("www/blob", content)
    assert sandbox.files.read("www/blob", format="bytes") == content
    sandbox.commands.run(
        "/.runtime/bin/busybox httpd -f -p 127.0.0.1:8000 -h www", background=True, timeout=0
    )
    eventually(lambda: listening(sandbox, 8000))
    assert server.request("GET", "/blob", host=f"8000-{sandbox.sandbox_id}").content == content
    assert sandbox.kill()
    assert not sandbox.is_running()


def test_the_vmm_is_confined(server, sandbox):
    Sandbox.create()
    seen = []
    for name in server.vms():
        (pid,) = server.cgroup.child(name).pids()
        process = Path(f"/proc/{pid}")
        assert VMM in (process / "comm").read_text()
        for thread in (process / "task").iterdir():
            try:
                lines = (thread / "status").read_text().splitlines()
            except (FileNotFoundError, ProcessLookupError):  # An idle disk worker has ended.
                continue
            status = dict(line.split(":", 1) for line in lines)
            if status["Name"].strip().startswith("kvm-"):  # The kernel's own worker.
                continue
            (uid,) = {*status["Uid"].split(), *status["Gid"].split()}
            assert int(uid) > 65535
            assert status["Groups"].split() == []
            assert [int(status[kind], 16) for kind in ("CapPrm", "CapEff", "CapAmb")] == [0, 0, 0]
            assert (int(status["Seccomp"]), int(status["NoNewPrivs"])) == (2, 1)
        kinds = ["net", "ipc", "uts"] + (["pid", "mnt"] if VMM == "firecracker" else [])
        namespaces = {(process / "ns" / kind).readlink() for kind in kinds}
        assert not namespaces & {Path("/proc/self/ns", kind).readlink() for kind in kinds}
        devices = {
            line.split(":")[0].strip()
            for line in (process / "net/dev").read_text().splitlines()[2:]
        }
        assert "tap0" in devices and not any(device.startswith(("e", "v")) for device in devices)
        assert (process / "net/route").read_text().count("\n") == 2  # A heading, and the tap's /30.
        assert f"/{name}\n" in (process / "cgroup").read_text()
        limits = {path.name: path.read_text().strip() for path in limit_files(name)}
        allowance_mib = 2 + (256 if VMM == "firecracker" else 512)  # The first is for page tables.
        memory = int(limits.get("memory.max") or limits["memory.limit_in_bytes"])
        assert memory == (512 + allowance_mib) * 2**20
        assert (limits.get("cpu.max") or limits["cpu.cfs_quota_us"]).startswith("300000")
        assert limits["pids.max"] == "256"
        if VMM == "firecracker":
            jail = server.store / "vms" / name / "firecracker" / name / "root"
            assert (process / "root").samefile(jail)
            assert not (process / "root/etc").exists()
            for shared in ("memory", "runtime"):
                assert (jail / shared).stat().st_uid == 0
                assert not (jail / shared).stat().st_mode & 0o222
        seen.append({uid, *namespaces})
    assert len(seen) == 2 and not seen[0] & seen[1]


def limit_files(name):
    groups = [
        *Path("/sys/fs/cgroup").glob(f"sandboxes-*/{name}"),
        *Path("/sys/fs/cgroup").glob(f"*/sandboxes-*/{name}"),
    ]
    names = ("memory.max", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us", "pids.max")
    return [group / each for group in groups for each in names if (group / each).exists()]


@pytest.mark.quick
def test_pause_keeps_memory_and_frees_the_vm(server, sandbox):
    pid, boot_id = start_counter(sandbox), sandbox.files.read(BOOT_ID)
    for generation in (1, 2):
        assert count(sandbox, pid) == generation
        sandbox.files.write(f"generation-{generation}", "here")
        assert sandbox.pause()
        assert not server.vms() and not server.vmm_pids()
        sandbox.connect()
    assert_clock_is_right(sandbox)
    assert count(sandbox, pid) == 3
    assert sh(sandbox, f"cat generation-* {BOOT_ID}") == "herehere" + boot_id.strip()


def test_snapshots_are_incremental_and_roll_back(server, sandbox):
    pid = start_counter(sandbox)
    sh(sandbox, "head -c 48M /dev/zero | tr '\\0' x > /dev/shm/ballast")
    assert count(sandbox, pid) == 1
    first = sandbox.create_snapshot()
    assert count(sandbox, pid) == 2
    earlier = server.checkpoints()
    second = sandbox.create_snapshot()
    (newest,) = server.checkpoints() - earlier
    before = max(
        (each / "memory" for each in earlier if (each / "memory").exists()), key=os.path.getmtime
    )
    # Each changed page costs a whole window, so the figure depends on how they are scattered.
    changed, whole = unshared_mib(newest / "memory", before), before.stat().st_blocks / 2048
    assert 0 < changed < whole / 2, f"{changed} of {whole} MiB"

    e2b_compat.rollback(sandbox, first)
    assert count(sandbox, pid) == 2
    clone = Sandbox.create(second.snapshot_id)
    assert count(clone, pid) == 3
    assert (
        sh(clone, "tr -d x < /dev/shm/ballast | wc -c; wc -c < /dev/shm/ballast")
        == f"0\n{48 * 2**20}"
    )


def unshared_mib(one, other):
    with one.open("rb") as first, other.open("rb") as second:
        ranges = differences(read_extents(first.fileno()), read_extents(second.fileno()))
    return (
        len({block for start, end in ranges for block in range(start // 4096, end // 4096)}) / 256
    )


async def test_forks_share_a_past_and_nothing_else(server, sandbox):
    pid = start_counter(sandbox)
    assert count(sandbox, pid) == 1
    sandbox.files.read(BOOT_ID)
    forks = await (await AsyncSandbox.connect(sandbox.sandbox_id)).fork(count=2, timeout=600)
    family = [sandbox, *(Sandbox.connect(fork.sandbox_id) for fork in forks)]
    assert len({random_bytes(each) for each in family}) == 3
    assert len({each.files.read(BOOT_ID) for each in family}) == 3
    assert len({server.token(each) for each in family}) == 3
    for each in family:
        assert count(each, pid) == 2
        assert sh(each, "echo $E2B_SANDBOX_ID | tee -a whose") == each.sandbox_id
        assert each.files.read("whose") == each.sandbox_id + "\n"


def test_a_vm_is_adopted_after_kill_9_even_if_frozen(server, sandbox):
    pid, vmms = start_counter(sandbox), server.vmm_pids()
    assert count(sandbox, pid) == 1
    # By now the VMM has forgotten which pages were dirty, so only a full save keeps them.
    server.arm("checkpoint.memory", "kill")
    with pytest.raises(Exception, match=r"(?i)connect|closed|request"):
        sandbox.pause()
    assert server.process.wait(60) == -signal.SIGKILL
    server.start()
    assert count(sandbox, pid) == 2
    assert server.vmm_pids() == vmms
    assert sandbox.pause()
    assert count(sandbox.connect(), pid) == 3


def test_a_filesystem_only_pause_boots_again(sandbox):
    start_counter(sandbox)
    boot_id = sh(sandbox, f"echo unsynced > note; cat {BOOT_ID}")
    sandbox.pause(mode="filesystem")
    sandbox.connect(request_timeout=60 * PATIENCE)
    assert sandbox.commands.list() == []
    assert sandbox.files.read("note") == "unsynced\n"
    assert sandbox.files.read(BOOT_ID).strip() != boot_id


def test_a_guest_that_reboots_is_cleaned_up(server, sandbox):
    with pytest.raises(TimeoutException):
        sh(sandbox, "/.runtime/bin/busybox reboot -f", user="root")
    eventually(lambda: not server.listed() and not server.vms())
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    assert "was lost" in server.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


def test_a_template_is_built(server):
    unit = "[Service]\nType=oneshot\nExecStart=touch /dev/shm/%i\n[Install]\nWantedBy=multi-user.target"
    install = f"echo '{unit}' > /etc/systemd/system/mark@.service; systemctl enable mark@enabled"
    template = Template().from_base_image().run_cmd(install, user="root")
    starting = "test -e /dev/shm/enabled && sudo systemctl start mark@started"
    build(template.set_start_cmd(starting, "test -e /dev/shm/started"))
    assert sh(start(), "ls /dev/shm") == "enabled\nstarted"
