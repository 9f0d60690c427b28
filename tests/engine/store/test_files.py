import asyncio
import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.host.volume import Volume
from engine.records import Shape
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import DISK

WRITERS = 4


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def overlap_writers(monkeypatch):
    """Let no writer finish its draft until all have begun theirs."""
    barrier, fchmod = threading.Barrier(WRITERS, timeout=30), os.fchmod
    monkeypatch.setattr(os, "fchmod", lambda *arguments: (barrier.wait(), fchmod(*arguments)))


def test_a_file_that_zfs_cannot_clone_yet_is_copied(tmp_path, monkeypatch):
    content = b"start" + bytes(3 * 2**20) + b"end"
    (tmp_path / "fresh").write_bytes(content)
    monkeypatch.setattr(fcntl, "ioctl", failing(errno.EAGAIN))
    files.clone(tmp_path / "fresh", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content


def test_overlapping_writers_all_succeed_and_one_wins_whole(tmp_path, monkeypatch):
    overlap_writers(monkeypatch)
    contents = [bytes([number]) * 10_000 for number in range(WRITERS)]
    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(files.write_durably, WRITERS * [tmp_path / "file"], contents))
    assert (tmp_path / "file").read_bytes() in contents
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("step", ["fchown", "fchmod", "fsync", "rename"])
def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path, monkeypatch, step):
    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, step, failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space left"):
        files.write_durably(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


async def test_concurrent_loads_of_a_restored_checkpoint_all_succeed(tmp_path, monkeypatch, caplog):
    (tmp_path / "original/store").mkdir(parents=True)
    original = CheckpointStore(Volume(tmp_path / "original", None), b"key")
    with original.draft() as draft:
        (draft / DISK).write_bytes(b"disk" * 1024)
        await original.finish(draft, owner="team", shape=Shape(1, 128))
    shutil.copytree(tmp_path / "original", tmp_path / "restored", copy_function=shutil.copy)
    restored = CheckpointStore(Volume(tmp_path / "restored", None), b"key")
    overlap_writers(monkeypatch)
    loaded = await asyncio.gather(*(restored.load(draft.name, "team") for _ in range(WRITERS)))
    assert {each.id for each in loaded} == {draft.name} and not caplog.messages
    assert sorted(os.listdir(loaded[0].directory)) == sorted(os.listdir(draft))
