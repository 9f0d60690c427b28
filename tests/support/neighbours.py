"""Greedy sandboxes beside quiet ones, on any VMM. `get` returns the JSON at a path of the API."""

import contextlib
import os
import shutil
import time

import pytest
from e2b import NotEnoughSpaceException, Sandbox, SandboxException

from tests.support.guest import sh
from tests.support.waiting import PATIENCE, eventually

# Past the guest's cache and always the same bytes, which is the quickest way to fill a disk.
GREEDY = "dd if=/dev/zero of=hoard bs=8M count=1400 oflag=direct status=none"
DISK_ERRORS = "dmesg | grep -ci -e 'i/o error' -e 'fs error'; :"


def create(**options):
    return Sandbox.create(timeout=7200, request_timeout=60 * PATIENCE, **options)


def start_writer(sandbox, command=GREEDY):
    sandbox.commands.run(command, background=True, timeout=0).disconnect()
    return sandbox


def describe(get, sandbox):
    return get(f"/sandboxes/{sandbox.sandbox_id}")


def await_stall(get, sandbox):
    return eventually(lambda: describe(get, sandbox).get("stalled"), timeout=240, interval=0.2)


def await_log(get, sandbox, words):
    eventually(lambda: words in str(get(f"/sandboxes/{sandbox.sandbox_id}/logs")), timeout=60)


def write_notes(sandbox, count=9):
    notes = {f"note-{os.urandom(4).hex()}": os.urandom(100_000) for _ in range(count)}
    for name, content in notes.items():
        sandbox.files.write(name, content)
    return notes


def assert_whole(sandbox, notes):
    """As the disk has them, not the guest's cache."""
    script = f"sync; echo 3 > /proc/sys/vm/drop_caches; {DISK_ERRORS}"
    assert sh(sandbox, script, user="root") == "0"
    for name, content in notes.items():
        assert sandbox.files.read(name, "bytes") == content


@contextlib.contextmanager
def filled(directory, leaving_mib):
    """Something else on the host takes the space, all at once."""
    filler = directory / "filler"
    with filler.open("wb") as file:
        size = 0
        for step in (2**26, 2**20, 4096):
            with contextlib.suppress(OSError):
                while shutil.disk_usage(directory).free - step >= leaving_mib * 2**20:
                    os.posix_fallocate(file.fileno(), size, step)
                    size += step
    try:
        yield
    finally:
        filler.unlink()


def fill_the_store(get):
    """The store must be small."""
    quiet, greedy = create(), [create() for _ in range(2)]
    sh(greedy[1], GREEDY.replace("1400", "50").replace("hoard", "first"))  # Its end will make room.
    for each in reversed(greedy):  # The heavy one first, or it might stall before it has begun.
        start_writer(each)
    for each in greedy:
        assert "disk is nearly full" in await_stall(get, each)
    with pytest.raises(NotEnoughSpaceException, match="stalled until there is room"):
        greedy[0].files.write("more", "text")
    with pytest.raises(SandboxException, match="stalled until there is room"):
        greedy[0].commands.run("true")
    assert greedy[0].is_running()

    notes = write_notes(quiet)
    assert quiet.pause(request_timeout=60 * PATIENCE)
    quiet.connect(timeout=7200, request_timeout=60 * PATIENCE)
    notes |= write_notes(quiet)
    assert_whole(quiet, notes)
    assert "stalled" not in describe(get, quiet)

    for each in (quiet, *greedy[1:]):
        assert each.kill()
    await_log(get, greedy[0], "Sandbox continues")
    assert greedy[0].kill()


def assert_throughput_is_limited(sandbox, disk_mib_per_s, network_mib_per_s):
    """Only lower bounds on time, which a slow machine cannot break. A second's worth comes free."""

    def assert_takes_over_3_s(action):
        began = time.monotonic()
        action()
        assert time.monotonic() - began > 3

    dd = f"dd bs=1M count={5 * disk_mib_per_s} status=none"
    assert_takes_over_3_s(lambda: sh(sandbox, f"{dd} if=/dev/zero of=slow oflag=direct"))
    assert_takes_over_3_s(lambda: sh(sandbox, f"{dd} if=slow of=/dev/null iflag=direct"))
    content, options = os.urandom(7 * network_mib_per_s * 2**20), {"request_timeout": 600}
    assert_takes_over_3_s(lambda: sandbox.files.write("/dev/shm/slow", content, **options))
    read = []
    assert_takes_over_3_s(
        lambda: read.append(sandbox.files.read("/dev/shm/slow", "bytes", **options))
    )
    assert read == [content]
