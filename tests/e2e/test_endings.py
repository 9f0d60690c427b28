"""What each SDK says when a sandbox ends or pauses under a running command."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from e2b import AsyncSandbox, Sandbox, TimeoutException

from tests.support import assets
from tests.support.clients import client_environment

KILLED = "sandbox was killed or reached its end of life"


def run_in_javascript(stack, environment, client, sandboxes):
    command = ["node", Path(__file__).with_name("endings.cjs")]
    node = subprocess.Popen(
        command + [each.sandbox_id for each in sandboxes],
        env=environment | {"NODE_PATH": str(client / "node_modules")},
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(node)
    stack.callback(node.kill)
    return node


async def error_of(waiting):
    with pytest.raises(TimeoutException) as failure:
        await waiting
    return str(failure.value)


async def test_every_sdk_says_what_became_of_a_commands_sandbox(server):
    lost = Sandbox.create(timeout=3600)
    (vmm,) = server.vmm_pids()
    killed, expired = Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    paused = Sandbox.create(timeout=3600, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandboxes, forever = [killed, expired, lost, paused], {"background": True, "timeout": 0}
    clients = {"newest": assets.npm_client()}
    clients |= {each: assets.old_npm_client(each) for each in assets.OLD_NPM_CLIENTS}
    environment = client_environment(server)

    with contextlib.ExitStack() as stack:
        nodes = {
            name: run_in_javascript(stack, environment, client, sandboxes)
            for name, client in clients.items()
        }
        handles = [each.commands.run("sleep 999", **forever) for each in sandboxes]
        twins = [await AsyncSandbox.connect(each.sandbox_id) for each in sandboxes]
        async_handles = [await each.commands.run("sleep 999", **forever) for each in twins]
        assert [node.stdout.readline() for node in nodes.values()] == ["started\n"] * len(nodes)

        killed.kill()
        expired.set_timeout(1)
        os.kill(vmm, signal.SIGKILL)
        paused.pause()
        said = {name: json.loads(node.stdout.readline()) for name, node in nodes.items()}
    said["sync"] = [await error_of(asyncio.to_thread(each.wait)) for each in handles]
    said["async"] = [await error_of(each.wait()) for each in async_handles]

    print(json.dumps(said, indent=1))
    for client, (*ends, pause) in said.items():
        assert all(KILLED in each and "timeout." not in each for each in ends), (client, ends)
        assert "VM has ended" in ends[2] and "it was paused" in pause, (client, ends, pause)
    assert server.listed() == {paused.sandbox_id: "paused"}
