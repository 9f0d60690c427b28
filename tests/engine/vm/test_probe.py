"""How the KVM probe judges and caches its trial boot. A script stands in for QEMU."""

import os

import pytest

from engine.host import hardware
from engine.host.architecture import _TABLE
from engine.vm.drivers import probe
from engine.vm.images.cache import content_key

BOOTS, FAILS, HANGS = "echo guest-kernel-booted", "echo busy >&2", "exec sleep 600"


@pytest.fixture
def problem_with(tmp_path, monkeypatch):
    qemu, real_open = tmp_path / "qemu", os.open
    (tmp_path / "kernel").touch()
    monkeypatch.setattr(probe, "locate_qemu", lambda: str(qemu))
    monkeypatch.setattr(
        os,
        "open",
        lambda path, *rest, **more: real_open(
            os.devnull if path == "/dev/kvm" else path, *rest, **more
        ),
    )

    def problem_with(script):
        monkeypatch.setattr(probe, "_BOOT_TIMEOUT_S", 0.1 if script == HANGS else 60)
        qemu.write_text(f"#!/bin/sh\n{script}\n")
        qemu.chmod(0o755)
        return probe.kvm_problem(tmp_path / "cache", tmp_path / "kernel", tmp_path / "kernel")

    return problem_with


@pytest.mark.parametrize(("script", "words"), [(FAILS, "(busy)"), (HANGS, "did not boot")])
def test_a_failure_is_tried_again_and_a_success_is_remembered(problem_with, script, words):
    assert words in problem_with(script)
    assert problem_with(BOOTS) is None
    assert problem_with(script) is None


def test_a_failure_that_an_older_release_cached_is_ignored(problem_with, tmp_path):
    old = tmp_path / "cache/kvm-probe" / content_key(os.uname().release, hardware.cpu_model(), "0")
    old.mkdir(parents=True)
    (old / "problem").write_text("a guest did not boot on KVM within 10 s")
    assert "(busy)" in problem_with(FAILS)
    assert problem_with(BOOTS) is None


@pytest.mark.parametrize("gic", [2, 3])
def test_an_arm_host_passes_with_either_interrupt_controller(problem_with, monkeypatch, gic):
    monkeypatch.setattr(probe, "architecture", lambda: _TABLE["aarch64"])
    assert problem_with(f'echo "$@" | grep -Eq "gic-version=({gic}|host|max) " && {BOOTS}') is None
