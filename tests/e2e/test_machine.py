"""The Linux machine that a sandbox of `base` is."""

import contextlib

import pytest
from e2b import CommandExitException, Sandbox, TimeoutException

from tests.support import assets
from tests.support.guest import sh, succeeds
from tests.support.waiting import eventually
from tests.support.wheels import wheel

# From E2B's provisioning and its base Dockerfile, and from the Docker images under that: python,
# and buildpack-deps with its scm and curl variants. Debian 13's names, and no chrony.
E2B_PACKAGES = """
    systemd systemd-sysv openssh-server sudo socat curl ca-certificates fuse3 iptables git nfs-common
    less nftables iputils-ping jq iproute2
    build-essential util-linux libbluetooth-dev tk-dev uuid-dev gh
    gnupg netbase sq wget mercurial openssh-client subversion procps tzdata
    autoconf automake bzip2 default-libmysqlclient-dev dpkg-dev file g++ gcc imagemagick libbz2-dev
    libc6-dev libcurl4-openssl-dev libdb-dev libevent-dev libffi-dev libgdbm-dev libglib2.0-dev
    libgmp-dev libjpeg-dev libkrb5-dev liblzma-dev libmagickcore-dev libmagickwand-dev
    libmaxminddb-dev libncurses-dev libpng-dev libpq-dev libreadline-dev libsqlite3-dev libssl-dev
    libtool libwebp-dev libxml2-dev libxslt1-dev libyaml-dev make patch unzip xz-utils zlib1g-dev
"""
SERVED_KEY = "ssh-keyscan -T 120 -t ed25519 localhost | grep -o 'AAAA.*'"


def test_base_has_what_e2bs_has(server, sandbox):
    installed = sh(sandbox, "dpkg-query -W -f '${Package} '").split()
    assert not set(E2B_PACKAGES.split()) - set(installed)
    sh(sandbox, "type node npm yarn python pip rg && pkg-config --exists openssl libxml-2.0")
    template = server.get("/templates/base")
    assert sandbox.files.read("/.e2b").split() == [
        f"ENV_ID={template['templateID']}",
        f"TEMPLATE_ID={template['templateID']}",
        f"BUILD_ID={template['buildID']}",
    ]


def test_the_shell_variable_is_set_and_old_time_zone_names_resolve(sandbox):
    zone = "import zoneinfo; print(zoneinfo.ZoneInfo('US/Eastern'))"
    assert sh(
        sandbox, f'printenv SHELL; TZ=Asia/Calcutta date +%z; python -c "{zone}"'
    ).split() == [*("/bin/bash", "+0530", "US/Eastern")]


def test_fuse_and_firewalls_work(sandbox):
    options = "fd=3,rootmode=40000,user_id=1000,group_id=1000,allow_other"
    sh(
        sandbox,
        f"mkdir m; sudo sh -c 'mount --no-canonicalize -nit fuse -o {options} x /home/user/m 3<> /dev/fuse'",
    )
    sh(sandbox, "grep ' /home/user/m ' /etc/mtab && fusermount3 -u m")
    assert not succeeds(sandbox, "grep ' /home/user/m ' /etc/mtab")
    rules = "iptables -A OUTPUT -p tcp --dport 9 -j REJECT && nft list ruleset"
    assert "dport 9" in sh(sandbox, rules, user="root")


@pytest.mark.soak
def test_pip_replaces_every_package_that_debian_installed(sandbox):
    listing = "import importlib.metadata as m; print(*{each.name for each in m.distributions()})"
    names = sorted(sh(sandbox, f'python -c "{listing}"').split())
    assert {"pip", "wheel", "packaging", "setuptools"} <= set(names)
    pip = assets.newest_pip()
    sandbox.files.write(pip.name, pip.read_bytes())
    sh(sandbox, f"pip install --no-compile --no-index ./{pip.name} && test -x /usr/local/bin/pip")
    for name in names:
        sandbox.files.write(
            f"wheels/{name.replace('-', '_')}-999-py3-none-any.whl", wheel(name, 999)
        )
    sh(sandbox, f"pip install --no-index --find-links wheels --upgrade {' '.join(names)}")
    versions = f"import importlib.metadata as m; print(*set(map(m.version, {names})))"
    assert sh(sandbox, f'python -c "{versions}"') == "999"


def test_sshd_is_private_and_each_sandbox_has_its_own_key(server, sandbox):
    def key_of(each):
        return each.files.read("/etc/ssh/ssh_host_ed25519_key.pub").split()[1]

    assert sh(sandbox, "ss -Hltun | awk '{ print $5 }' | sort").split() == [
        *("0.0.0.0:49983", "127.0.0.1:22", "[::1]:22")
    ]
    own = key_of(sandbox)
    sh(
        sandbox,
        "mkdir .ssh; ssh-keygen -qN '' -t ed25519 -f .ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys",
    )
    assert sh(sandbox, "ssh -o StrictHostKeyChecking=no localhost whoami") == "user"
    assert own in sandbox.files.read(".ssh/known_hosts")
    assert not succeeds(sandbox, "cat /etc/ssh/ssh_host_ed25519_key")
    assert server.request("GET", "/", host=f"22-{sandbox.sandbox_id}").status_code == 502

    (fork,) = sandbox.fork(timeout=600)  # Of a running sshd.
    eventually(lambda: sh(fork, f"{SERVED_KEY}; :") == key_of(fork), 120)
    assert len({own, key_of(fork), key_of(Sandbox.create())}) == 3
    sandbox.pause()
    assert key_of(sandbox.connect()) == own


def test_nothing_fails_or_ticks_and_user_can_ask_systemd(sandbox):
    assert (
        sh(sandbox, "systemctl is-system-running; systemctl list-timers --no-legend") == "running"
    )
    assert sh(sandbox, "systemctl show -P WatchdogUSec systemd-journald") == "0"
    sh(sandbox, "logger heard")
    eventually(lambda: "heard" in sh(sandbox, "journalctl -b -o cat"))


def test_envd_outlives_whatever_is_stopped_or_killed(sandbox):
    def answers():
        with contextlib.suppress(TimeoutException):
            return sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id

    job = sandbox.commands.run("sleep 999", background=True, timeout=0)
    with pytest.raises(CommandExitException, match="refused"):
        sh(sandbox, "systemctl stop envd", user="root")
    stops = "systemctl mask envd; systemctl stop '*.service' '*.socket'; systemctl isolate rescue"
    sh(sandbox, f"{stops}; systemctl daemon-reload", user="root")
    assert [each.pid for each in sandbox.commands.list()] == [job.pid]
    with contextlib.suppress(TimeoutException):
        sh(sandbox, "kill -9 -1", user="root")
    eventually(answers, 120)


def test_a_greedy_service_cannot_starve_envd(sandbox):
    limits = "cd /sys/fs/cgroup; cat envd.service/{cpu.weight,memory.min} system.slice/cpu.weight"
    assert sh(sandbox, limits).split() == ["2000", str(32 * 2**20), "100"]
    spin = "for n in 1 2; do while :; do :; done & done; wait"
    sh(sandbox, f"systemd-run sh -c '{spin}'; systemd-run dd if=/dev/zero bs=440M", user="root")
    while not succeeds(sandbox, "grep 'oom_kill [1-9]' /sys/fs/cgroup/system.slice/memory.events"):
        sandbox.files.write("alive", "yes")
    assert sh(sandbox, "cat /sys/fs/cgroup/system.slice/memory.events.local").count("oom 0") == 0


@pytest.mark.parametrize("command", ["reboot", "poweroff"])
def test_a_shutdown_from_inside_ends_the_sandbox(server, sandbox, command):
    with contextlib.suppress(TimeoutException, CommandExitException):
        sh(sandbox, f"sudo {command}")
    eventually(lambda: not server.listed(), 240)
    assert "was lost" in server.get(f"/sandboxes/{sandbox.sandbox_id}")["message"]
