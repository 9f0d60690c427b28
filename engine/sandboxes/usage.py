"""Samples what each running sandbox uses."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from engine.errors import EngineError
from engine.history.entries import ProcessEnd
from engine.sandboxes.sandbox import Sample, Sandbox
from engine.util.failpoints import failpoint
from engine.vm.machine import Machine
from envd import wire

INTERVAL_S = 5
_ANSWER_TIMEOUT_S = 3
_IDLE_CPU_SECONDS = 0.05
_COST_FACTOR = 10
_MAX_EXITS = 1024


class UsageSampler:
    """Reads CPU time from the cgroup. The guest reports memory and disk, which are capped here."""

    def __init__(self, sandboxes: Mapping[str, Sandbox]) -> None:
        self._sandboxes = sandboxes
        self._readings: dict[str, _Reading] = {}

    async def run(self) -> None:
        while True:
            await failpoint("usage.sampling")
            running = [
                (each, each.machine)
                for each in self._sandboxes.values()
                if each.serving and each.machine
            ]
            self._readings = {vm.id: self._readings.get(vm.id) or _Reading() for _, vm in running}
            sampling = (self._sample(sandbox, machine) for sandbox, machine in running)
            await asyncio.gather(asyncio.sleep(INTERVAL_S), *sampling)

    async def _sample(self, sandbox: Sandbox, machine: Machine) -> None:
        reading, shape = self._readings[machine.id], machine.shape
        try:
            cpu_s, now = machine.cpu_seconds(), time.monotonic()
        except OSError:
            return  # It has just ended.
        busy = (cpu_s - reading.cpu_s) / (now - reading.time) / shape.vcpus if reading.time else 0.0
        reading.cpu_s, reading.time = cpu_s, now
        if (cpu_s >= reading.ask_at_cpu_s or sandbox.unfinished) and not machine.stall:
            with contextlib.suppress(EngineError, OSError):
                reading.usage = await machine.guest.call(
                    wire.GetUsage(), wire.Usage, _ANSWER_TIMEOUT_S
                )
                if (kills := reading.usage.memory_kills) > 0:
                    sandbox.log(f"Its memory ran out, and {kills} of its processes died", "warn")
                _record_exits(sandbox, reading.usage)
            # A guest that has hardly run has not changed. It is left asleep until it has used many
            # times what asking cost, or on a crowded host the asking would keep it busy.
            with contextlib.suppress(OSError):
                cost_s = machine.cpu_seconds() - cpu_s
                reading.ask_at_cpu_s = cpu_s + max(_IDLE_CPU_SECONDS, _COST_FACTOR * cost_s)
        usage = reading.usage or wire.Usage(0, 0, 0, 0, 0)
        memory, disk = shape.memory_mib * 2**20, machine.description.disk_bytes
        memories = (usage.memory_total, usage.memory_used, usage.memory_cached)
        sizes = [min(max(value, 0), memory) for value in memories]
        sizes += [min(max(value, 0), disk) for value in (usage.disk_total, usage.disk_used)]
        sandbox.remember(Sample(time.time(), shape.vcpus, min(100.0, busy * 100), *sizes))


def _record_exits(sandbox: Sandbox, usage: wire.Usage) -> None:
    now = time.time()
    for each in usage.exits[:_MAX_EXITS]:
        ago_s = each.seconds_ago if 0 <= each.seconds_ago < now else 0
        sandbox.remember(ProcessEnd.of(now - ago_s, each.pid, each.status))
    usage.exits.clear()  # The reading is kept.


class _Reading:
    time = 0.0
    cpu_s = 0.0
    ask_at_cpu_s = 0.0
    usage: wire.Usage | None = None
