"""Control planes that share a database, in front of an engine that starts no VM."""

import asyncio
import contextlib
import time

import httpx
import pytest

from e2b_compat.cluster.shared import assembly, open_services
from e2b_compat.control.app import ControlPlane
from e2b_compat.services.history_settings import DEFAULT_HISTORY
from engine import Census, EventRecord, LifecycleEvent, PostResult
from engine.cluster import Keyring, Postgres, migrate_records
from engine.records import SandboxSummary
from tests.support.records import SHAPE, sandbox_record
from tests.support.waiting import PATIENCE, until

HOOKS = "/events/webhooks"
HOOK = {
    "name": "hook",
    "url": "http://first.test/",
    "events": ["sandbox.lifecycle.created"],
    "signatureSecret": "secret",
}


class FakeEngine:
    """`create` and `erase` wait until `gate` is set. `create` then raises `failure`, if any."""

    def __init__(self):
        self.created, self.erased, self.halted, self.events, self.posts = [], [], [], [], []
        self.gate, self.failure = asyncio.Event(), None
        self.gate.set()

    async def create(self, owner, template, options, **_):
        self.created.append(record := sandbox_record(f"s{len(self.created)}", owner))
        await self.gate.wait()
        if self.failure:
            raise self.failure
        return record

    async def erase(self, owner):
        self.erased.append(owner)
        await self.gate.wait()

    async def halt(self, owner):
        self.halted.append(owner)

    def emit(self, kind="created"):
        number = len(self.events) + 1
        sandbox = SandboxSummary(f"s{number}", "base", None, "build", 1, {"a": "\0"})
        event = LifecycleEvent(time=time.time(), kind=kind, shape=SHAPE, run_started_at=0)
        self.events.append(EventRecord(f"e{number}", "default", sandbox, event, number))

    async def lifecycle_events(self, owner, query, limit):
        return self.events[::-1][:limit]

    async def next_lifecycle_events(self, owner, after):
        await until(lambda: self.events[after:], timeout=600)
        return self.events[after:]

    async def post(self, owner, url, headers, body):
        self.posts.append((url, headers, body))
        return PostResult(200, body=b"\0")

    async def census(self, owners):
        return {owner: Census(0, 0, 0, 0, 0) for owner in owners}

    async def built_in_statuses(self):
        return []

    async def free_mib(self):
        return 1

    async def totals(self, owners):
        return {}


class Caller:
    def __init__(self, services):
        self.services, self.key, self.operator_key = services, None, None

    async def publish(self, key, operator_key):
        self.key, self.operator_key = key, operator_key

    async def __call__(self, method, path, body=None, *, key=None, headers=()):
        usual = self.operator_key if path.startswith("/operator/") else self.key
        transport = httpx.ASGITransport(ControlPlane(self.services))
        async with httpx.AsyncClient(transport=transport, base_url="http://api.test") as client:
            headers = {"x-api-key": key or usual, **dict(headers)}
            return await client.request(method, path, json=body, headers=headers)

    async def json(self, *request, **options):
        return (await self(*request, **options)).raise_for_status().json()

    async def status(self, *request, **options):
        return (await self(*request, **options)).status_code

    async def create(self, key, template="base"):
        headers = {"idempotency-key": key}
        return await self("POST", "/sandboxes", {"templateID": template}, headers=headers)

    async def metrics(self):
        headers = {"authorization": f"Bearer {self.services.credentials.metrics_key}"}
        return (await self("GET", "/metrics", headers=headers)).raise_for_status().text

    async def freeze(self):
        """End the background work, so that other fronts take this one for dead."""
        await self.services.tasks.stop_loops()


class Cluster:
    def __init__(self, database, keyring, stack):
        self.database, self.keyring, self.stack = database, keyring, stack
        self.engine = FakeEngine()

    async def start(self):
        front, stack = Caller(None), contextlib.AsyncExitStack()
        self.stack.push_async_exit(stack)
        front.stop = stack.aclose
        front.services = await stack.enter_async_context(
            open_services(
                self.database, self.keyring, self.engine, "a.test", DEFAULT_HISTORY, front.publish
            )
        )
        return front


@pytest.fixture
async def cluster(postgres, monkeypatch, caplog):
    monkeypatch.setattr(assembly, "_TICK_S", 0.05)
    async with contextlib.AsyncExitStack() as stack:
        database = await Postgres.open(postgres.new_database())
        stack.push_async_callback(database.close)
        await migrate_records(database)
        made = Cluster(database, await Keyring.open(database, b"key"), stack)
        yield made
        made.engine.gate.set()
    # asyncpg drops this error of its own, unread, when a task is cancelled while it connects.
    errors = [each.exc_info[1] for each in caplog.get_records("call") if each.exc_info]
    assert not [each for each in errors if str(each) != "unexpected connection_lost() call"]


@pytest.fixture
async def fronts(cluster):
    return await asyncio.gather(cluster.start(), cluster.start())


@contextlib.asynccontextmanager
async def outage(postgres):
    postgres.crash()
    try:
        yield
    finally:
        await asyncio.to_thread(postgres.start)


async def answer(ask, wanted=bool):
    """Repeat a request until its answer is the one that is wanted."""
    async with asyncio.timeout(30 * PATIENCE):
        while not wanted(found := await ask()):
            await asyncio.sleep(0.02)
    return found
