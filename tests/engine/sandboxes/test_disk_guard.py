"""The disk guard's decisions, at write speeds that an emulated guest cannot reliably reach."""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from engine.sandboxes.disk_guard import DiskGuard, heaviest
from engine.store.space import Space
from engine.vm.writes import Writes

RESERVE_MIB = 768  # One this small is the same on any filesystem.
MIB = 2**20


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


class Guest:
    stall, stalled_at, waiting_for_room = None, 0.0, False

    def __init__(self, clock):
        self.clock, self.writes = clock, Writes()

    def count_writes(self):
        """Do nothing, because `Host.tick` has already counted the writes."""

    def set_stall(self, reason):
        if reason != self.stall:
            self.stall, self.stalled_at = reason, self.clock.now


class Host:
    """A store with one guest in it."""

    def __init__(self, clock, free_mib):
        self.clock, self.free_mib, self.guest = clock, free_mib, Guest(clock)
        volume = SimpleNamespace(root=Path("/"), image=None, free_bytes=lambda: self.free_mib * MIB)
        self.space = Space(volume, RESERVE_MIB)
        machines = SimpleNamespace(in_use=lambda: {self.guest}, settle=mock.AsyncMock())
        tasks = SimpleNamespace(closing=False, spawn=lambda work: work.close())
        self.guard = DiskGuard(machines, self.space, SimpleNamespace(limits={}), None, tasks)

    def tick(self, mib_per_s):
        """A tenth of a second passes, in which the guest writes unless it is stalled."""
        self.clock.now += 0.1
        if not self.guest.stall:
            self.free_mib -= mib_per_s // 10
            self.guest.writes.total += mib_per_s // 10 * MIB
        self.guard._look()

    def wait(self, seconds, mib_per_s=0):
        for _ in range(seconds * 10):
            self.tick(mib_per_s)


@contextlib.contextmanager
def watched_writer(free_mib):
    clock = Clock()
    with (
        mock.patch("engine.sandboxes.disk_guard.time", clock),
        mock.patch("engine.vm.writes.time", clock),
    ):
        host = Host(clock, free_mib + 20)
        host.wait(2, 10)  # The guard looks at each tick only at guests that it has seen write.
        yield host


def test_a_burst_well_above_the_line_stalls_nobody():
    with watched_writer(1900) as host:
        for _ in range(3):
            host.tick(1500)
            assert not host.guest.stall


def test_a_writer_about_to_reach_the_floor_stalls_early_and_continues_if_there_is_room():
    with watched_writer(3000) as host:
        host.tick(6000)
        assert host.guest.stall and host.free_mib == 2400
        host.wait(3)
        assert not host.guest.stall


@given(st.integers(30, 40))
def test_a_writer_that_starts_between_sweeps_stalls_as_soon_as_it_passes_the_line(idle_ticks):
    with watched_writer(1000) as host:
        for _ in range(idle_ticks):
            host.tick(0)
        host.tick(2000)
        assert host.guest.stall


@given(st.integers(1200, 6000), st.integers(100, 5000))
def test_an_endless_writer_stays_stalled_near_the_line_until_room_is_made(free_mib, mib_per_s):
    with watched_writer(free_mib) as host:
        host.wait(70, mib_per_s)
        left_mib = host.free_mib
        assert host.space.floor_mib < left_mib <= RESERVE_MIB * 7 // 4
        host.wait(5, mib_per_s)
        assert host.guest.stall and host.free_mib == left_mib
        host.free_mib = RESERVE_MIB * 7 // 4 + 1
        host.wait(3)
        assert not host.guest.stall


@given(st.lists(st.integers(0, 1000)), st.integers(0, 3000))
def test_no_more_and_no_lighter_writers_are_chosen_than_need_be(amounts, budget):
    weights = dict(enumerate(amounts))
    chosen = heaviest(weights, budget)
    rest = [weight for writer, weight in weights.items() if writer not in chosen]
    assert sum(rest) <= budget
    if chosen:
        lightest = min(map(weights.get, chosen))
        assert lightest >= max(rest, default=0) and sum(rest) + lightest > budget
