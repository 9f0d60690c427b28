import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.host.syscalls import punch_hole
from engine.host.volume import Volume
from engine.store import files, seals
from engine.store.extents import read_extents
from engine.store.seals import WINDOW, SealedFile, check_file, seal_file

PAGE, SIZE = 4096, 16 * WINDOW


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    volume = Volume(tmp_path_factory.mktemp("volume"), 512)
    volume.attach()
    assert volume.root.is_mount()
    yield volume.root
    volume.detach()


@pytest.fixture(scope="module", params=["xfs", "tmpfs"])
def root(request, tmp_path_factory):
    """A directory on XFS, or on tmpfs, which can neither clone files nor map their extents."""
    if request.param == "xfs":
        yield request.getfixturevalue("xfs")
        return
    directory = tmp_path_factory.mktemp("tmpfs")
    subprocess.run(["mount", "-t", "tmpfs", "test", directory], check=True)
    yield directory
    subprocess.run(["umount", directory], check=True)


changes = st.tuples(
    st.integers(0, SIZE // PAGE - 1), st.integers(1, 100), st.sampled_from([None, 0, 1, 2])
)


@settings(max_examples=30)
@given(st.lists(st.lists(changes, max_size=6), min_size=1, max_size=4))
def test_each_generation_has_the_content_and_hashes_of_a_plain_copy(root, generations):
    with tempfile.TemporaryDirectory(dir=root) as name:
        model, parent = bytearray(SIZE), None
        for number, generation in enumerate(generations):
            path = Path(name, str(number))
            files.clone(parent.path, path) if parent else files.make_empty(path, SIZE)
            with path.open("r+b", buffering=0) as file:
                for page, pages, byte in generation:
                    start, end = page * PAGE, min(SIZE, (page + pages) * PAGE)
                    model[start:end] = bytes([byte or 0]) * (end - start)
                    if byte is None:
                        punch_hole(file.fileno(), start, end - start)
                    else:
                        files.write_at(file.fileno(), model[start:end], start)
            parent = SealedFile(path, seal_file(path, parent))
            assert path.read_bytes() == model
            copy = Path(name, f"{number}.copy")
            copy.write_bytes(model)
            assert check_file(copy, parent.seal).hashes == parent.seal.hashes


def test_only_changed_windows_are_read_and_fragments_stay_bounded(xfs, monkeypatch):
    path, windows, draw = xfs / "0", 64, random.Random(1)
    path.write_bytes(draw.randbytes(windows * WINDOW))
    parent, hashed, digest = SealedFile(path, seal_file(path)), [], seals._digest
    monkeypatch.setattr(seals, "_digest", lambda data: hashed.append(1) or digest(data))
    for generation in range(1, 40):
        path = xfs / str(generation)
        files.clone(parent.path, xfs / "running")
        with (xfs / "running").open("r+b", buffering=0) as file:
            for _ in range(10):
                files.write_at(file.fileno(), b"x", draw.randrange(windows * WINDOW))
        files.clone(xfs / "running", path)
        (xfs / "running").unlink()
        hashed.clear()
        parent = SealedFile(path, seal_file(path, parent))
        assert 1 <= len(hashed) <= 10
    with path.open("rb") as file:
        assert len(read_extents(file.fileno())) <= 2 * windows


def test_damage_is_named(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"a" * 1000)
    seal = seal_file(path)
    assert check_file(Path(shutil.copy(path, tmp_path / "backup")), seal).hashes == seal.hashes
    path.write_bytes(b"a" * 999 + b"b")
    with pytest.raises(ValueError, match="was altered"):
        check_file(path, seal)
    os.truncate(path, 10)
    with pytest.raises(ValueError, match="10 bytes instead of 1000"):
        check_file(path, seal)
    path.unlink()
    with pytest.raises(ValueError, match="missing"):
        check_file(path, seal)
