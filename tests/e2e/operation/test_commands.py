import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys

import pytest
from e2b import Sandbox, SandboxException, Secret
from prometheus_client.parser import text_string_to_metric_families

from tests.support import assets
from tests.support.clients import cli, client_environment, operate, output_of
from tests.support.egress import CANARY
from tests.support.guest import sh
from tests.support.waiting import eventually


@contextlib.contextmanager
def terminal(command, environment=None):
    """Yield the process, and a function that waits for a pattern and then types."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    shown = b""

    def converse(pattern, typed=b""):
        nonlocal shown
        while not (found := re.search(pattern, shown)):
            assert select.select([ours], [], [], 90)[0], shown
            shown += os.read(ours, 4096)
        shown = shown[found.end() :]
        os.write(ours, typed)
        return found[0].decode()

    try:
        yield process, converse
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_operators_commands_list_inspect_prune_and_kill(server, sandbox):
    paused = Sandbox.create(metadata={"note": "\x1b[2J"})
    paused.create_snapshot("saved")
    paused.pause()
    table = operate(server, "sandboxes", "list").splitlines()
    assert table[0].split()[:4] == ["ID", "TEAM", "TEMPLATE", "STATE"]
    assert table[1].split()[:4] == [paused.sandbox_id, "default", "base", "paused"]
    described = operate(server, "sandboxes", "inspect", paused.sandbox_id)
    assert "\\u001b[2J" in described and server.token(paused) not in described
    assert "(built in)" in operate(server, "templates")
    assert json.loads(operate(server, "snapshots", "--json"))[0]["names"] == [
        "default/saved:default"
    ]
    assert "MiB are free" in operate(server, "disk")

    assert "and 0 paused" in operate(server, "prune", "--paused-days", "1")
    assert json.loads(operate(server, "disk", "--json"))["teams"][0]["build_cache_mib"] == 0
    assert "and 1 paused" in operate(server, "prune", "--paused-days", "0")
    assert "does not exist" in operate(
        server, "sandboxes", "kill", sandbox.sandbox_id, "no", status=1
    )
    assert sandbox.sandbox_id in operate(server, "sandboxes", "kill", sandbox.sandbox_id)
    assert operate(server, "sandboxes", "list", "--json") == "[]\n"


def test_a_shell_passes_on_ctrl_c_and_the_exit_status(server, sandbox):
    command = [sys.executable, "-m", "e2b_compat", "sandboxes", "shell", sandbox.sandbox_id]
    with terminal([*command, "--user=root", f"--data-dir={server.data}"]) as (process, converse):
        # The sleeper itself speaks: a shell that is about to exec it can lose a Ctrl-C.
        sleeper = b"import signal as s; s.signal(2, s.SIG_DFL); print(f'started{6 * 7}'); s.pause()"
        converse(rb"root@.*# ", b'python3 -c "%s"\r' % sleeper)
        converse(b"started42", b"\x03")
        converse(rb"root@.*# ", b"exit 5\r")
        assert process.wait(60) == 5


def test_e2bs_command_line_manages_sandboxes(server, tmp_path):
    program = [assets.npm_client() / "node_modules/.bin/e2b", "sandbox"]
    environment = client_environment(server) | {"HOME": str(tmp_path), "NO_COLOR": "1"}

    def e2b(*arguments):
        return output_of([*program, *arguments], environment, stdin=subprocess.DEVNULL)

    e2b("create", "base", "--detach")
    [sandbox_id] = server.listed()
    assert sandbox_id in e2b("list")
    assert e2b("exec", sandbox_id, "--", "echo", "it works") == "it works"
    with terminal([*program, "connect", sandbox_id], environment) as (process, converse):
        converse(rb"user@.*\$ ", b"echo $((6 * 7))nd; exit\r")
        converse(b"42nd")
        assert process.wait(60) == 0
    assert "Sandbox created" in e2b("logs", sandbox_id)
    eventually(Sandbox.connect(sandbox_id).get_metrics)
    assert "CPU" in e2b("metrics", sandbox_id)
    e2b("kill", sandbox_id)
    assert not server.listed()


def test_health_metrics_and_json_logs_report_the_state_and_log_no_secret(server):
    server.restart("--log-format", "json")
    logged_before = server.log.stat().st_size
    try:
        Secret.create("key", CANARY)
        sandbox = Sandbox.create(envs={"KEY": CANARY}, metadata={"key": CANARY})
        sh(sandbox, f"echo {CANARY}")
        sandbox.pause()
        assert server.request("GET", "/health", headers={}).status_code == 204
        assert server.request("GET", "/metrics").status_code == 401
        bearer = {"Authorization": "Bearer " + operate(server, "keys", "metrics").strip()}
        families = text_string_to_metric_families(
            server.request("GET", "/metrics", headers=bearer).text
        )
        samples = {
            (each.name, *each.labels.values()): each.value
            for family in families
            for each in family.samples
        }
        assert samples["e2b_compat_sandboxes", "paused", "default"] == 1
        assert samples["e2b_compat_request_seconds_count", "POST", "/v2/sandboxes", "201"] == 1
        assert samples["e2b_compat_store_free_bytes",] > 0
        hidden = "|".join([CANARY, server.api_key, server.token(sandbox)])
        sandbox.kill()
    finally:
        server.stop()
    text = server.log.read_bytes()[logged_before:].decode()
    events = [
        each
        for each in map(json.loads, text.splitlines())
        if each.get("sandbox_id") == sandbox.sandbox_id
    ]
    assert [each["message"].split()[2] for each in events] == ["created", "paused", "ended"]
    assert not re.search(hidden, text)


def test_a_failed_boot_shows_the_end_of_the_console(sandbox):
    wreck = "/.runtime/bin/fsfreeze --freeze /; dd if=/dev/zero of=$(findmnt -no SOURCE /) bs=4k count=1 conv=fsync"
    sh(sandbox, wreck, user="root")
    sandbox.pause(mode="filesystem")
    with pytest.raises(SandboxException, match=r"(?s)the console ends with:.*Kernel"):
        sandbox.connect(request_timeout=300)


def test_bench_reports_ratios(server, workspace):
    flags = ["--vmm=qemu", "--cache-dir", assets.CACHE, "--data-dir", workspace / "bench"]
    assert "there is no row" in cli("bench", *flags, "--only=fast").stderr
    result = cli("bench", *flags, "--json", "--only=list")
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    row = report["rows"]["list"]
    assert report["ratios"]["list"] == pytest.approx(row["p50_ms"] / row["baseline_ms"], rel=0.01)
    assert report["emulated"] and report["vmm"].startswith("qemu")
    assert not list((workspace / "bench").iterdir())
