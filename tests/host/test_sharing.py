"""Sandboxes that try to use more than their share of throughput or disk space."""

import contextlib
import json

from tests.support.neighbours import assert_throughput_is_limited, create, fill_the_store
from tests.support.service import DATA

ASK_FIRECRACKER = """
import http.client, socket, sys
connection = http.client.HTTPConnection("localhost")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(f"/proc/{sys.argv[1]}/root/api.sock")
connection.request("GET", "/vm/config")
print(connection.getresponse().read().decode())
"""


@contextlib.contextmanager
def filled(host, directory, leaving_mib):
    host.run(f"""
        free=$(df --block-size=1M --output=avail {directory} | tail -1)
        [ $free -le {leaving_mib} ] || fallocate --length $((free - {leaving_mib}))M {directory}/filler
    """)
    try:
        yield
    finally:
        host.run(f"rm -f {directory}/filler")


def test_throughput_is_limited(service):
    restored = create()
    with service.configured(disk_mib_per_s=2, disk_iops=500, network_mib_per_s=1, pool_size=0):
        assert_throughput_is_limited(restored, 2, 1)
        create()
        # This host's network is hardly faster without a limit, so time alone proves little.
        vms = service.vms().values()
        pids = [pid for each in vms for pid, name in each.items() if name == "firecracker"]
        assert len(pids) == 2
        for pid in pids:
            config = json.loads(service.host.run(f"python3 -c '{ASK_FIRECRACKER}' {pid}"))
            (disk,) = (
                each["rate_limiter"] for each in config["drives"] if not each["is_read_only"]
            )
            assert (disk["bandwidth"]["size"], disk["ops"]["size"]) == (2 * 2**20, 500)
            (network,) = config["network-interfaces"]
            for way in ("rx", "tx"):
                assert 2**20 <= network[f"{way}_rate_limiter"]["bandwidth"]["size"] < 2 * 2**20
            rules = service.host.run(f"nsenter --target {pid} --net nft list table inet throttle")
            assert rules.count("limit rate over 1 mbytes/second") == 2


def test_greedy_writers_stall_and_a_quiet_sandbox_loses_nothing(service):
    # Other files take the host's disk and most of the store, so that guests need write little.
    with (
        service.configured(store_reserve_mib=896),
        filled(service.host, "/var/tmp", leaving_mib=250),
        filled(service.host, f"{DATA}/store", leaving_mib=2100),
    ):
        fill_the_store(service.get)
    assert "Sandbox is stalled until there is room" in service.log()
