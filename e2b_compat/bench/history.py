"""Rows for what the history costs: to read when it is large, and to write at all."""

import contextlib
import functools
from collections.abc import Callable

from msgspec.structs import replace

import engine
from e2b_compat.bench.rig import Rig, Timings, timed

MANY, FEW = 1_000_000, 10_000
_PAGE, _REQUESTS, _PAGE_ROUNDS = 100, 60, 3
# A round is long enough to include the writing of several batches.
_COMMANDS, _CREATES, _CPU_ROUNDS = 160, 20, 9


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
    with _second_without_history(rig) as other, rig.create() as on, other.create() as off:
        sandboxes = {rig: on, other: off}
        return _in_turns(rig, other, lambda each: sandboxes[each].commands.run("true"), _COMMANDS)


def create_cpu(rig: Rig) -> Timings:
    with _second_without_history(rig) as other:
        return _in_turns(rig, other, lambda each: each.create().kill(), _CREATES)


def _second_without_history(rig: Rig) -> contextlib.AbstractContextManager[Rig]:
    rig.stop()  # So that both are new processes.
    rig.serve(pool_size=0)
    return rig.second_server(replace(rig.settings, history_days=0))


def _in_turns(on: Rig, off: Rig, work: Callable[[Rig], object], count: int) -> Timings:
    """Swap servers after every call, since a host's speed drifts by more than history costs."""
    samples: dict[Rig, list[float]] = {on: [], off: []}
    for _ in range(1 + _CPU_ROUNDS):
        before = {each: each.cpu_seconds() for each in samples}
        for _ in range(count):
            for each in samples:
                work(each)
        for each, times in samples.items():
            times.append((each.cpu_seconds() - before[each]) / count)
    return Timings(samples[on][1:], samples[off][1:])  # The first round only warms them up.
