import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest
from e2b import AsyncSandbox, Sandbox

from e2b_compat.server import tls
from engine.util import certificates
from tests.support.internet import PUBLIC_CA, Internet
from tests.support.postgres import Postgres
from tests.support.sealed import seal
from tests.support.server import Server
from tests.support.waiting import PATIENCE

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],  # The other worker's VMs decide that.
)
hypothesis.settings.load_profile("seeded")

# No test can reach the SDK's default domain, or a server that the developer's shell names.
for name in [name for name in os.environ if name.startswith("E2B_") or name == "SUDO_UID"]:
    del os.environ[name]
os.environ["E2B_DOMAIN"] = "nowhere.localhost:1"
# Unless a test asks for more, its server has one of each, however many processors the host has.
for name in ("API_WORKERS", "GATEWAYS"):
    os.environ[f"E2B_COMPAT_{name}"] = os.environ.get(f"TEST_{name}", "1")


# `make test` has two workers. Each takes one group at a time, in this order. The short groups come
# last, so that neither worker is left with much to do alone.
GROUPS = [
    "lane",
    "main",
    "interpreter",
    "builds",
    "operation",
    "egress",
    "cluster",
    "console",
    "upgrade",
]


def group_of(item):
    match item.nodeid.split("::")[0].split("/")[1:]:
        case ["test_firecracker_lane.py"]:
            return "lane"
        case ["releases", "test_upgrade.py"]:
            return "upgrade"
        case ["cluster", _]:
            return "cluster"
        case ["e2e", folder, _]:
            return folder
    return "main"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: GROUPS.index(group_of(item)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if group_of(item) == "interpreter":  # Whichever comes first also waits for its template.
            item.add_marker(pytest.mark.timeout(1200))
        if "postgres" in item.fixturenames:
            item.add_marker("database")
        if "debian_host" in item.fixturenames:
            item.add_marker("host")
        if {"ca_directory", "debian_host", "cluster"} & set(item.fixturenames):
            item.add_marker("vm")


@pytest.fixture(scope="session")
def workspace():
    """Unlike pytest's own temporary directory, it is open to other users."""
    seal()  # Each worker gets a namespace, and so a simulated internet, of its own.
    directory = Path(
        os.environ.get("TEST_WORKSPACE") or tempfile.mkdtemp(prefix="e2b-compat-", dir="/var/tmp")
    )
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def ca_directory(workspace):
    _, ca = tls.issue_private(workspace / "tls", "e2b.localhost")
    (workspace / "ca.pem").write_text(ca + certificates.public_part(PUBLIC_CA))
    os.environ["SSL_CERT_FILE"] = str(workspace / "ca.pem")
    return workspace / "tls"


@pytest.fixture(scope="session")
def postgres(workspace):
    """A server on loopback. `postgres.new_database()` returns the URL of an empty database."""
    with Postgres(workspace / "postgres") as server:
        yield server


@pytest.fixture(scope="session")
def shared_server(workspace, ca_directory):
    server = Server(workspace / "shared", ca_directory)
    yield server
    server.remove()


def use(server, monkeypatch):
    """Point the SDK at `server` for one test, which must leave nothing behind and log no bug."""
    if not server.running:
        server.start()
    logged_before = server.log.stat().st_size
    monkeypatch.setenv("E2B_DOMAIN", server.domain)
    monkeypatch.setenv("E2B_API_KEY", server.api_key)
    yield server
    server.clear()
    log = server.log.read_bytes()[logged_before:].decode()
    print(log)
    assert "Traceback" not in log
    server.assert_consistent()


@pytest.fixture
def server(shared_server, monkeypatch):
    """A test may stop it or crash it. One that starts it with other flags stops it afterwards."""
    yield from use(shared_server, monkeypatch)


@pytest.fixture(scope="module")
def simulation(workspace):
    with Internet(workspace) as simulation:
        yield simulation


@pytest.fixture
def internet(simulation, server):
    simulation.reset()
    return simulation


@pytest.fixture
def sandbox(server):
    return Sandbox.create(timeout=3600, request_timeout=60 * PATIENCE)


@pytest.fixture
async def async_sandbox(server):
    return await AsyncSandbox.create(timeout=3600, request_timeout=60 * PATIENCE)
