import asyncio

import pytest

from engine.errors import Unavailable
from engine.util.coalescing import Coalesced
from tests.support.waiting import until


class Reads:
    """Each run lasts until the test settles its future."""

    def __init__(self):
        self.runs, self.coalesced = [], Coalesced(self.run)

    async def run(self):
        assert all(each.done() for each in self.runs), "two runs overlap"
        self.runs.append(run := asyncio.get_running_loop().create_future())
        await run

    async def call(self, callers):
        """Return the callers' tasks, once each waits and a run is under way."""
        tasks = [asyncio.create_task(self.coalesced()) for _ in range(callers)]
        await asyncio.sleep(0)
        await until(lambda: self.runs and not self.runs[-1].done(), interval=0)
        return tasks


async def test_callers_share_the_first_run_that_begins_after_their_calls():
    reads = Reads()
    early = await reads.call(3)
    late = await reads.call(2) + await reads.call(2)
    reads.runs[0].set_result(None)
    await asyncio.gather(*early)
    await until(lambda: len(reads.runs) == 2, interval=0)
    assert not any(each.done() for each in late)
    reads.runs[1].set_result(None)
    await asyncio.gather(*late)
    assert len(reads.runs) == 2


async def test_a_failure_reaches_those_who_wait_behind_it_but_no_later_caller():
    reads = Reads()
    callers = await reads.call(1) + await reads.call(1)
    reads.runs[0].set_exception(Unavailable("down"))
    for caller in callers:
        with pytest.raises(Unavailable):
            await caller
    assert len(reads.runs) == 1
    [later] = await reads.call(1)
    reads.runs[1].set_result(None)
    await later


async def test_a_caller_that_leaves_does_not_end_the_run_for_the_others():
    reads = Reads()
    leaving, staying = await reads.call(2)
    leaving.cancel()
    await asyncio.wait([leaving])
    reads.runs[0].set_result(None)
    await staying
