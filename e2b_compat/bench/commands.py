"""Rows for running things in a sandbox."""

import contextlib
import json
import shlex
import time
from pathlib import Path
from typing import Any

from e2b import Sandbox

from e2b_compat.bench.rig import PATIENCE_S, Rig, Timings, cpu_seconds, timed

ROUNDS, PER_ROUND = 5, 20
IDLE_SANDBOXES = 100
_IDLE_WINDOW_S = 10
_SPAWNS = f"""
import os, time
times = []
for _ in range({PER_ROUND} + 3):
    began = time.perf_counter()
    os.waitpid(os.posix_spawn("/bin/bash", ["/bin/bash", "-l", "-c", "true"], os.environ), 0)
    times.append(time.perf_counter() - began)
print(times[3:])
"""
_CELLS = f"""
import glob, time, jupyter_client
client = jupyter_client.BlockingKernelClient()
client.load_connection_file(glob.glob("/run/interpreter/*.json")[0])
client.start_channels(hb=False, stdin=False)
client.wait_for_ready()
times = []
for _ in range({PER_ROUND} + 3):
    began = time.perf_counter()
    request = client.execute("1")
    while True:
        message = client.get_iopub_msg()
        ours = message["parent_header"].get("msg_id") == request
        if ours and message["content"].get("execution_state") == "idle":
            break
    times.append(time.perf_counter() - began)
    client.get_shell_msg()
print(times[3:])
"""
_SERVICE = "code_interpreter.servic[e]$"
_PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 2, 3], [2, 1, 3]); plt.show()"


def command(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    with rig.create() as sandbox:
        for _ in range(ROUNDS):
            timings.baseline.extend(_inside(sandbox, _SPAWNS, "user"))
            timings.measured.extend(_commands(sandbox))
    return timings


def scale(rig: Rig) -> Timings:
    rig.stop()  # A new server has no freed memory that would hide its growth.
    rig.serve(pool_size=0)
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(rig.create())
        baseline = _commands(sandbox, ROUNDS)
        server_kib = _kib(rig.pid, "Rss")
        with contextlib.ExitStack() as crowd:
            for _ in range(IDLE_SANDBOXES - 1):
                crowd.enter_context(rig.create())
            time.sleep(_IDLE_WINDOW_S)
            vmms = _vmm_pids(rig.config.data_dir)
            before = sum(map(cpu_seconds, vmms))
            time.sleep(_IDLE_WINDOW_S)
            idle_s = sum(map(cpu_seconds, vmms)) - before
            extra = {
                "server_kib_per_sandbox": (_kib(rig.pid, "Rss") - server_kib) / (len(vmms) - 1),
                "idle_sandbox_mib": sum(_kib(pid, "Pss") for pid in vmms) / len(vmms) / 1024,
                "idle_sandbox_percent_of_a_cpu": idle_s / _IDLE_WINDOW_S / len(vmms) * 100,
            }
            measured = _commands(sandbox, ROUNDS)
        return Timings(measured, baseline + _commands(sandbox, ROUNDS), extra)


def run_code(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    with _interpreter() as sandbox:
        for _ in range(3):
            times = [timed(lambda: sandbox.run_code("1")) for _ in range(PER_ROUND + 3)]
            timings.measured.extend(times[3:])
            # Stopped, so that taking in these cells' output does not slow the baseline.
            sandbox.commands.run(f"pkill -STOP -f '{_SERVICE}'", user="root")
            timings.baseline.extend(_inside(sandbox, _CELLS, "root"))
            sandbox.commands.run(f"pkill -CONT -f '{_SERVICE}'", user="root")
    return timings


def first_plot(rig: Rig) -> Timings:
    rig.serve(pool_size=2)
    timings = Timings([], [])
    for _ in range(ROUNDS):
        with _interpreter() as sandbox:
            timings.measured.append(_plot(sandbox))
            _plot(sandbox)
            rig.await_pool()
            timings.baseline.append(_plot(sandbox))
    return timings


def _plot(sandbox: Any) -> float:
    began = time.perf_counter()
    if not sandbox.run_code(_PLOT).results[0].png:
        raise RuntimeError("the plot gave no image")
    return time.perf_counter() - began


def _interpreter() -> Any:
    import e2b_code_interpreter

    return e2b_code_interpreter.Sandbox.create(timeout=3600, request_timeout=PATIENCE_S)


def _commands(sandbox: Sandbox, rounds: int = 1) -> list[float]:
    return [timed(lambda: sandbox.commands.run("true")) for _ in range(rounds * PER_ROUND + 3)][3:]


def _inside(sandbox: Sandbox, program: str, user: str) -> list[float]:
    result = sandbox.commands.run(f"python3 -c {shlex.quote(program)}", user=user, timeout=0)
    return list(map(float, json.loads(result.stdout)))


def _vmm_pids(data_dir: Path) -> list[int]:
    """Each is in a cgroup that has the name of its VM's directory."""
    names, pids = {each.name for each in data_dir.glob("store/vms/*")}, []
    for path in Path("/proc").glob("[0-9]*/cgroup"):
        with contextlib.suppress(OSError):
            if any(line.rpartition("/")[2] in names for line in path.read_text().splitlines()):
                pids.append(int(path.parent.name))
    return pids


def _kib(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split(f"\n{field}:")[1].split()[0])
