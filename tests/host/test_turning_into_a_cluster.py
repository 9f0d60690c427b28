"""Follows docs/cluster.md under systemd. There is no way back, so this file runs last."""

import json

import pytest
from e2b import Sandbox

from tests.support.cluster_base import SLOW
from tests.support.debian_disk import ROUTER
from tests.support.manual import block
from tests.support.marks import Mark
from tests.support.neighbours import create
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

OBJECTS, FRONT = "/srv/e2b-compat", "/var/lib/e2b-compat-front"
UNITS = ("e2b-compat-node", "e2b-compat-front")


def documented(holding):
    return block(holding, "cluster.md")


@pytest.fixture
def database(workspace, debian_host):
    """Ask for it before `service`, which needs it to clear up."""
    with Postgres(workspace / "postgres", ROUTER) as postgres:
        yield postgres.new_database()


@pytest.mark.timeout(2400)
def test_the_machine_joins_and_both_roles_run_as_services(database, service):
    def await_open_node():
        def states():
            assert set(
                host.run(f"systemctl show --value -p NRestarts {' '.join(UNITS)}").split()
            ) == {"0"}
            listed = host.run(
                f"e2b-compat nodes list --json --data-dir {FRONT} 2> /dev/null || echo []"
            )
            return [each["state"] for each in json.loads(listed)]

        eventually(lambda: host.accepts(443) and host.accepts(7443), timeout=300, interval=1)
        eventually(lambda: states() == ["open"], timeout=60, interval=1)

    host, sandbox = service.host, create()
    mark = Mark(sandbox)
    host.run(documented("openssl rand"))
    host.write("/etc/e2b-compat/cluster.env", f"E2B_COMPAT_DATABASE={database}\n")
    host.run(documented("ReadWritePaths"))
    host.run(documented("e2b-compat join").replace("s3://BUCKET", OBJECTS), timeout=1200)
    service.configure(object_store=OBJECTS, pool_size=0)
    host.run(documented("e2b-compat-node.service"))
    await_open_node()
    mark.check_and_renew(sandbox.connect(timeout=7200, **SLOW))

    vms = service.vms()
    host.run(f"systemctl restart {' '.join(UNITS)}")
    await_open_node()
    mark.check(sandbox)
    assert service.vms() == vms and len(vms) == 1
    with Sandbox.create(sandbox.create_snapshot(**SLOW).snapshot_id, **SLOW) as copy:
        mark.check(copy)

    # A front deletes what no record names, as the user that systemd has made up for it.
    host.run(f"""
        pid=$(systemctl show --value --property MainPID e2b-compat-front)
        uid=$(stat -c %u /proc/$pid); [ $uid != 0 ]
        groups=$(awk '$1 == "Groups:" {{ $1 = ""; print }}' /proc/$pid/status | xargs | tr ' ' ,)
        nsenter --mount --target $pid setpriv --reuid $uid --regid $uid --groups $groups \
            find {OBJECTS} -type d ! -writable -exec false {{}} +""")
