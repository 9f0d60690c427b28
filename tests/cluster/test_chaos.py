"""Random operations under random faults, checked against a ledger of what was acknowledged."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxNotFoundException

from tests.support.cluster_base import SLOW
from tests.support.waiting import eventually

SEED = int(os.environ.get("TEST_SEED", 1))
CLIENTS, SANDBOXES_EACH = 3, 2
OPERATIONS_IN_A_FAULT, OPERATIONS_BETWEEN = 9, 12
PLACES = ("/dev/shm", "/home/user")  # Memory and disk.


class Entry:
    """What may be true of one sandbox. A call that fails may still have taken effect."""

    def __init__(self, sandbox, began):
        self.sandbox, self.states = sandbox, {"running"}
        self.running_since, self.node = began, None
        self.tried, self.acknowledged = set(), set()

    def expect(self, state):
        if state == "running" and "running" not in self.states:
            self.running_since = time.monotonic()
        self.states.add(state)
        self.node = None if state == "running" else self.node

    def check_files(self):
        for place in PLACES:
            found = {each.path for each in self.sandbox.files.list(place, **SLOW)}
            acknowledged = {each for each in self.acknowledged if each.startswith(place)}
            assert acknowledged <= {each for each in found if "/write-" in each} <= self.tried


class Ledger:
    def __init__(self, cluster):
        self.cluster, self.entries, self.stopping = cluster, [], threading.Event()
        self.attempts = self.successes = self.losses = 0
        self.deadly = dict.fromkeys(cluster.nodes, 0)  # Until when a node could lose sandboxes.

    def run_client(self, number):
        chance, own = random.Random(f"{SEED} {number}"), []
        while not self.stopping.is_set():
            own = [each for each in own if each.states != {"gone"}]
            entry = chance.choice(own) if len(own) == SANDBOXES_EACH else None
            try:
                if entry is None:
                    own.append(self.create())
                else:
                    self.choose(chance, entry)(entry)
                self.successes += 1
            except AssertionError:
                raise
            except SandboxNotFoundException:
                self.note_end(entry)
            except Exception as error:
                print(f"client {number}: {error!r:.200}")
                self.stopping.wait(0.5)
            self.attempts += 1

    def choose(self, chance, entry):
        if entry.states != {"running"}:
            return chance.choices([self.connect, self.pause, self.kill], [8, 1, 1])[0]
        operations = [self.write, Entry.check_files, self.pause, self.connect, self.kill]
        return chance.choices(operations, [8, 4, 6, 1, 1])[0]

    def create(self):
        began = time.monotonic()
        self.entries.append(entry := Entry(Sandbox.create(timeout=3600, **SLOW), began))
        self.locate(entry)
        return entry

    def locate(self, entry):
        with contextlib.suppress(Exception):  # The database may be down.
            entry.node = self.cluster.node_of(entry.sandbox)

    def write(self, entry):
        for place in PLACES:
            entry.tried.add(path := f"{place}/write-{len(entry.tried)}")
            entry.sandbox.files.write(path, "", **SLOW)
            entry.acknowledged.add(path)

    def pause(self, entry):
        entry.expect("paused")
        entry.sandbox.pause(**SLOW)
        entry.states &= {"paused", "gone"}

    def connect(self, entry):
        entry.expect("running")
        entry.sandbox.connect(timeout=3600, **SLOW)
        entry.states &= {"running", "gone"}
        self.locate(entry)

    def kill(self, entry):
        was_allowed = "gone" in entry.states
        entry.expect("gone")
        if not entry.sandbox.kill(**SLOW) and not was_allowed and self.was_lost(entry):
            self.require_cause(entry)
        entry.states = {"gone"}

    def was_lost(self, entry):
        sql = "SELECT FROM losses WHERE id = $1"
        return bool(self.cluster.sql(sql, entry.sandbox.sandbox_id))

    def note_end(self, entry):
        if "gone" not in entry.states:
            self.require_cause(entry)
        entry.states = {"gone"}

    def require_cause(self, entry):
        """Only what may have run on a node while it was dead or cut off may be lost."""
        nodes = [entry.node] if entry.node else self.cluster.nodes
        exposed = any(self.deadly[name] >= entry.running_since for name in nodes)
        assert "running" in entry.states and exposed, vars(entry)
        self.losses += 1


class Faults:
    def __init__(self, cluster, ledger, clients):
        self.cluster, self.ledger, self.clients = cluster, ledger, clients

    def wait_for(self, counter, more):
        def reached():
            for each in self.clients:
                assert not each.done(), each.result()
            return getattr(self.ledger, counter) >= goal

        goal = getattr(self.ledger, counter) + more
        eventually(reached, 300)

    def let_clients_try(self):
        self.wait_for("attempts", OPERATIONS_IN_A_FAULT)

    def settle(self):
        def reopened():
            with contextlib.suppress(Exception):
                self.cluster.open_only(*self.cluster.nodes)
                return True

        eventually(reopened, 300)
        self.wait_for("successes", OPERATIONS_BETWEEN)

    @contextlib.contextmanager
    def deadly(self, name):
        self.ledger.deadly[name] = float("inf")
        yield
        self.settle()
        self.ledger.deadly[name] = time.monotonic()

    def kill_front(self, name):
        self.cluster.kill_front(self.cluster.nodes.index(name))

    def restart_node(self, name):
        self.cluster.restart_node(name)

    def kill_node(self, name):
        with self.deadly(name):
            self.cluster.kill_node(name)
            try:
                self.let_clients_try()
            finally:
                self.cluster.start_node(name)

    def partition(self, name):
        with self.deadly(name):
            self.cluster.partition(name)
            try:
                eventually(lambda: self.cluster.states()[name] == "gone", 180, interval=0.5)
            finally:
                self.cluster.heal(name)

    def drain(self, name):
        self.cluster.cli("nodes", "drain", name)
        for entry in self.ledger.entries:
            entry.node = None

    def crash_database(self, _name):
        with self.cluster.postgres.crashed():
            self.let_clients_try()

    def freeze_database(self, _name):
        """Its clients give up, and then their last writes land."""
        with self.cluster.postgres.frozen():
            self.let_clients_try()

    def stop_store(self, _name):
        self.cluster.stop_store()
        try:
            self.let_clients_try()
        finally:
            self.cluster.start_store()


FAULTS = [
    *(Faults.kill_front, Faults.restart_node, Faults.kill_node, Faults.partition, Faults.drain),
    *(Faults.crash_database, Faults.freeze_database, Faults.stop_store),
]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_random_operations_under_random_faults_lose_and_leak_nothing(cluster):
    chance, ledger = random.Random(SEED), Ledger(cluster)
    with ThreadPoolExecutor(CLIENTS) as threads:
        faults = Faults(
            cluster, ledger, [threads.submit(ledger.run_client, n) for n in range(CLIENTS)]
        )
        try:
            faults.settle()
            for fault in chance.sample(FAULTS, len(FAULTS)):
                print(time.strftime("%X"), fault.__name__, name := chance.choice(cluster.nodes))
                fault(faults, name)
                faults.settle()
        finally:
            ledger.stopping.set()
    for each in faults.clients:
        each.result()

    cluster.assert_consistent()
    listed = cluster.listed()
    for entry in ledger.entries:
        if (state := listed.get(entry.sandbox.sandbox_id, "gone")) == "gone":
            ledger.note_end(entry)
        else:
            assert state in entry.states, vars(entry)
            ledger.connect(entry)
            entry.check_files()
    print(f"{ledger.successes} of {ledger.attempts} acknowledged, {ledger.losses} lost with a node")

    cluster.clear()
    for entry in ledger.entries:
        path = f"/events/sandboxes/{entry.sandbox.sandbox_id}?types=sandbox.lifecycle.killed"
        assert len(cluster.get(path)) == 1
    assert cluster.sql("SELECT id FROM sandboxes UNION SELECT name FROM turns") == []
    eventually(
        lambda: not any(each["pending_uploads"] for each in cluster.operator("nodes", "list"))
    )
