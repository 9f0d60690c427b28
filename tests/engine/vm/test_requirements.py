"""What `doctor` says of imitated hosts."""

import contextlib
import os
import subprocess
import types

import pytest

from engine.config import EngineConfig
from engine.vm import requirements
from engine.vm.images import debian
from tests.support.assets import CACHE

TIMER = "/sys/module/kvm/parameters/min_timer_period_us"
V2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate{} 0 0"


@pytest.fixture
def about(tmp_path, monkeypatch):
    """A function that returns `doctor`'s line about a subject, or None if it has none.

    The checks that would boot a guest or contact Debian's archive are stubbed out.
    """
    monkeypatch.setattr(requirements, "kvm_problem", lambda *_: None)
    monkeypatch.setattr(debian, "verify_suite", lambda: None)

    def about(what, files=None, data_dir=tmp_path, **config):
        monkeypatch.setattr(requirements, "_read", lambda path: (files or {}).get(path, ""))
        for level, subject, remedy in requirements.check_host(
            EngineConfig(data_dir, CACHE, **config)
        ):
            if subject.startswith(what):
                return f"{level} {subject}" + (remedy and f": {remedy}")
        return None

    return about


@pytest.fixture
def mount():
    """A function that mounts a tmpfs with the given number of GiB free."""
    with contextlib.ExitStack() as stack:

        def mount(directory, gib):
            directory.mkdir(exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", f"-osize={gib}g", "t", directory], check=True)
            stack.callback(subprocess.run, ["umount", directory], check=True)

        yield mount


def test_a_first_start_wants_room_for_its_images_and_the_reserve(about, mount, tmp_path):
    mount(tmp_path, 8)
    data = tmp_path / "not/yet"
    assert about("free space", data_dir=data) == (
        f"warning free space for {data} (found 8.0 GiB, wants 10.0 GiB for a first start and the "
        "reserve): free some, or use --data-dir"
    )
    assert about("free space", data_dir=data, store_reserve_mib=2048).startswith("ok")


@pytest.mark.parametrize("sign", ["store.img", "store/checkpoints"])
def test_a_directory_that_is_set_up_wants_only_the_reserve(about, mount, tmp_path, sign):
    mount(tmp_path, 5)
    (tmp_path / "store").mkdir()
    (tmp_path / sign).touch()
    assert about("free space").endswith("(found 5.0 GiB, wants 4.0 GiB for the reserve)")
    assert about("free space", store_reserve_mib=6000).startswith("warning")


@pytest.mark.parametrize(
    ("outside", "inside", "unbacked", "found"),
    [(1, 6, 50, 7), (50, 2, 1, 3), (1, 50, None, 1), (50, 1, None, 1)],
    ids=["host nearly full", "image nearly full", "sparse, host full", "sparse, image full"],
)
def test_a_mounted_stores_own_free_space_counts(
    about, mount, tmp_path, outside, inside, unbacked, found
):
    mount(tmp_path, outside)
    (tmp_path / "store.img").touch()
    mount(tmp_path / "store", inside)
    if unbacked:
        with (tmp_path / "store/unbacked").open("wb") as plug:
            plug.truncate(unbacked * 2**30)
    assert f"(found {found}.0 GiB, wants 4.0 GiB" in about("free space")


def test_favordynmods_is_advised_only_where_a_remount_helps(about, monkeypatch):
    def advice(mounts, release="6.1.0-40-amd64"):
        host = types.SimpleNamespace(release=release, machine=machine)
        monkeypatch.setattr(os, "uname", lambda: host)
        return about("cgroups' mount options", {"/proc/self/mounts": mounts})

    machine = os.uname().machine
    assert advice(V2.format("")).endswith("sudo mount -o remount,favordynmods /sys/fs/cgroup")
    assert advice(V2.format(",favordynmods")).startswith("ok")
    assert advice(V2.format(""), "5.15.0-100-generic") is None
    assert advice(V2.format("") + "\ncgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0") is None


def test_a_longer_timer_period_is_advised_where_kvm_has_one(about):
    line = about("KVM's shortest", {TIMER: "200"})
    assert line.startswith("warning") and "(found 200 us, wants 1000 us or more)" in line
    assert line.endswith("kvm.min_timer_period_us=1000")
    assert about("KVM's shortest", {TIMER: "1000"}).startswith("ok")
    assert about("KVM's shortest") is None


@pytest.mark.parametrize(
    ("what", "path", "content"),
    [
        ("SMT", "/sys/devices/system/cpu/smt/active", "1"),
        ("page merging", "/sys/kernel/mm/ksm/run", "1"),
        ("swap", "/proc/swaps", "Filename\n/swap.img"),
    ],
)
def test_a_switch_is_shown_as_it_is_and_as_it_should_be(about, what, path, content):
    assert about(what, {path: content}).startswith(f"warning {what} (found on, wants off): ")
    assert about(what) == f"ok {what} (found off, wants off)"


@pytest.mark.parametrize(("version", "level"), [("1.15.1", "warning"), ("1.16.0", "ok")])
def test_an_old_firecracker_is_a_warning(about, tmp_path, version, level):
    (tmp_path / "firecracker").write_text(f"#!/bin/sh\necho Firecracker v{version}\n")
    (tmp_path / "firecracker").chmod(0o755)
    line = about("Firecracker", firecracker_dir=tmp_path)
    assert line.startswith(f"{level} Firecracker (found {version}, wants 1.16 or later)")
