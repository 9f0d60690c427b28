"""The work that SQLite does for each call, counted in the steps of its virtual machine."""

import pytest

from engine.records import SandboxRecord, State
from engine.store.repository import Charge, Delete, Put, SandboxQuery
from engine.store.sqlite import SqliteRepository
from tests.support.records import sandbox_record

RUNNING = sandbox_record("running", state=State.RUNNING, metadata={"app": "x"})
CALLS = {
    "a page": lambda it: it.page("a", SandboxQuery(), None, 10),
    "a late page": lambda it: it.page("a", SandboxQuery(), (20.0, ""), 10),
    "a late page upwards": lambda it: it.page("a", SandboxQuery(ascending=True), (580.0, ""), 10),
    "by state": lambda it: it.page("a", SandboxQuery(paused=False, metadata={"app": "x"}), None, 9),
    "by metadata": lambda it: it.page("a", SandboxQuery(metadata={"app": "x", "n": "7"}), None, 9),
    "by template": lambda it: it.page("a", SandboxQuery(template_id="other"), None, 10),
    "by time": lambda it: it.page("a", SandboxQuery(started_since=1e9), None, 10),
    "unpaused": lambda it: it.unpaused(),
    "overdue": lambda it: it.overdue(0, 10),
    "referenced": lambda it: it.referenced(["c7", "absent"]),
    "usage": lambda it: it.usage("a"),
    "unsettled": lambda it: it.unsettled("a", [], 10),
    "changes": lambda it: it.commit(Delete(SandboxRecord, "running"), Put(RUNNING)),
}


async def steps_of_each_call(path, count):
    def step():
        steps[name] = steps.get(name, 0) + 1

    repository, changes, steps = await SqliteRepository.open(path), [Put(RUNNING)], {}
    for number in range(count):
        fields = {"checkpoint_id": f"c{number}", "started_at": float(number), "deadline": 9e9}
        record = sandbox_record(f"s{number}", metadata={"app": "x", "n": str(number)}, **fields)
        changes += [Put(record), Charge("a", f"c{number}", [number])]
    await repository.commit(*changes)
    await repository._writer._connection.set_progress_handler(step, 1)
    for connection in (repository._for_lookups, repository._for_searches):
        connection.set_progress_handler(step, 1)
    for name, call in CALLS.items():  # noqa: B007
        await call(repository)
    await repository.close()
    return steps


async def test_no_call_does_more_work_with_four_times_the_records(tmp_path):
    few, many = [await steps_of_each_call(tmp_path / str(n), n) for n in (600, 2400)]
    assert few.keys() == CALLS.keys() and many == pytest.approx(few, rel=0.1)
