"""Rows for making, pausing and listing sandboxes."""

import time
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

import engine
from e2b_compat.bench import commands
from e2b_compat.bench.rig import PATIENCE_S, Rig, Timings, timed
from e2b_compat.services.credentials import DEFAULT_TEAM

CREATES, RESUMES, PAUSES, ROUNDS = 40, 60, 10, 9
BURST, FORKS = 20, 10
SETTLE_S = 0.3  # For the last VM's removal, which the kernel finishes in the background.


def create_warm(rig: Rig) -> Timings:
    rig.serve(pool_size=2)
    timings = _creates(rig)
    timings.extra.update(commands.beside_a_refill(rig))
    return timings


def create_cold(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    return _creates(rig)


def _creates(rig: Rig) -> Timings:
    measured, baseline, first_results = [], [], []
    for _ in range(CREATES):
        time.sleep(SETTLE_S)
        began = time.perf_counter()
        with rig.create() as sandbox:
            measured.append(time.perf_counter() - began)
            sandbox.commands.run("true")
            first_results.append(time.perf_counter() - began)
        rig.await_pool()
        time.sleep(SETTLE_S)
        baseline.append(rig.bare_restores(1))
    first_result_ms = sorted(first_results)[CREATES // 2] * 1000
    return Timings(measured, baseline, {"with_first_command_ms": first_result_ms})


def resume(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    for _ in range(RESUMES):
        with rig.create() as sandbox:
            sandbox.commands.run("true")
            sandbox.pause()
            time.sleep(SETTLE_S)
            timings.measured.append(timed(sandbox.connect))
        time.sleep(SETTLE_S)
        timings.baseline.append(rig.bare_restores(1))
    return timings


def burst(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    with ThreadPoolExecutor(BURST) as threads:
        for _ in range(ROUNDS):
            began = time.perf_counter()
            sandboxes = list(threads.map(lambda _: rig.create(), range(BURST)))
            timings.measured.append(time.perf_counter() - began)
            for sandbox in sandboxes:
                sandbox.kill()
            _await_removals(rig)
            timings.baseline.append(rig.bare_restores(BURST))
            _await_removals(rig)
    return timings


def fork(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    for _ in range(ROUNDS):
        with rig.create() as parent:
            began = time.perf_counter()
            children = parent.fork(count=FORKS, timeout=3600, request_timeout=PATIENCE_S)
            timings.measured.append(time.perf_counter() - began)
            for child in children:
                if isinstance(child, Exception):
                    raise child
                child.kill()
        _await_removals(rig)
        with rig.bare_vm() as vm:
            saved, seconds = rig.runner.run(rig.bare.checkpoint(vm, rig.base))
            timings.baseline.append(seconds + rig.bare_restores(FORKS, saved))
        _await_removals(rig)
    return timings


def _await_removals(rig: Rig) -> None:
    """A kill answers before its VM is removed, and that work must not slow the next sample."""
    while any(rig.config.data_dir.glob("store/vms/*")):
        time.sleep(SETTLE_S)
    time.sleep(SETTLE_S)


def pause(rig: Rig) -> Timings:
    rig.serve(pool_size=0)
    timings = Timings([], [])
    for _ in range(PAUSES):
        for memory_mib, samples in ((2048, timings.measured), (512, timings.baseline)):
            with rig.create(memory_mb=memory_mib) as sandbox:
                time.sleep(SETTLE_S)
                samples.append(timed(sandbox.pause))
    return timings


def listing(rig: Rig) -> Timings:
    def pages(more: int) -> list[float]:
        rig.stop()
        rig.runner.run(engine.add_paused_records(rig.config.data_dir, DEFAULT_TEAM, more))
        rig.serve(pool_size=0)
        return [timed(lambda: Sandbox.list(limit=100).next_items()) for _ in range(100)]

    baseline = pages(1000)
    return Timings(pages(9000), baseline)
