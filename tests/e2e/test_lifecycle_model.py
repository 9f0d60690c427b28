"""Random histories of real sandboxes, which must follow the table of the lifecycle."""

import contextlib
import sqlite3
from dataclasses import dataclass

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import e2b_compat
from engine.sandboxes.lifecycle import TRANSITIONS, Change, allows
from engine.sandboxes.lifecycle import Phase as State
from tests.support.waiting import eventually

ON_DISK, IN_MEMORY = "/home/user/value", "/dev/shm/value"
MAX_ALIVE = 4
picks = st.integers(0, 5)


@dataclass
class Model:
    handle: Sandbox
    value: str
    state: State = State.RUNNING
    template: str | None = None


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.server, self.sandboxes, self.snapshots, self.writes = server, [], {}, 0

    def pick(self, index):
        return self.sandboxes[index % len(self.sandboxes)]

    def stored_state(self, model):
        with contextlib.closing(sqlite3.connect(self.server.data / "sandboxes.db")) as database:
            query = "SELECT record ->> 'state' FROM sandboxes WHERE id = ?"
            return database.execute(query, [model.handle.sandbox_id]).fetchone()[0]

    def has_room(self):
        return sum(each.state != "ended" for each in self.sandboxes) < MAX_ALIVE

    def attempt(self, model, change, operation):
        """Run `operation`, and expect what the table says: a new state, or a refusal."""
        if allows(model.state, change):
            model.state = TRANSITIONS[model.state][change]
            return operation() or True
        with pytest.raises(
            SandboxNotFoundException if model.state == "ended" else SandboxException
        ):
            operation()
        return None

    @initialize()
    def create(self):
        self.sandboxes.append(
            Model(Sandbox.create(timeout=3600, lifecycle={"on_timeout": "pause"}), "")
        )
        self.write(-1)

    @precondition(lambda self: all(each.state == "ended" for each in self.sandboxes))
    @rule()
    def create_another(self):
        self.sandboxes.clear()
        self.create()

    @rule(index=picks)
    def write(self, index):
        if (model := self.pick(index)).state == "running":
            self.writes += 1
            model.value = str(self.writes)
            model.handle.files.write_files(
                [{"path": path, "data": model.value} for path in (ON_DISK, IN_MEMORY)]
            )

    @rule(index=picks)
    def pause(self, index):
        model = self.pick(index)
        if model.state == "paused":
            assert not model.handle.pause()  # The SDK turns this refusal into False.
        else:
            self.attempt(model, Change.PAUSE, model.handle.pause)

    @rule(index=picks)
    def time_out(self, index):
        model = self.pick(index)
        if self.attempt(model, Change.ADJUST, lambda: model.handle.set_timeout(0)):
            model.state = TRANSITIONS[model.state][Change.PAUSE]
            eventually(lambda: self.server.listed()[model.handle.sandbox_id] == "paused")

    @rule(index=picks)
    def set_retention(self, index):
        model = self.pick(index)
        path = f"/sandboxes/{model.handle.sandbox_id}/paused-retention"
        reply = self.server.request("PUT", path, json={"pausedRetentionSeconds": 86400})
        assert reply.status_code == (204 if allows(model.state, Change.SET_RETENTION) else 404)

    @rule(index=picks)
    def connect(self, index):
        model = self.pick(index)
        self.attempt(model, Change.CONNECT, lambda: model.handle.connect(timeout=3600))

    @rule(index=picks)
    def kill(self, index):
        model = self.pick(index)
        assert model.handle.kill() == allows(model.state, Change.END)
        model.state = TRANSITIONS[model.state].get(Change.END, model.state)

    @precondition(has_room)
    @rule(index=picks)
    def fork(self, index):
        model = self.pick(index)
        if forks := self.attempt(model, Change.SAVE, lambda: model.handle.fork(timeout=3600)):
            self.sandboxes.append(Model(forks[0], model.value, template=model.template))

    @rule(index=picks)
    def snapshot(self, index):
        model = self.pick(index)
        if snapshot := self.attempt(model, Change.SAVE, model.handle.create_snapshot):
            self.snapshots[snapshot.snapshot_id] = (model, model.value)

    @precondition(lambda self: self.snapshots)
    @rule(index=picks, action=st.sampled_from(["create", "rollback", "delete"]))
    def use_snapshot(self, index, action):
        name = list(self.snapshots)[index % len(self.snapshots)]
        source, value = self.snapshots[name]
        if action == "create" and self.has_room():
            handle = Sandbox.create(name, timeout=3600, lifecycle={"on_timeout": "pause"})
            self.sandboxes.append(Model(handle, value, template=name))
        elif action == "rollback" and allows(source.state, Change.ROLL_BACK):
            self.attempt(source, Change.ROLL_BACK, lambda: e2b_compat.rollback(source.handle, name))
            source.value = value
        elif any(each.template == name and each.state != "ended" for each in self.sandboxes):
            with pytest.raises(SandboxException, match="based on it"):
                Sandbox.delete_snapshot(name)
        else:
            assert Sandbox.delete_snapshot(name)
            del self.snapshots[name]

    @rule(crash=st.booleans())
    def restart(self, crash):
        self.server.crash() if crash else self.server.stop()
        for model in self.sandboxes:
            if not crash and allows(model.state, Change.SUSPEND):
                suspended = TRANSITIONS[model.state][Change.SUSPEND]
                assert self.stored_state(model) == suspended
                model.state = TRANSITIONS[suspended][Change.CONNECT]
        self.server.start()

    @invariant()
    def the_server_agrees(self):
        alive = {
            each.handle.sandbox_id: each.state for each in self.sandboxes if each.state != "ended"
        }
        assert self.server.listed() == alive
        assert {each.snapshot_id for each in Sandbox.list_snapshots().next_items()} == set(
            self.snapshots
        )
        for model in self.sandboxes:
            assert model.handle.is_running() == (model.state == "running")
            if model.state == "running":
                assert [model.handle.files.read(path) for path in (ON_DISK, IN_MEMORY)] == [
                    model.value
                ] * 2
        self.server.assert_consistent()

    def teardown(self):
        self.server.clear()


def test_the_lifecycle_follows_its_model(server):
    known = server.checkpoints()
    budget = settings(
        max_examples=8,
        stateful_step_count=25,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Lifecycle(server), settings=budget)
    eventually(lambda: server.checkpoints() <= known)
