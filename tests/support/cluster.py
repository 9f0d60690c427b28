"""A cluster in network namespaces: PostgreSQL, a shared directory, two fronts and two nodes.

The test's own namespace is the hub. It has the fronts and the database, and routes between nodes.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from e2b_compat.client_file import ClientFile
from e2b_compat.server.launcher import children_of
from tests.support.assets import REPOSITORY
from tests.support.cluster_base import DATABASE, ClusterBase
from tests.support.postgres import Postgres
from tests.support.server import Server, free_port, has_ended
from tests.support.waiting import PATIENCE, accepts, eventually

NETWORK = "10.77"
HUB, NODE_PORT = f"{NETWORK}.0.1", 7443
LEASE_S = 10 * PATIENCE
_COMMAND = [sys.executable, "-B", "-m", "e2b_compat"]
_NO_RIGHTS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def make_programs_differ(server, directory):
    """Give a node its own build of Firecracker, so that each must fetch the other's and run it."""
    if "--firecracker-dir" in server.flags:
        place = server.flags.index("--firecracker-dir") + 1
        server.flags[place] = str(shutil.copytree(server.flags[place], directory))
        for program in directory.iterdir():
            program.write_bytes(program.read_bytes() + b"another build")


class Machine(contextlib.ExitStack):
    """A network namespace with a cable to the hub."""

    def __init__(self, number, network=NETWORK):
        super().__init__()
        self.cable, self.address = f"cable{network}.{number}", f"{network}.{number}.2"
        self.gateway = f"{network}.{number}.1"

    def __enter__(self):
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.enter_context(holder)
        ours = os.readlink("/proc/thread-self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours)
        self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        run(*f"ip link add {self.cable} up type veth peer eth0 netns {holder.pid}".split())
        self.callback(run, "ip", "link", "delete", self.cable)
        run("ip", "address", "add", f"{self.gateway}/30", "dev", self.cable)
        inside = f"""link set lo up\nlink set eth0 up\naddress add {self.address}/30 dev eth0
            route add default via {self.gateway}\n"""
        run(*self.enter, "ip", "-batch", "-", input=inside)
        return self

    def cut(self, what="iifname eth0"):
        """Silently drop the packets that arrive and match, as a broken switch would."""
        rules = (
            f"table ip cut {{ chain in {{ type filter hook input priority 0; {what} drop; }}; }}"
        )
        run(*self.enter, "nft", "-f", "-", input=rules)

    def mend(self):
        run(*self.enter, "nft", "-f", "-", input="table ip cut\ndelete table ip cut")


class Cluster(ClusterBase):
    """With `joining`, a stopped `Server`, the first node takes over its directory and domain."""

    nodes = ("n1", "n2")
    source = REPOSITORY  # The release that its processes start from.

    def __init__(self, home, ca_directory, *node_flags, joining=None, network=NETWORK):
        self.network, self.hub = network, f"{network}.0.1"
        self.home, self.node_flags, self.joining = home, node_flags, joining
        self.log, self.store = home / "cluster.log", home / "objects"
        self.ports = [joining.port if joining else free_port(), free_port()]
        self.domain = f"e2b.localhost:{self.ports[0]}"
        self.ca, self.certificate = "", ca_directory / "server.pem"
        self.store.mkdir(parents=True, exist_ok=True)
        small = ("--store-reserve-mib", "1024")  # Each store sets that much and more aside.
        self.servers = {name: Server(home / name, ca_directory, *small) for name in self.nodes}
        self.servers |= {"n1": joining} if joining else {}
        make_programs_differ(self.servers["n2"], home / "programs")
        self.front_processes = [None, None]
        self.log.touch()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.prepare(stack)
            if not self.joining:
                self.start()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def prepare(self, stack):
        run("ip", "address", "add", f"{self.hub}/32", "dev", "lo")
        stack.callback(run, "ip", "address", "delete", f"{self.hub}/32", "dev", "lo")
        stack.callback(_FORWARDING.write_text, _FORWARDING.read_text())
        _FORWARDING.write_text("1")
        stack.callback(shutil.rmtree, self.home)
        self.machines = {
            name: stack.enter_context(Machine(number, self.network))
            for number, name in enumerate(self.nodes, 1)
        }
        self.flags = ["--database", self.open_database(stack), "--domain", self.domain]
        self.flags += ["--object-store", str(self.store), "--cluster-key", str(self.home / "key")]
        self.flags += ["--lease-s", str(LEASE_S)]
        for name in self.nodes:
            stack.callback(self.servers[name].remove)
            stack.callback(self.kill_node, name)
        stack.callback(lambda: [self.stop_front(index, signal.SIGKILL) for index in (0, 1)])

    def open_database(self, stack):
        """Return its URL. If `seed_cluster` has left one here, go on with that."""
        postgres = self.postgres = Postgres(self.home / "postgres", self.hub)
        if not postgres.home.exists():
            (self.home / "key").write_text(secrets.token_hex(32))
            return stack.enter_context(postgres).new_database(DATABASE)
        [postgres.programs] = postgres.home.glob("usr/lib/postgresql/*/bin")
        stack.push(postgres.start())
        return f"postgresql://test@{self.hub}:{postgres.port}/{DATABASE}"

    def start(self):
        for index in (0, 1):
            self.launch_front(index)
        for name in self.nodes:
            self.launch_node(name)
        self.fronts()
        self.api_key = ClientFile.read(self.home / "front0").api_key
        for name in self.nodes:
            self.await_node(name)
        self.open_only(*self.nodes)

    def spawn(self, label, command, **environment):
        """Start a process, and put its label before each line that it logs."""
        with self.log.open("ab") as log:
            labelling = ["sed", "--unbuffered", f"s/^/{label} /"]
            labeller = subprocess.Popen(labelling, stdin=subprocess.PIPE, stdout=log)
        with labeller.stdin as pipe:
            return subprocess.Popen(
                command, env=os.environ | environment, stdout=pipe, stderr=pipe, cwd=self.source
            )

    def launch_front(self, index):
        flags = [
            "--data-dir",
            self.home / f"front{index}",
            "--listen",
            f"0.0.0.0:{self.ports[index]}",
        ]
        if not self.joining:  # Which brings its own CA along.
            flags += ["--tls-cert", self.certificate, "--tls-key", self.certificate]
        command = [*_NO_RIGHTS, *_COMMAND, "front", *self.flags, *flags]
        self.front_processes[index] = self.spawn(f"front{index}", command)

    def stop_front(self, index, number):
        if process := self.front_processes[index]:
            process.send_signal(number)
            return process.wait()
        return None

    def kill_front(self, index):
        self.stop_front(index, signal.SIGKILL)
        self.launch_front(index)
        self.fronts()

    def fronts(self):
        for process, port in zip(self.front_processes, self.ports, strict=True):
            self.await_port(process, self.hub, port)
        return [(self.hub, port) for port in self.ports]

    def await_port(self, process, address, port):
        def ready():
            assert process.poll() is None, self.logs()[-5000:]
            return accepts(address, port)

        eventually(ready, 600)

    def cli(self, *arguments):
        return run(*_COMMAND, *arguments, "--data-dir", self.home / "front0")

    def read_operator_key(self):
        return ClientFile.read(self.home / "front0").operator_key

    def address(self, name):
        return self.machines[name].address

    def launch_node(self, name, *flags):
        server = self.servers[name]
        flags = [*server.flags, *self.flags, "--node-name", name, *self.node_flags, *flags]
        command = [*self.machines[name].enter, *_COMMAND, "node", *flags]
        server.process = self.spawn(name, command, SANDBOX_FAILPOINTS=str(server.failpoints))

    def await_node(self, name):
        self.await_port(self.servers[name].process, self.address(name), NODE_PORT)

    def start_node(self, name, *flags):
        self.launch_node(name, *flags)
        self.await_node(name)

    def restart_node(self, name, *flags):
        self.servers[name].process.terminate()
        assert self.servers[name].process.wait(120 * PATIENCE) == 0, self.logs()[-5000:]
        self.start_node(name, *flags)

    def crash_node(self, name):
        """Kill the node's own processes. Its VMs run on."""
        server = self.servers[name]
        if server.running:
            api = set(children_of(server.process.pid)) - set(server.vmm_pids())
            server.process.kill()
            server.process.wait()
            eventually(lambda: all(map(has_ended, api)))

    def kill_node(self, name):
        self.crash_node(name)
        for each in self.servers[name].cgroups():
            self.servers[name].cgroup.child(each).destroy()

    def partition(self, name):
        self.machines[name].cut()
        outward = "add chain ip cut out { type filter hook output priority 0; oifname eth0 drop; }"
        run(*self.machines[name].enter, "nft", outward)

    def heal(self, name):
        self.machines[name].mend()

    def stop_store(self):
        self.store.rename(self.home / "unmounted")

    def start_store(self):
        (self.home / "unmounted").rename(self.store)

    def objects(self):
        files = (each for each in self.store.rglob("*") if each.is_file())
        return {str(each.relative_to(self.store)): each.stat().st_size for each in files}

    def damage(self, key):
        content = bytearray((self.store / key).read_bytes())
        content[len(content) // 2] ^= 1
        (self.store / key).write_bytes(content)

    def vmm_pids(self, name):
        return self.servers[name].vmm_pids()

    def logs(self):
        return self.log.read_text(errors="replace")

    @property
    def forbidden(self):
        nodes = [(self.address(name), NODE_PORT) for name in self.nodes]
        return [*nodes, *self.fronts(), (self.hub, self.postgres.port)]
