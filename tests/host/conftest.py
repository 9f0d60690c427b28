"""One Debian host serves every test here. The SDK runs out here, as a user's client would."""

import os
import subprocess

import pytest

from engine.host import syscalls
from engine.util import certificates
from tests.support.debian_disk import ADDRESS, make_installed_disk
from tests.support.debian_host import DebianHost
from tests.support.internet import ALLOWED, PUBLIC_CA, RESOLVER, Internet
from tests.support.service import DOMAIN, Service


class Zone:
    """A DNS zone with only the host's wildcard record and the sites that `check` fetches."""

    def get(self, name, _default):
        if name.endswith(f".{DOMAIN}"):
            return [ADDRESS]
        return [ALLOWED] if name in ("example.com", "example.org") else None


def use_simulated_resolver(workspace):
    """Send DNS to the simulated resolver, for this process and its children only."""
    (workspace / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    syscalls.unshare_all_but_network()
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", workspace / "resolv.conf", "/etc/resolv.conf"], check=True)


@pytest.fixture(scope="session")
def debian_host(workspace):
    host = DebianHost(workspace)
    make_installed_disk(host.disk)
    use_simulated_resolver(workspace)
    (workspace / "ca.pem").write_text(certificates.public_part(PUBLIC_CA))
    os.environ["SSL_CERT_FILE"] = str(workspace / "ca.pem")
    with Internet(workspace) as internet:
        internet.zone = Zone()
        with host.running(internet):
            yield host


@pytest.fixture(autouse=True)
def host_answers(debian_host):
    """Ends the run if the host is dead, so that the remaining tests do not each time out."""
    try:
        debian_host.run("true", timeout=120)
    except OSError as error:
        console = debian_host.console.read_text(errors="replace")[-3000:]
        pytest.exit(f"the emulated host does not answer ({error}):\n{console}", returncode=1)


@pytest.fixture(scope="session")
def installed_service(debian_host):
    service = Service(debian_host)
    service.install()
    return service


@pytest.fixture
def service(installed_service, monkeypatch):
    """Points the SDK at the installed service for one test, and fails if it logs a traceback."""
    monkeypatch.setenv("E2B_DOMAIN", DOMAIN)
    monkeypatch.setenv("E2B_API_KEY", installed_service.api_key)
    yield installed_service
    try:
        installed_service.clear()
    finally:
        print(log := installed_service.log())
        installed_service.forget_log()
    assert "Traceback" not in log
