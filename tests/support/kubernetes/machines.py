"""Machines made of namespaces, on a bridge in this process's own network namespace."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

from tests.support.waiting import eventually

HUB, BRIDGE = "10.77.0.1", "lab"
GROUP = "e2b-compat-lab-"
# The kubelet insists on three of the kernel's settings. It gets copies, and the real ones stay.
# The last line ends the machine when its owner does, however that ends.
BOOT = """
hostname "$0"
mount --bind lib /var/lib
mount --bind log /var/log
mount -t sysfs none sys
for each in class devices; do mount --bind sys/$each /sys/$each; done
for each in /run /tmp /sys/fs/cgroup; do mount -t tmpfs none $each; done
{cgroups}
for each in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=$(mktemp -p /run)
    echo ${{each#*=}} > $copy
    mount --bind $copy /proc/sys/${{each%=*}}
done
mount --make-rshared /
echo up
cat
exit
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
    return result.stdout


def ip(words):
    return run("ip", *words.split())


def hierarchies():
    """Yield each cgroup hierarchy's mount point, how to mount it, and where to make groups."""
    own = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount, kind, options, *_ = line.split()
        if kind == "cgroup2":  # Only a group with no processes can share out its controllers.
            yield Path(mount), "cgroup2", Path(mount)
        elif kind == "cgroup":
            names, group = next(each[1:] for each in own if f",{each[1]}," in f"{options},")
            how = f"none,{names}" if names.startswith("name=") else names
            yield Path(mount), f"cgroup -o {how}", Path(mount + group)


def remove_group(top):
    def removed():
        for directory, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(directory)
        return not top.exists()

    eventually(removed, timeout=60)


def remove_abandoned_groups():
    """A run that was killed outright leaves no process or mount, but cannot remove its cgroups."""
    for _, _, place in hierarchies():
        for group in place.glob(f"{GROUP}*"):
            if not Path("/proc", group.name.removeprefix(GROUP).split("-")[0]).exists():
                remove_group(group)


class Machine:
    """Its /var/lib and /var/log are in `home`, and last from one boot to the next."""

    def __init__(self, home, number, environment):
        self.home, self.name, self.environment = home, home.name, environment
        self.address, self.cable = f"10.77.0.1{number}", f"{BRIDGE}{number}"
        self.number, self.power, self.processes = number, None, []
        name = f"{GROUP}{os.getpid()}-{self.name}"
        self.groups = [place / name for _, _, place in hierarchies()]
        for directory in ("lib", "log", "sys"):
            (home / directory).mkdir(parents=True)

    def boot(self):
        for group in self.groups:
            group.mkdir()
            if (group / "cgroup.clone_children").exists() and (group / "cpuset.cpus").exists():
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((group.parent / name).read_text())
                (group / "cgroup.clone_children").write_text("1")
        mounts = [f"mkdir -p {at}; mount -t {how} none {at}" for at, how, _ in hierarchies()]
        spaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc"]
        script = ["bash", "-ec", BOOT.format(cgroups="\n".join(mounts)), self.name]
        self.power = subprocess.Popen(
            [*joining(self.groups), "unshare", *spaces, "--kill-child", *script],
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.power.stdout.readline() == b"up\n"
        self.init = child_of(self.power)
        # On cgroup v2, the kubelet can use the machine's root group only once that is empty.
        for group in self.groups:
            (group / "system").mkdir()
            for pid in (group / "cgroup.procs").read_text().split():
                (group / "system/cgroup.procs").write_text(pid)
        card = f"eth0 address 02:00:00:00:00:0{self.number} netns {self.init}"
        ip(f"link add {self.cable} up master {BRIDGE} type veth peer {card}")
        network = ["link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up"]
        network += [f"route add default via {HUB}"]
        self.run("ip", "-batch", "-", input="\n".join(network))

    def inside(self, *command):
        entering = ["nsenter", f"--target={self.init}", "--all", f"--wdns={self.home}"]
        return [*joining(group / "system" for group in self.groups), *entering, *map(str, command)]

    def run(self, *command, **options):
        return run(*self.inside(*command), env=self.environment, **options)

    def start(self, program, *arguments):
        with (self.home / f"{program}.log").open("ab") as log:
            self.processes.append(
                subprocess.Popen(
                    self.inside(program, *arguments),
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )
        return self.processes[-1]

    def pids(self, pattern):
        """Return the processes of the cgroups that match, as this process numbers them."""
        found = set()
        for group in self.groups:
            with contextlib.suppress(OSError):  # A group may go meanwhile.
                for members in group.glob(f"{pattern}/cgroup.procs"):
                    found.update(map(int, members.read_text().split()))
        return found

    def set_cable(self, state):
        ip(f"link set {self.cable} {state}")

    def kill(self):
        """Pull the plug. Its mounts and loop devices go with its last process."""
        if self.power:
            subprocess.run(["ip", "link", "del", self.cable], stderr=subprocess.DEVNULL)
            self.power.communicate()
            for process in self.processes:
                process.wait()
            self.power, self.processes = None, []
        for group in self.groups:
            remove_group(group)
        for image in self.home.glob("lib/*/store.img"):
            eventually(lambda image=image: not run("losetup", "--associated", image), timeout=120)


def joining(groups):
    moves = "".join(f"echo $$ > {shlex.quote(str(each))}/cgroup.procs; " for each in groups)
    return ["sh", "-ec", f'{moves}exec "$@"', "sh"]


def child_of(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def kill_started(process):
    """Kill a program that `Machine.start` returned, which is the child of an nsenter."""
    os.kill(child_of(process), signal.SIGKILL)
    process.wait()
