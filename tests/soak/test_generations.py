import statistics
import time

import pytest
from e2b import Sandbox

from engine.store.extents import read_extents
from tests.e2e.test_leaks import assert_holdings_return_to, settled_holdings
from tests.support.guest import run_python
from tests.support.server import VMM

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

# For each seed that it is sent, it checks all of its memory and, past the page cache, all of its
# file against the checksums that it keeps, then dirties scattered pages of both.
WORKER = """
import mmap, os, random, sys, zlib
PAGE, MEMORY_PAGES, DISK_PAGES = 4096, 32768, 8192
memory = mmap.mmap(-1, MEMORY_PAGES * PAGE, flags=mmap.MAP_PRIVATE)
disk = os.open("scattered", os.O_RDWR | os.O_CREAT)
for start in range(0, len(memory), 2**20):
    memory[start : start + 2**20] = os.urandom(PAGE) * 256
os.write(disk, memory[: DISK_PAGES * PAGE])

def checksums():
    os.fsync(disk)
    os.posix_fadvise(disk, 0, 0, os.POSIX_FADV_DONTNEED)
    total = 0
    for start in range(0, DISK_PAGES * PAGE, 2**20):
        total = zlib.crc32(os.pread(disk, 2**20, start), total)
    return f"{zlib.crc32(memory)} {total}"

for line in sys.stdin:
    before, draw = checksums(), random.Random(line)
    for page in draw.sample(range(MEMORY_PAGES), 500):
        memory[page * PAGE : (page + 1) * PAGE] = draw.randbytes(PAGE)
    for page in draw.sample(range(DISK_PAGES), 100):
        os.pwrite(disk, draw.randbytes(PAGE), page * PAGE)
    print(line.strip(), before, checksums(), sep=",")
"""


def step(sandbox, pid, seed):
    """Have the worker change its memory, and return the checksums from before and after."""
    handle, heard = sandbox.commands.connect(pid, timeout=0), ""
    sandbox.commands.send_stdin(pid, f"{seed}\n")
    for stdout, stderr, _ in handle:
        assert not stderr
        heard += stdout
        if heard.endswith("\n") and heard.splitlines()[-1].startswith(f"{seed},"):
            break
    handle.disconnect()
    return heard.splitlines()[-1].split(",")[1:]


def test_memory_stays_intact_through_100_pauses_and_20_forks(server):
    Sandbox.create().kill()
    idle = settled_holdings(server)
    sandbox = Sandbox.create(timeout=3600)
    worker = run_python(sandbox, WORKER, stdin=True)
    worker.disconnect()
    _, expected = step(sandbox, worker.pid, "first")
    sandbox.pause()  # This one saves the whole 160 MiB, and would flatter the ratio.
    sandbox.connect(timeout=3600)
    costs, used_mib = [], []
    for generation in range(100):
        found, after = step(sandbox, worker.pid, generation)
        assert found == expected != after, f"generation {generation}"
        earlier = server.checkpoints()
        expected, started = after, time.monotonic()
        sandbox.pause()
        paused = time.monotonic()
        sandbox.connect(timeout=3600)
        costs.append((paused - started, time.monotonic() - paused))
        (newest,) = server.checkpoints() - earlier
        used_mib.append(sum((newest / name).stat().st_blocks for name in ("memory", "disk")) / 2048)
    with (newest / "memory").open("rb") as memory, (newest / "disk").open("rb") as disk:
        print(
            f"\nVMM {VMM}; extents at the end:",
            *(len(read_extents(each.fileno())) for each in (memory, disk)),
        )
    for name, part in (("first", slice(10)), ("last", slice(-10, None))):
        pause_s, resume_s = map(statistics.mean, zip(*costs[part], strict=True))
        print(
            f"{name} ten: pause {pause_s:.3f} s, resume {resume_s:.3f} s, {statistics.mean(used_mib[part]):.0f} MiB"
        )
    ratio = sum(map(sum, costs[-10:])) / sum(map(sum, costs[:10]))
    print(f"last ten / first ten: {ratio:.2f}")

    started = time.monotonic()
    forks = sandbox.fork(count=20, timeout=3600, request_timeout=600)
    print(f"20 forks: {time.monotonic() - started:.1f} s")
    states = [step(fork, worker.pid, f"fork{number}") for number, fork in enumerate(forks)]
    assert {before for before, _ in states} == {expected}
    assert len({after for _, after in states}) == 20
    for fork, (_, after) in zip(forks, states, strict=True):
        fork.pause()
        assert step(fork.connect(), worker.pid, "check")[0] == after
        fork.kill()
    assert step(sandbox, worker.pid, "check")[0] == expected
    sandbox.kill()
    assert_holdings_return_to(server, idle)
    assert ratio <= 1.5
