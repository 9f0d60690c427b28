"""Hostile archives are unpacked in a VM, and must not change a sentinel file on the host."""

import gzip
import tarfile

import pytest

from tests.support.builds import copy_archive
from tests.support.registry import archive, busybox_layer, entry, symlink

# One VM serves them all: the build's own builder is run on each.
ATTEMPT = """
for name in {names}; do
    echo '{{"type": "Copy", "source": ".", "destination": "/out", "owner": "", "mode": null, "user": "root", "workdir": ""}}' |
        cat - /target/$name | /.runtime/bin/builder | sed "s/^/$name /"; echo
done
echo sentinel $(cat {sentinel}) $(stat -c %h {sentinel}) $(ls {outside}); exit 1
"""


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "sentinel").write_text("unchanged")
    yield tmp_path
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [
        ("sentinel", "unchanged")
    ]


def hostile_archives(outside):
    """Map a name to an archive and its expected error, or None if it unpacks harmlessly."""
    sentinel = str(outside / "sentinel")
    sparse = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2**50)}
    good = archive(entry("a", b"a"), entry("b", b"b"))
    long_header = entry("x", kind=tarfile.XHDTYPE, size=2**32)[0].tobuf(tarfile.GNU_FORMAT)
    return {
        "parent": (archive(entry(f"../..{sentinel}", b"x")), "leads out of the archive"),
        "absolute": (archive(entry(sentinel, b"x")), None),
        "symlink": (
            archive(entry(f"{outside}/a"), symlink("l", str(outside)), entry("l/sentinel", b"x")),
            None,
        ),
        "hardlink": (
            archive(entry("l", kind=tarfile.LNKTYPE, linkname=sentinel)),
            "a file outside the archive",
        ),
        "whiteout": (
            archive(entry(f"{outside}/a"), symlink("w", str(outside)), entry("w/.wh.sentinel")),
            None,
        ),
        "device": (archive(entry("d", kind=tarfile.BLKTYPE, devmajor=254)), "is a device"),
        "sparse": (archive(entry("s", pax_headers=sparse)), "over the limit of 24 GiB"),
        "bomb": (gzip.compress(archive(entry("z", size=2**40)) + bytes(2**24)), "over the limit"),
        "padding": (gzip.compress(good + bytes(2**24)), "goes on after its end"),
        "looping": (archive(entry("a"), entry("n", pax_headers={"size": "-512"})), "damaged"),
        "header": (long_header + bytes(4096), "damaged"),
        "garbled": (good[:1024] + b"garbage" + good[1031:], "damaged"),
        "deep": (archive(entry("d/" * 200 + "f")), "levels deep"),
    }


def test_no_archive_leaves_its_directory_or_its_limits(server, outside):
    hostile = hostile_archives(outside)
    bundle = archive(*(entry(name, content) for name, (content, _) in hostile.items()))
    # The guest has the same sentinel. What lands under /out is inside the destination.
    script = f"mkdir -p {outside}; echo unchanged > {outside}/sentinel\n" + ATTEMPT.format(
        names=" ".join(hostile), sentinel=outside / "sentinel", outside=outside
    )
    status = copy_archive(server, bundle, then=[{"type": "RUN", "args": [script, "root"]}])
    said = dict(each["message"].partition(" ")[::2] for each in status["logEntries"])
    for name, (_, cause) in hostile.items():
        assert (cause or '"error":null') in said[name], name
    assert said["sentinel"] == "unchanged 1 sentinel"


def test_a_damaged_upload_fails_its_step(server):
    reason = copy_archive(server, busybox_layer()[:500_000])["reason"]
    assert reason["step"] == "1"
    assert reason["message"].startswith("failed to copy '.': the archive is damaged")
