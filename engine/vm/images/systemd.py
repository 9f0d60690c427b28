"""The settings for a guest's systemd.

They go into /run, so they apply to any image, and none of them is written to its disk.
"""

from pathlib import Path

from engine.egress import guest_trust

_UNITS = "systemd/system"
_OWN_UNITS = "systemd/system.control"  # Outranks /etc, where a user could mask them.

# Stopping another unit never stops envd. Services wait until the host has set the clock and
# identity.
_ENVD = """[Unit]
Description=The sandbox's daemon
DefaultDependencies=no
IgnoreOnIsolate=yes
RefuseManualStop=yes
StartLimitIntervalSec=0
Before=basic.target

[Service]
ExecStart=/.runtime/bin/run-envd
ExecStartPost=/.runtime/bin/sh -c 'until [ -e /run/envd/introduced ]; do sleep 0.1; done'
Environment=PATH=/.runtime/bin
TimeoutStartSec=infinity
Restart=always
Slice=-.slice
CPUWeight=2000
MemoryMin=32M
OOMPolicy=continue
TasksMax=infinity
LimitNOFILE=65536
KeyringMode=inherit
StandardOutput=null
StandardError=null
"""
_TARGET = """[Unit]
Description=Sandbox
DefaultDependencies=no
AllowIsolate=yes
Wants=envd.service default.target
"""
_VARIABLES = " ".join(f"{name}={value}" for name, value in guest_trust.VARIABLES.items())

FILES = {
    f"{_OWN_UNITS}/envd.service": _ENVD,
    f"{_OWN_UNITS}/sandbox.target": _TARGET,
    "systemd/system.conf.d/sandbox.conf": f"[Manager]\nDefaultEnvironment={_VARIABLES}\n",
    # journalctl reads /var only for the current machine id, and each sandbox gets a new one.
    "systemd/journald.conf.d/sandbox.conf": "[Journal]\nStorage=volatile\nRuntimeMaxUse=8M\n",
    # envd/journal.py kills journald. Compiling its filters would take most of each restart.
    f"{_UNITS}/systemd-journald.service.d/quick.conf": (
        "[Service]\nSuccessExitStatus=SIGKILL\nSystemCallFilter=\nRestrictAddressFamilies=\n"
        "SystemCallArchitectures=\nRestrictNamespaces=no\nRestrictRealtime=no\n"
        "RestrictSUIDSGID=no\nMemoryDenyWriteExecute=no\nLockPersonality=no\nProtectClock=no\n"
    ),
    # The watchdog keep-alives of systemd's own services would wake an idle guest.
    f"{_UNITS}/systemd-.service.d/sandbox.conf": "[Service]\nWatchdogSec=0\n",
    # Only a reset ends the VMM. A halted guest would seem to run until its timeout.
    **{
        f"{_UNITS}/systemd-{name}.service": (
            "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target umount.target final.target\n"
            "After=shutdown.target umount.target final.target\nSuccessAction=reboot-force\n"
        )
        for name in ("halt", "poweroff")
    },
    # /tmp stays on the disk, with what a template put there.
    "tmpfiles.d/tmp.conf": "d /tmp 1777 root root -\nd /var/tmp 1777 root root -\n",
}

_MASKED_UNITS = (
    # Upkeep, of no use to a sandbox.
    *("apt-daily.timer", "apt-daily-upgrade.timer", "dnf-makecache.timer", "dpkg-db-backup.timer"),
    *("e2scrub_all.timer", "e2scrub_reap.service", "fstrim.timer", "man-db.timer"),
    *("motd-news.timer", "systemd-tmpfiles-clean.timer"),
    # Units whose work the server or our init does, or that would wait for ever.
    *("systemd-timesyncd.service", "systemd-random-seed.service", "systemd-firstboot.service"),
    *("systemd-machine-id-commit.service", "systemd-networkd-wait-online.service", "tmp.mount"),
    *("systemd-journal-flush.service", "systemd-pstore.service", "getty.target"),
    *("kmod-static-nodes.service", "systemd-tmpfiles-setup-dev-early.service"),
    *("systemd-tmpfiles-setup-dev.service", "systemd-remount-fs.service", "run-lock.mount"),
)
# Each would cost a boot some time. They start when something asks for them.
_ON_DEMAND = {
    "multi-user.target": ("dbus.service", "systemd-logind.service"),
    "sysinit.target": (
        *("dev-hugepages.mount", "sys-fs-fuse-connections.mount", "sys-kernel-config.mount"),
        *("sys-kernel-debug.mount", "sys-kernel-tracing.mount", "systemd-binfmt.service"),
        "proc-sys-fs-binfmt_misc.automount",
        # Packages do this work as they are installed.
        *("ldconfig.service", "systemd-journal-catalog-update.service"),
        *("systemd-sysusers.service", "systemd-update-done.service"),
    ),
}
# For hardware and kernel arguments that a guest does not have.
_MASKED_GENERATORS = (
    *("bless-boot", "cryptsetup", "debug", "getty", "gpt-auto", "hibernate-resume", "import"),
    *("integritysetup", "run", "ssh", "system-update", "tpm2", "veritysetup"),
)
_MASKED = (
    *(f"{_UNITS}/{name}" for name in _MASKED_UNITS),
    *(f"{_UNITS}/{target}.wants/{name}" for target in _ON_DEMAND for name in _ON_DEMAND[target]),
    *(f"systemd/system-generators/systemd-{name}-generator" for name in _MASKED_GENERATORS),
)
LINKS = dict.fromkeys(_MASKED, "/dev/null") | {
    # The slices of services, logins and podman's containers. init.sh writes the linked file to suit
    # the guest's size.
    f"{_UNITS}/{name}.slice.d/memory-limit.conf": "/run/systemd/memory-limit.conf"
    for name in ("system", "user", "machine")
}


def write_settings(run: Path) -> None:
    for name in (*FILES, *LINKS):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (run / name).write_text(text)
    for name, target in LINKS.items():
        (run / name).symlink_to(target)
