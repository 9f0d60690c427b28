"""A real Kubernetes cluster. It trusts too much for anywhere but a namespace with no way out."""

import contextlib
import json
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.kubernetes import image, programs
from tests.support.kubernetes.machines import BRIDGE, HUB, Machine, ip, remove_abandoned_groups, run
from tests.support.waiting import eventually

SERVICES, PODS, API_PORT = "10.79.0.0/24", "10.78.0.0/24", 6443
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "containerLogMaxSize": "1Gi",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
    "evictionHard": {"nodefs.available": "0%"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,  # Root may lack the capability to lower it.
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/flex",
}
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{home}/cni" }}
"""
# Only `general` runs pods that have a network of their own.
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipam": {"type": "host-local", "subnet": PODS},
        }
    ],
}


class Lab:
    """The machines `dedicated` are labelled and tainted for sandboxes. `general` runs the rest."""

    def __init__(self, home, dedicated):
        self.home, self.stack = home, contextlib.ExitStack()
        self.environment = {
            "PATH": programs.search_path(),
            "HOME": str(home),
            "KUBECONFIG": str(home / "kubeconfig"),
        }
        self.machines = {
            name: Machine(home / name, number, self.environment)
            for number, name in enumerate([*dedicated, "general"], 1)
        }
        self.general = self.machines["general"]

    def __enter__(self):
        assert not ip("route show default"), "the lab needs a network namespace with no way out"
        remove_abandoned_groups()
        image.save(self.home / "image")
        with contextlib.ExitStack() as stack:
            ip(f"link add {BRIDGE} address 02:00:00:00:01:00 up type bridge")
            stack.callback(ip, f"link del {BRIDGE}")
            ip(f"addr add {HUB}/24 dev {BRIDGE}")
            # So that the machines reach a simulated internet, if this namespace has one.
            forwarding = Path("/proc/sys/net/ipv4/ip_forward")
            stack.callback(forwarding.write_text, forwarding.read_text())
            forwarding.write_text("1")
            for network in (SERVICES, PODS):
                ip(f"route add {network} via {self.general.address}")
            pool = stack.enter_context(ThreadPoolExecutor())
            for machine in self.machines.values():
                stack.callback(machine.kill)
                self.boot(machine)
            imports = pool.map(self.import_images, self.machines.values())
            self.start_control_plane()
            list(imports)
            for machine in self.machines.values():
                self.join(machine)
            eventually(lambda: self.ready_machines() == len(self.machines), 300, interval=1)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def run(self, *command, **options):
        return run(*command, env=self.environment, **options)

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def apply(self, content):
        self.kubectl("apply", "--filename=-", input=json.dumps(content))

    def ready_machines(self):
        return sum(is_ready(each) for each in self.get("nodes")["items"])

    def boot(self, machine):
        machine.boot()
        if machine is not self.general:
            machine.run("ip", "route", "add", PODS, "via", self.general.address)
        (machine.home / "cni").mkdir(exist_ok=True)
        (machine.home / "cni/10.conflist").write_text(json.dumps(NETWORK))
        plugins = programs.conda_forge() / "lib/cni"
        settings = CONTAINERD.format(pause=image.PAUSE, plugins=plugins, home=machine.home)
        (machine.home / "containerd.toml").write_text(settings)
        machine.start("containerd", "--config", "containerd.toml")
        socket = f"/proc/{machine.init}/root/run/containerd/containerd.sock"
        eventually(lambda: os.path.exists(socket), 120)

    def import_images(self, machine):
        archive = f"tar -chC {self.home}/image ."
        machine.run("sh", "-c", f"{archive} | ctr --namespace k8s.io images import -")

    def join(self, machine):
        (machine.home / "kubelet.json").write_text(json.dumps(KUBELET))
        access = f"--kubeconfig={self.environment['KUBECONFIG']}"
        flags = [access, "--config=kubelet.json", f"--node-ip={machine.address}"]
        if machine is not self.general:
            flags += ["--node-labels=e2b-compat/node=true"]
            flags += ["--register-with-taints=e2b-compat/node=true:NoSchedule"]
        machine.start("kubelet", *flags)
        # With these zeros, it leaves the kernel's connection tracking as it is.
        tracking = ["max-per-core=0", "tcp-timeout-established=0", "tcp-timeout-close-wait=0"]
        flags = [f"--conntrack-{each}" for each in tracking]
        machine.start("kube-proxy", access, "--proxy-mode=nftables", "--oom-score-adj=0", *flags)

    def start_control_plane(self):
        home, address, token = self.general.home, self.general.address, secrets.token_hex()
        certificate = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=api"]
        names = f"subjectAltName=IP:{address},IP:{SERVICES.replace('0/24', '1')}"
        files = ["-keyout", "api.key", "-out", "api.crt"]
        run("openssl", *certificate, *files, "-addext", names, cwd=home)
        (home / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{address}:{API_PORT}"}
        server["certificate-authority"] = str(home / "api.crt")
        kubeconfig = {
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        (self.home / "kubeconfig").touch(0o600)
        (self.home / "kubeconfig").write_text(json.dumps(kubeconfig))
        self.general.start("etcd", "--data-dir=/run/etcd")
        self.start_api_server()
        flags = [f"--kubeconfig={self.home}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self.general.start("kube-scheduler", *flags)
        flags += ["--root-ca-file=api.crt", "--flex-volume-plugin-dir=/run/flex"]
        self.general.start("kube-controller-manager", *flags)

    def start_api_server(self):
        self.api_server = self.general.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={self.general.address}",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            f"--service-cluster-ip-range={SERVICES}",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=lab",
            "--service-account-key-file=api.key",
            "--service-account-signing-key-file=api.key",
        )

        def answers():
            log = self.general.home / "kube-apiserver.log"
            assert self.api_server.poll() is None, log.read_text()[-3000:]
            ask = ["kubectl", "get", "--raw=/readyz"]
            return not subprocess.run(ask, env=self.environment, capture_output=True).returncode

        eventually(answers, 300, interval=1)


def is_ready(found):
    """For a Pod or a Node."""
    conditions = {each["type"]: each["status"] for each in found["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in found["metadata"]
