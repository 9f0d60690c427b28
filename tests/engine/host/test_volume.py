"""Where the store goes on each kind of host, and what its image asks of the host's disk."""

import asyncio
import contextlib
import errno
import os

import pytest

from engine.host import syscalls
from engine.host.volume import Volume
from engine.store.backing import PLUG, Backing
from engine.store.space import Space
from tests.support.filesystems import mounted
from tests.support.neighbours import filled
from tests.support.waiting import eventually

MIB = 2**20
ZFS = 0x2FC12FC1


@contextlib.contextmanager
def attached(data_dir, size_mib=None):
    volume = Volume(data_dir, size_mib)
    volume.attach()
    try:
        yield volume
    finally:
        volume.detach()


@pytest.mark.parametrize("option", ["defaults", "nodev", "noexec"])
def test_a_filesystem_that_reflinks_is_used_unless_jails_cannot_work_on_it(tmp_path, option):
    with mounted(tmp_path / "data", "xfs", 1024, option) as data, attached(data) as volume:
        assert volume.image.exists() == (option != "defaults")
        assert not os.statvfs(volume.root).f_flag & (os.ST_NODEV | os.ST_NOEXEC)


def test_zfs_gets_an_image_although_it_clones_an_empty_file(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "filesystem_magic", lambda _: ZFS)
    with mounted(tmp_path / "data", "xfs", 1024) as data, attached(data) as volume:
        space = Space(volume, 256)
        space.open()
        assert volume.root.is_mount() and not (volume.root / PLUG).exists()
        with filled(data, 100):
            assert space.ready_mib() == space.free_mib() == 100


def allocated_mib(volume):
    return volume.image.stat().st_blocks // 2048


def test_a_full_host_takes_no_block_that_the_store_calls_free(tmp_path):
    piece, accepted = os.urandom(MIB), []
    with mounted(tmp_path / "data", "ext4", 700) as data:
        with attached(data, 20_000) as volume:
            space = Space(volume, 256)
            space.open()
            ready_mib = space.ready_mib()
            assert 100 < ready_mib == space.free_mib() < 500
            with filled(data, 0), open(volume.root / "file", "wb", buffering=0) as file:
                with pytest.raises(OSError) as refusal:
                    while size := file.write(piece):
                        accepted.append(size)
                assert refusal.value.errno == errno.ENOSPC
                assert space.ready_mib() <= 2
                os.fsync(file.fileno())
        with attached(data) as volume, open(volume.root / "file", "rb") as file:
            assert sum(accepted) > ready_mib // 2 * MIB  # XFS may count its last blocks twice.
            assert all(file.read(size) == piece[:size] for size in accepted)


def test_a_large_store_keeps_as_little_ready_as_it_is_asked_to(tmp_path):
    with mounted(tmp_path / "data", "ext4", 4000) as data, attached(data, 60_000) as volume:
        backing = Backing(volume.image, volume.root)
        backing.open(256 * MIB)
        assert 250 < backing.ready_bytes() // MIB < 260 and allocated_mib(volume) < 1500
        backing.adjust(1500 * MIB)
        assert backing.ready_bytes() // MIB > 1490
        backing.adjust(256 * MIB)
        assert 250 < backing.ready_bytes() // MIB < 260 and allocated_mib(volume) < 1500


async def test_space_is_set_aside_as_it_is_needed_and_given_back(tmp_path):
    with attached(tmp_path, 20_000) as volume:
        space = Space(volume, 256)
        await asyncio.to_thread(space.open)
        at_first = allocated_mib(volume)
        assert space.line_mib < space.ready_mib() < at_first < 3000
        async with space.taking(4500):
            assert allocated_mib(volume) > space.ready_mib() > 4500
        await space.replenish()
        assert allocated_mib(volume) < at_first + 64

        # A crash leaves the plug, and a backup of that leaves the image sparse.
        syscalls.trim(volume.root)
        eventually(lambda: allocated_mib(volume) < 200)
        space = Space(volume, 256)
        space.open()
        assert allocated_mib(volume) > space.ready_mib() > space.line_mib

        space.close()
        assert not any(volume.root.iterdir())
    assert allocated_mib(volume) < 200
