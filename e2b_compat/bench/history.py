"""Rows for what the history costs: to read when it is large, and to write at all."""

import functools
import statistics
import time
from collections.abc import Callable

from msgspec.structs import replace

import engine
from e2b_compat.bench.rig import Rig, Timings, timed

MANY, FEW = 1_000_000, 10_000
_PAGE, _REQUESTS, _PAGE_ROUNDS = 100, 60, 3
_COMMANDS, _CREATES, _CPU_ROUNDS = 80, 12, 12
_BATCHED_S = 2.2  # By then, all that a command or a kill left waiting has been written.


def page(rig: Rig) -> Timings:
    def request(path: str) -> None:
        connection.request("GET", path, headers={"X-API-Key": rig.client.api_key})
        assert connection.getresponse().read().count(b"sandboxExecutionId") == _PAGE

    rig.stop()
    timings, sandboxes = Timings([], [], {}), {}
    for count in (MANY, FEW):
        path = rig.config.data_dir / f"{count}-events.db"
        sandboxes[count] = rig.runner.run(engine.add_made_up_events(path, "default", count, _PAGE))
        timings.extra[f"size_with_{count}_events_mib"] = path.stat().st_size / 2**20
    for _ in range(_PAGE_ROUNDS):
        for count, samples in ((MANY, timings.measured), (FEW, timings.baseline)):
            with rig.replacing("history.db", f"{count}-events.db"):
                rig.serve(pool_size=0)
                with rig.connection() as connection:
                    read = functools.partial(
                        request, f"/events/sandboxes/{sandboxes[count]}?limit={_PAGE}"
                    )
                    samples += [timed(read) for _ in range(_REQUESTS)]
    return timings


def command_cpu(rig: Rig) -> Timings:
    def measure() -> float:
        with rig.create() as sandbox:
            return _cpu_with_writes(rig, lambda: sandbox.commands.run("true"), _COMMANDS)

    return _on_and_off(rig, measure)


def create_cpu(rig: Rig) -> Timings:
    return _on_and_off(rig, lambda: _cpu_with_writes(rig, lambda: rig.create().kill(), _CREATES))


def _on_and_off(rig: Rig, measure: Callable[[], float]) -> Timings:
    timings, usual = Timings([], [], {}), rig.settings
    try:
        turns = [(usual.history_days, timings.measured), (0, timings.baseline)]
        for _ in range(_CPU_ROUNDS):
            turns.reverse()
            for days, samples in turns:
                rig.stop()
                rig.settings = replace(usual, history_days=days)
                rig.serve(pool_size=0)
                samples.append(measure())
    finally:
        rig.stop()
        rig.settings = usual
    ratios = (on / off for on, off in zip(timings.measured, timings.baseline, strict=True))
    timings.extra["median_ratio_of_neighbouring_turns"] = statistics.median(ratios)
    return timings


def _cpu_with_writes(rig: Rig, work: Callable[[], object], count: int) -> float:
    work()
    time.sleep(_BATCHED_S)
    before = rig.cpu_seconds()
    for _ in range(count):
        work()
    time.sleep(_BATCHED_S)
    return (rig.cpu_seconds() - before) / count
