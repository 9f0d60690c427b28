"""scripts/setup and the Makefile, on imitations of other systems."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import host_assets
from tests.support.assets import REPOSITORY


def stub(directory, name, script):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)


def set_up(tmp_path, system, version, python):
    """Return what the script said, and whether it went on to install packages."""
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup", "requirements.lock", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, tmp_path / name)
    (tmp_path / "os-release").write_text(f"ID={system}\n" + (version and f'VERSION_ID="{version}"'))
    pretend = f"import sys; sys.version_info = {python}; exec(sys.argv[1])"
    stub(
        tmp_path,
        "python3",
        f'[ "$1" = -c ] && exec {sys.executable} -c "{pretend}" "$2"\n'
        f"echo Python {python[0]}.{python[1]}",
    )
    stub(tmp_path, "dpkg-query", "exit 1")
    stub(tmp_path, "apt-get", "touch installing; exit 1")
    script = "mount --bind os-release /etc/os-release && exec scripts/setup"
    result = subprocess.run(
        ["unshare", "--mount", "--net", "sh", "-c", script],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode
    return result.stderr, (tmp_path / "installing").exists()


@pytest.mark.parametrize(
    ("system", "version", "python", "culprit"),
    [
        ("ubuntu", "22.04", (3, 10), "ubuntu 22.04"),
        ("ubuntu", "22.04", (3, 12), "ubuntu 22.04"),
        ("ubuntu", "18.04", (3, 12), "ubuntu 18.04"),
        ("debian", "11", (3, 9), "debian 11"),
        ("linuxmint", "21.3", (3, 10), "Python 3.10"),
    ],
)
def test_an_old_system_is_refused_before_anything_is_installed(
    tmp_path, system, version, python, culprit
):
    said, installing = set_up(tmp_path, system, version, python)
    assert not installing
    assert culprit in said and "Debian 12, Ubuntu 24.04 or later" in said


@pytest.mark.parametrize(
    ("system", "version"),
    [("debian", "12"), ("debian", ""), ("ubuntu", "24.04"), ("ubuntu", "26.04"), ("pop", "24.04")],
)
def test_a_recent_system_gets_its_packages(tmp_path, system, version):
    said, installing = set_up(tmp_path, system, version, (3, 11))
    assert installing, said


def test_settings_survive_a_sudo_that_keeps_only_named_variables(tmp_path):
    """Runs Debian's sudo in a separate tree. A bare --preserve-env is dropped, as in sudo-rs."""
    names = "HOME http_proxy HTTPS_PROXY no_proxy PIP_INDEX_URL npm_config_registry SSL_CERT_FILE"
    names += " REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS E2B_COMPAT_DATA_DIR TEST_CACHE_DIR"
    settings = {name: f"/the s3cret of {name}" for name in names.split()}
    stub(tmp_path, "id", "echo 1234")
    environment = settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    plan = subprocess.check_output(
        ["make", "-n", "demo"], cwd=REPOSITORY, env=environment, text=True
    )
    assert "s3cret" not in plan  # Every user can read a command's arguments.
    arguments = shlex.split(next(line for line in plan.splitlines() if line.startswith("sudo ")))
    options = [each for each in arguments if each.startswith("--preserve-env=")]

    prepare = """
        mount -t tmpfs -o mode=755 tree "$2"; cd "$2"; cp -a "$1"/usr "$1"/etc "$1"/lib* .
        mkdir dev proc; mount -t proc proc proc; cp -a /dev/null dev; shift 2
        printf '%s\\n' root:x:0:0::/root: user:x:1234:1234::/: > etc/passwd
        echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > etc/sudoers
        printf '%s required pam_permit.so\\n' auth account session > etc/pam.d/sudo
        exec chroot --userspec=1234:1234 . "$@"
    """
    (tmp_path / "tree").mkdir()
    command = ["unshare", "--mount", "--net", "sh", "-ec", prepare, "sh", host_assets.fetch()]
    command += [tmp_path / "tree", "/usr/bin/sudo", *options, "/usr/bin/busybox", "env"]
    printed = subprocess.check_output(command, env=environment, text=True)
    seen = dict(line.split("=", 1) for line in printed.splitlines())
    assert seen["USER"] == "root" and seen.items() >= settings.items()
