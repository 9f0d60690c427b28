"""The server as a service of the Debian host, and what can be seen of it from outside."""

import contextlib
import json
import re
import socket
import tomllib

import httpx

from engine.util import certificates
from tests.support.debian_disk import ADDRESS, FIRECRACKER
from tests.support.internet import PUBLIC_CA
from tests.support.manual import block
from tests.support.server import trusting
from tests.support.waiting import eventually

DOCUMENTED = tomllib.loads(block("tls_cert"))
DOMAIN = DOCUMENTED["domain"]
DATA = "/var/lib/e2b-compat"
# Added to the manual's settings, because this host is slow and can download nothing.
SETTINGS = {
    "vmm": "firecracker",
    "firecracker_dir": FIRECRACKER,
    "templates": ["base"],
    "boot_timeout_s": 600,
    "restore_timeout_s": 300,
}


class Service:
    def __init__(self, host):
        self.host, self.api_key = host, None

    def install(self):
        self.issue_certificate()
        self.configure()
        self.host.run(block("systemctl enable"))
        self.wait_until_ready()
        self.api_key = self.host.run("sudo e2b-compat keys create 2> /dev/null")

    def issue_certificate(self):
        """As certbot would. Return it."""
        pem = certificates.issue_certificate(PUBLIC_CA, f"*.{DOMAIN}", 90).decode()
        certificate = certificates.public_part(pem.encode())
        self.host.write(DOCUMENTED["tls_cert"], certificate)
        self.host.write(DOCUMENTED["tls_key"], pem.removeprefix(certificate))
        return certificate

    def configure(self, **settings):
        more = (f"{name} = {json.dumps(value)}\n" for name, value in (SETTINGS | settings).items())
        self.host.write("/etc/e2b-compat.toml", block("tls_cert") + "".join(more))

    def restart(self, **settings):
        self.configure(**settings)
        self.host.run("systemctl restart e2b-compat")
        self.wait_until_ready()

    @contextlib.contextmanager
    def configured(self, **settings):
        self.restart(**settings)
        try:
            yield
        finally:
            self.clear()
            self.restart()

    def wait_until_ready(self):
        pid = self.status("MainPID")

        def ready():
            assert self.status("MainPID") == pid != "0", self.log()[-5000:]
            return self.host.accepts(443)

        eventually(ready, timeout=180, interval=0.6)

    def status(self, name):
        return self.host.run(f"systemctl show --value --property {name} e2b-compat")

    def log(self):
        """Its journal and the kernel's errors, since the last `forget_log`."""
        return self.host.run(
            "cp /root/cursor /run 2> /dev/null || true; journalctl --quiet --cursor-file /run/cursor"
            " _SYSTEMD_UNIT=e2b-compat.service + UNIT=e2b-compat.service"
            " + _SYSTEMD_UNIT=e2b-compat-node.service + _SYSTEMD_UNIT=e2b-compat-front.service"
            " + SYSLOG_IDENTIFIER=e2b-compat + _TRANSPORT=kernel PRIORITY=3"
        )

    def forget_log(self):
        self.host.run("cp /run/cursor /root/cursor")

    def cgroups(self):
        """The processes of each cgroup, as a map from pid to name."""
        # A process may end while it is being read.
        text = self.host.run("cd /proc; grep -s . [0-9]*/comm [0-9]*/cgroup || true")
        names, found = dict(re.findall(r"^(\d+)/comm:(.*)", text, re.MULTILINE)), {}
        for pid, cgroup in re.findall(r"^(\d+)/cgroup:0::(.*)", text, re.MULTILINE):
            found.setdefault(cgroup, {})[int(pid)] = names.get(pid, "")
        return found

    def vms(self):
        """Those of the cgroups that hold a VMM."""
        return {
            name: each for name, each in self.cgroups().items() if "firecracker" in each.values()
        }

    def request(self, method, path):
        with httpx.Client(verify=trusting(), timeout=300, trust_env=False) as client:
            url = f"https://api.{DOMAIN}{path}"
            return client.request(method, url, headers={"X-API-Key": self.api_key})

    def get(self, path):
        return self.request("GET", path).json()

    def tls_socket(self):
        sock = socket.create_connection((ADDRESS, 443), timeout=120)
        return trusting().wrap_socket(sock, server_hostname=f"api.{DOMAIN}")

    def clear(self):
        for each in self.get("/v2/sandboxes"):
            self.request("DELETE", f"/sandboxes/{each['sandboxID']}")
