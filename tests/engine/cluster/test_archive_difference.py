import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.cluster.archive.difference import Difference, compress, decompress
from engine.store import files
from engine.store.seals import WINDOW, SealedFile, check_file, seal_file
from tests.support.archive import noise, overwrite

sizes = st.integers(0, 4 * WINDOW) | st.sampled_from([WINDOW, 3 * WINDOW, 40 * WINDOW])
writes = st.lists(
    st.tuples(st.integers(0, 4 * WINDOW), st.integers(1, 2 * WINDOW), st.booleans()), max_size=4
)


def sealed(path, content):
    path.write_bytes(content)
    return SealedFile(path, seal_file(path))


def edited(content, size, changes):
    model = bytearray(content.ljust(size, b"\0"))
    for offset, length, is_zeros in changes:
        model[offset : offset + length] = bytes(length) if is_zeros else noise(length, offset)
    return bytes(model[:size].ljust(size, b"\0"))


def rebuild(difference, source, target):
    difference.prepare(target)
    for segment in reversed(range(difference.segments)):
        difference.unpack(target, segment, difference.pack(source, segment))
    return difference.finish(target, 0o444)


@settings(max_examples=60)
@given(st.booleans(), sizes, writes, st.none() | sizes, writes)
def test_a_file_is_rebuilt_from_any_base(has_base, old_size, old_writes, size, new_writes):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        old = edited(b"", old_size, old_writes)
        new = edited(old, old_size if size is None else size, new_writes)
        base, file = sealed(Path(name, "old"), old), sealed(Path(name, "new"), new)
        target = Path(name, "copy")
        seal = rebuild(Difference(file.seal, base if has_base else None), file.path, target)
        assert target.read_bytes() == new
        assert check_file(target, file.seal) == seal


@settings(max_examples=60)
@given(st.binary(max_size=100), st.integers(0, 5000), st.integers(0, 100), st.booleans())
def test_a_changed_segment_is_refused_or_gives_the_same_file(junk, at, cut, inside):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        old = noise(WINDOW)
        new = edited(old, WINDOW, [(4096, 10, False)])
        file, target = sealed(Path(name, "new"), new), Path(name, "copy")
        difference = Difference(file.seal, sealed(Path(name, "old"), old))
        packed = difference.pack(file.path, 0)
        plain = decompress(packed, WINDOW) if inside else packed
        plain = plain[:at] + junk + plain[at + cut :]
        difference.prepare(target)
        try:
            difference.unpack(target, 0, compress(plain) if inside else plain)
        except ValueError:
            assert target.read_bytes() == bytes(WINDOW)
        else:
            assert target.read_bytes() == new


def test_a_file_of_several_segments_is_rebuilt(tmp_path):
    file = sealed(tmp_path / "new", noise(33 * WINDOW + 5))
    difference = Difference(file.seal, None)
    rebuild(difference, file.path, tmp_path / "copy")
    assert difference.segments == 2
    assert (tmp_path / "copy").read_bytes() == file.path.read_bytes()


def test_local_rot_is_never_packed_nor_relied_on(tmp_path):
    new = edited(noise(WINDOW), WINDOW, [(0, 10, True)])
    file, base = sealed(tmp_path / "new", new), sealed(tmp_path / "old", noise(WINDOW))
    difference = Difference(file.seal, base)
    overwrite(base.path, new)
    packed = difference.pack(file.path, 0)
    overwrite(base.path, noise(WINDOW))
    files.make_empty(tmp_path / "copy", WINDOW)
    difference.unpack(tmp_path / "copy", 0, packed)
    assert (tmp_path / "copy").read_bytes() == new
    overwrite(file.path, noise(WINDOW, 1))
    with pytest.raises(ValueError, match="was altered"):
        difference.pack(file.path, 0)


def test_decompression_is_bounded():
    with pytest.raises(ValueError, match="too large"):
        decompress(compress(bytes(2**24)), 2**20)
