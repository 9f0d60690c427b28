"""A write that is reported as failed may have landed. `Custody.compare` puts each kind right."""

import contextlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine.cluster.node.custody import Custody
from engine.cluster.node.index import SharedIndex
from engine.errors import Unavailable
from engine.records import Loss, State
from engine.sandboxes.sandbox import Sandbox, keep_nothing
from engine.sandboxes.transitions import Transitions
from engine.store.repository import Put
from engine.util.tasks import Tasks
from tests.support.members import running
from tests.support.records import sandbox_record


class Host:
    """A node's real index, transitions and custody. It stands in for their VMs and store."""

    def __init__(self, node):
        self.node, self.repository = node, node.repository
        self.vms, self.uploads, self.withdrawn, self.released = [], [], [], set()
        self.repository.on_doubtful_pause = self.withdrawn.append
        tables, tasks = node.tables, Tasks()
        self.index = SharedIndex([], tables, keep_nothing, self.repository, node.lease, bool)
        self.transitions = Transitions(
            tables, self, self, None, self.index, tasks, None, None, lambda: None, self
        )
        self.custody = Custody(
            self.repository, self.index, self.transitions, self, tasks, self.uploads.append
        )

    async def commit(self, change, event):
        await self.repository.commit(change, Put(event))

    async def destroy(self, machine, _reason):
        self.vms.remove(machine)

    async def create(self, key):
        sandbox = Sandbox(running(key))
        sandbox.new = True
        self.index.expect(sandbox)
        await self.transitions.commit(sandbox, sandbox.record)
        sandbox.machine = SimpleNamespace(
            id=key, writes=SimpleNamespace(weight=0), exited=SimpleNamespace(done=bool)
        )
        self.vms.append(sandbox.machine)
        return sandbox

    async def claim(self, sandbox):
        async with self.index.exclusive(sandbox):
            return sandbox

    @contextlib.contextmanager
    def losing_the_answer(self):
        self.node.line.loses_next_answer = True
        with pytest.raises(Unavailable, match="answer was lost"):
            yield

    async def repair(self):
        await self.custody.compare()
        held = {key: each.serial for key, each in self.repository.held.items()}
        assert held == await self.repository.leased() and not self.repository.doubtful

    async def events(self):
        return [each.event.kind for each in await self.repository.events(10)]


@pytest.fixture
async def host(members):
    return Host(await members.node("n"))


async def test_a_create_that_landed_with_no_vm_is_ended_as_lost(members, host):
    with host.losing_the_answer():
        await host.create("s")
    assert await members.stored("s") == (running("s"), "n")
    await host.repair()
    assert await members.stored("s") == (None, None)
    assert "cut short" in (await members.records.get(Loss, "s")).reason
    assert await host.events() == ["created", "killed"]


async def test_a_pause_that_landed_is_undone_since_the_vm_runs_on(members, host):
    sandbox = await host.create("s")
    with host.losing_the_answer():
        await host.transitions.commit(sandbox, sandbox_record("s", checkpoint_id="older"))
    assert await members.stored("s") == (sandbox_record("s", checkpoint_id="older"), "n")
    assert host.withdrawn == ["older"]
    await host.repair()
    assert await members.stored("s") == (running("s"), "n")
    assert host.vms == [sandbox.machine] and not host.uploads
    assert await host.events() == ["created", "paused", "resumed"]


async def test_a_resume_that_landed_with_no_vm_is_undone(members, host):
    await members.records.commit(Put(paused := sandbox_record("s")))
    sandbox = await host.claim(await host.index.load("s"))
    with host.losing_the_answer():
        await host.transitions.commit(sandbox, replace(paused, state=State.RUNNING))
    assert await members.stored("s") == (running("s"), "n")
    await host.repair()
    assert await members.stored("s") == (paused, "n")
    assert host.index.idle == {"s": sandbox}
    assert await host.events() == ["resumed", "paused"]


async def test_a_kill_that_landed_ends_the_vm(members, host):
    sandbox, bystander = await host.create("s"), await host.create("bystander")
    with host.losing_the_answer():
        await host.transitions.remove(sandbox)
    assert len(host.vms) == 2
    await host.repair()
    assert sandbox.gone and host.vms == [bystander.machine]
    assert await members.stored("s") == (None, None)
    assert await host.events() == ["created", "created", "killed"]


async def test_a_claim_that_landed_is_let_go_of(members, host):
    await members.records.commit(Put(paused := sandbox_record("s")))
    sandbox = await host.index.load("s")
    with host.losing_the_answer():
        await host.claim(sandbox)
    assert await members.stored("s") == (paused, "n")
    await host.repair()
    assert await members.stored("s") == (paused, None)


async def test_a_change_that_is_under_way_is_left_alone(members, host):
    sandbox = await host.create("s")
    async with sandbox.lock:
        with host.losing_the_answer():
            await host.transitions.commit(sandbox, changed := running("s", deadline=1.0))
        await host.custody.compare()
        assert await members.stored("s") == (changed, "n")
    await host.repair()
    assert await members.stored("s") == (running("s"), "n")


async def test_a_node_whose_lease_is_gone_ends_its_vms_and_writes_nothing(members, host):
    await members.records.commit(Put(paused := sandbox_record("paused")))
    await host.claim(await host.index.load("paused"))
    await host.create("s")
    await host.node.lease.give_up()
    await host.custody.abandon_all()
    assert not (host.vms or host.repository.held or host.index.idle)
    assert await members.stored("s") == (running("s"), None)
    assert await members.stored("paused") == (paused, None)
