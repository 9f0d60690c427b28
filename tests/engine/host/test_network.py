"""What the kernel shows inside the network namespaces that the engine makes."""

import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import uvloop

from engine.host import firewall, netfilter, netlink, network, syscalls, tools
from engine.host.network import GUEST_MAC, TAP, NetworkNamespace
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS, PORT

OWNER = 61234
HOST_MAC = "02:fc:00:00:00:06"


@pytest.fixture(autouse=True)
def nft_runs(monkeypatch):
    """Start in an empty namespace with nothing recorded, and list each start of `nft`."""
    runs, run = [], tools.run

    def counted(argv, **options):
        runs.append(argv)
        return run(argv, **options)

    monkeypatch.setattr(firewall, "_recorded", {})
    monkeypatch.setattr(tools, "run", counted)
    with network._returning_home():
        syscalls.unshare_network()
        yield runs


def created(mib_per_s=0):
    return contextlib.closing(NetworkNamespace.create(OWNER, mib_per_s))


def output(program, *arguments):
    return subprocess.check_output([tools.locate(program), *arguments], text=True)


def ip(command, *keys):
    found = json.loads(output("ip", "-json", "-details", *command.split()))
    return {tuple(each.get(key) for key in keys) for each in found} if keys else found


def ruleset():
    return output("nft", "list", "ruleset")


def compiled(mib_per_s):
    """Return the listing of the rules as `nft` alone loads them. Its wording varies by version."""
    with network._returning_home():
        syscalls.unshare_network()
        text = firewall.NAMESPACE_RULES + firewall._throttle(mib_per_s)
        subprocess.run([tools.locate("nft"), "-f", "-"], input=text, text=True, check=True)
        return ruleset()


def assert_tap_is_ready():
    (tap,) = ip(f"address show {TAP}")
    assert tap["address"] == HOST_MAC
    assert set(tap["flags"]) - {"NO-CARRIER"} == {"BROADCAST", "UP"}
    assert tap["linkinfo"]["info_data"]["user"] == OWNER
    assert [(each["local"], each["prefixlen"]) for each in tap["addr_info"]] == [(HOST_ADDRESS, 30)]
    assert ip("neighbour") == [
        {"dst": GUEST_ADDRESS, "dev": TAP, "lladdr": GUEST_MAC, "state": ["PERMANENT"]}
    ]
    assert ip("route show table all", "table", "type", "dst", "scope", "dev") == {
        ("main", "unicast", "169.254.0.20/30", "link", TAP),
        ("local", "local", "default", "host", TAP),
        ("local", "unicast", GUEST_ADDRESS, "link", TAP),
        ("local", "local", HOST_ADDRESS, "host", TAP),
        ("local", "broadcast", "169.254.0.23", "link", TAP),
    }


@pytest.mark.parametrize("mib_per_s", [0, 1024])
def test_a_later_namespace_is_like_the_first_without_starting_nft(mib_per_s, nft_runs):
    expected = compiled(mib_per_s)
    assert f"tproxy ip to {HOST_ADDRESS}:1" in expected
    assert (f"tcp sport {PORT}" in expected) == bool(mib_per_s)
    for _ in range(2):
        with created(mib_per_s) as namespace, namespace.entered():
            assert_tap_is_ready()
            assert ruleset() == expected
        assert len(nft_runs) == 1
    assert ruleset() == ""


def test_each_rate_has_its_own_rules_and_can_be_replaced():
    with created(5), created(7), created(5) as namespace, namespace.entered():
        assert ruleset() == compiled(5)
        for mib_per_s in (7, 0):
            namespace.limit(mib_per_s)
            assert ruleset() == compiled(mib_per_s)


def test_a_tap_is_configured_whatever_its_index(monkeypatch):
    def unshare_with_another_device():
        unshare()
        output("ip", "tuntap", "add", "other", "mode", "tap")

    unshare = syscalls.unshare_network
    with created():
        monkeypatch.setattr(syscalls, "unshare_network", unshare_with_another_device)
    with created() as namespace, namespace.entered():
        assert_tap_is_ready()


def test_threads_make_namespaces_at_once():
    expected = compiled(9)

    def check(_):
        with created(9) as namespace, namespace.entered():
            assert_tap_is_ready()
            assert ruleset() == expected

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(12)))


def test_a_running_loop_is_no_obstacle_and_nothing_is_left_open():
    async def use():
        descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
        with created(), created():
            netfilter.generation()
        with network._returning_home():
            network.isolate("198.18.0.1")
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert threading.active_count() <= threads

    uvloop.run(use())


def test_a_refused_replay_is_an_os_error_and_changes_nothing():
    with created() as namespace, namespace.entered():
        table, _first_chain, *rest = netfilter.record()
    # The last message is sound, so its acknowledgement must not hide the error before it.
    with pytest.raises(OSError) as refusal:
        netfilter.replay([table, *rest])
    assert refusal.value.errno == errno.ENOENT
    assert ruleset() == ""


def test_nft_takes_over_when_the_kernel_refuses_a_replay(nft_runs):
    with created():
        del firewall._recorded[0][0]
    with created() as namespace, namespace.entered():
        assert ruleset() == compiled(0)
    assert len(nft_runs) == 2


def test_a_missing_device_is_an_os_error():
    with pytest.raises(OSError) as refusal:
        netlink.configure_tap(999, HOST_ADDRESS, HOST_MAC, GUEST_ADDRESS, GUEST_MAC)
    assert refusal.value.errno == errno.ENODEV


def test_the_generation_changes_only_with_the_rules():
    firewall.load("table inet test { chain one { }; }")
    before = netfilter.generation()
    with created():
        assert netfilter.generation() == before
    firewall.load("add rule inet test one accept")
    assert netfilter.generation() != before


def test_isolation_leaves_loopback_and_one_address():
    before = os.readlink("/proc/thread-self/ns/net")
    network.isolate("198.18.0.1")
    assert os.readlink("/proc/thread-self/ns/net") != before
    (loopback,) = ip("-4 address show up")
    assert [(each["local"], each["prefixlen"]) for each in loopback["addr_info"]] == [
        ("127.0.0.1", 8),
        ("198.18.0.1", 32),
    ]
    assert not ip("-4 route")


def test_importing_the_engine_does_not_load_pyroute2():
    script = (
        "import sys, engine, engine.egress.gateway.main, engine.egress.output_filter;"
        "sys.exit('pyroute2' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)
