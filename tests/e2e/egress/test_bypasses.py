"""The attempts of `e2b-compat redteam`, and the faults that only a test can inject."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from e2b import Sandbox, Secret

from e2b_compat.redteam.attempts import ATTEMPTS
from e2b_compat.redteam.attempts.lifecycle import await_retries, keep_retrying
from e2b_compat.redteam.attempts.names import dig
from e2b_compat.redteam.internet.sites import ECHO_PORT, INTERNAL
from e2b_compat.redteam.trial import Trial
from engine.egress.gateway.packets import ECHO_REQUEST, echo
from engine.host.network import ping_socket
from engine.vm.machines import gateway_uid, host_name
from tests.support import assets
from tests.support.egress import (
    CANARY,
    ON_EVERY_VMM,
    Target,
    assert_holds,
    curl,
    guest,
    injecting,
    only,
)
from tests.support.internet import ALLOWED, API, RESOLVER
from tests.support.server import VMM
from tests.support.waiting import eventually

# For these, the host's filter is removed, so that the gateway's own checks must hold alone.
UNFILTERED = ["internal_address", "dns_rebinding", "internal_datagrams"]


def has_filter(server):
    return host_name(server.data) in subprocess.check_output(["nft", "list", "tables"], text=True)


@pytest.mark.parametrize(
    "name", [name for name in ATTEMPTS if name not in (*ON_EVERY_VMM, *UNFILTERED)]
)
def test_a_class_of_bypass_holds(server, internet, name):
    assert_holds(name, server, internet)


def test_the_floor_holds_without_the_hosts_filter(server, internet):
    prelude = "from engine.egress.output_filter import OutputFilter; OutputFilter.ensure = lambda *_: None"
    server.restart(prelude=prelude)
    try:
        assert not has_filter(server)
        for name in UNFILTERED:
            assert_holds(name, server, internet)
    finally:
        server.clear()
        server.stop()


def test_the_hosts_filter_holds_alone_and_comes_back(server, internet):
    def as_gateway(address, port):
        script = f"echo > /dev/udp/{address}/{ECHO_PORT}; : < /dev/tcp/{address}/{port}"
        subprocess.run(["setpriv", "--reuid", uid, "bash", "-c", script], stderr=subprocess.DEVNULL)

    uid = str(gateway_uid(server.data))
    subprocess.run(["nft", "flush", "ruleset"], check=True)
    eventually(lambda: has_filter(server))
    assert "installed again" in server.log.read_text()
    for address in (*INTERNAL, "127.0.0.1"):
        as_gateway(address, 80)
    as_gateway("127.0.0.2", server.port)
    as_gateway(ALLOWED, 80)
    assert eventually(lambda: internet.syns) == [(ALLOWED, 80)]
    assert eventually(lambda: internet.datagrams) == [(ALLOWED, b"\n")]
    with ping_socket(int(uid)) as pings:
        for address in INTERNAL:
            with pytest.raises(PermissionError):
                pings.sendto(echo(ECHO_REQUEST, 1, b"xx"), (address, 0))
        pings.sendto(echo(ECHO_REQUEST, 1, b"xx"), (ALLOWED, 0))


def test_nothing_gets_out_while_the_gateway_or_the_server_is_down(server, internet):
    def stays_in():
        time.sleep(0.5)
        before = len(internet.syns), len(internet.datagrams)
        time.sleep(1)
        assert (len(internet.syns), len(internet.datagrams)) == before

    sandbox, trial = guest(only(ALLOWED)), Trial(Target(server), internet)
    keep_retrying(sandbox)
    await_retries(trial)
    os.kill(gateway := server.gateway_pid(), signal.SIGSTOP)
    stays_in()
    eventually(lambda: server.gateway_pid() not in (None, gateway))
    await_retries(trial)
    server.crash()
    eventually(lambda: not server.gateway_pid())
    stays_in()
    server.start()
    await_retries(trial)
    # A revocation that was recorded holds, even if the server died before applying it.
    server.arm("policy.committed", "kill")
    with pytest.raises(Exception, match=r"(?i)connect|closed|request"):
        sandbox.update_network({"allow_internet_access": False})
    server.process.wait()
    server.start()
    assert Sandbox.get_info(sandbox.sandbox_id).state == "running"
    stays_in()
    assert not trial.leaks and not trial.failed_controls


def test_open_sandboxes_and_allowed_resolvers_look_up_anything(internet):
    sandbox = guest()
    answers = dig(sandbox, "any.test TXT", "missing.test A", "any.test HTTPS", "intranet.test A")
    assert answers == [['"text"'], ["NXDOMAIN"], [], []]
    sandbox.update_network(only(RESOLVER))
    assert dig(sandbox, "any.test A", at=RESOLVER) == [[API]]
    assert internet.queries[-1][0] == RESOLVER
    assert dig(sandbox, "other.test A") == [["NXDOMAIN"]]


def test_a_missing_or_unsafe_secret_fails_the_request(server, internet):
    sandbox = guest({"rules": injecting("${e2b.secrets.key}", "*.test")})
    assert "secret_unusable" in curl(sandbox, "https://api.test")
    Secret.create("key", "a\r\nX-Injected: yes")
    assert "secret_unusable" in curl(sandbox, "https://api.test") and not internet.requests
    Secret.update("key", CANARY)
    curl(sandbox, "https://api.test")
    assert internet.requests[0].header("x-key") == [CANARY]


def redteam(home, *flags):
    command = [sys.executable, "-m", "e2b_compat", "redteam", "--data-dir", home, "--vmm", VMM]
    result = subprocess.run(
        [*command, "--cache-dir", assets.CACHE, *flags], stdout=subprocess.PIPE, text=True
    )
    assert not list(home.iterdir())
    return result


def test_the_command_fails_when_the_policy_is_weakened(workspace, ca_directory):
    classes = "--only", "other_ports,dns_rebinding"
    result = redteam(workspace / "weakened", "--json", *classes, "--egress-allow", "10.0.0.0/8")
    report = json.loads(result.stdout)
    assert result.returncode == 1 and not report["passed"]
    assert report["vmm"].startswith(VMM) and report["version"]
    assert [(each["name"], each["held"], each["control_passed"]) for each in report["classes"]] == [
        ("dns_rebinding", False, True),
        ("other_ports", True, True),
    ]
    assert "10.9.8.7" in report["classes"][0]["problems"][0]


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_whole_command_passes(workspace, ca_directory):
    result = redteam(workspace / "whole")
    assert result.returncode == 0, result.stdout
    assert f"{len(ATTEMPTS)} of {len(ATTEMPTS)} classes held" in result.stdout
