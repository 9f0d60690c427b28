"""The history of a sandbox is complete on either VMM."""

import os
import signal

from e2b import Sandbox

from tests.support.waiting import PATIENCE, eventually


def test_runs_processes_and_metrics_outlive_a_lost_vm(server, sandbox):
    def history():
        return server.get(f"/sandboxes/{sandbox.sandbox_id}/history")

    unwatched = sandbox.commands.run("read -r _; exit 7", background=True, stdin=True, timeout=0)
    unwatched.disconnect()
    sandbox.pause(request_timeout=120 * PATIENCE)
    Sandbox.connect(sandbox.sandbox_id, request_timeout=120 * PATIENCE)
    sandbox.commands.send_stdin(unwatched.pid, "\n")
    eventually(lambda: [each["exitCode"] for each in history()["processes"]] == [7], interval=0.5)
    os.kill(server.vmm_pids().pop(), signal.SIGKILL)
    eventually(lambda: not server.listed())

    ended = history()
    assert [each["event"] for each in ended["events"]] == ["created", "paused", "resumed", "killed"]
    assert ended["endReason"] == "lost" and "its VM ended" in ended["endDetail"]
    assert ended["peakMemUsed"] > 0 and Sandbox.get_metrics(sandbox.sandbox_id)
