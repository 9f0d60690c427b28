"""What every implementation of `EngineApi` must do. Add a new one to the fixture `api`.

The engine runs in this process, on the data directory of the shared server, which is stopped.
"""

import asyncio
import contextlib
import json
import socket

import pytest
import pytest_asyncio
from starlette.requests import Request

import engine
from e2b_compat.control import lifecycle
from e2b_compat.control.call import Call
from e2b_compat.control.views import detail_view
from e2b_compat.server.configuration import engine_config, sandbox_variables
from e2b_compat.services.bundle import Services
from e2b_compat.services.credentials import Credentials
from e2b_compat.services.gaps import Gaps
from e2b_compat.services.metrics import Metrics
from e2b_compat.services.reach import reach
from e2b_compat.services.recipes import load_recipe
from engine import Changed, Disconnected, Limits, LogQuery, Note, Options, SandboxQuery, plans, wire
from engine.remote.methods import methods_of
from engine.util import failpoints
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
OPTIONS = Options(timeout_s=3600, variables={"WORD": "private"}, metadata={"kind": "test"})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def local(shared_server):
    if shared_server.running:
        shared_server.stop()
    config = engine_config(shared_server.settings())
    opening = engine.open_engine(
        config, engine.choose_backend(config), [load_recipe("base")], sandbox_variables
    )
    with engine.claim_directory(config.data_dir):
        async with opening as opened:
            yield opened


@pytest_asyncio.fixture(params=["local", "remote"], loop_scope="module")
async def api(request, local):
    if request.param == "local":
        yield local
    else:
        ours, theirs = socket.socketpair()
        serving = asyncio.create_task(engine.serve_calls(theirs, engine.EngineApi, local))
        with contextlib.closing(engine.Client(ours, engine.EngineApi)) as client:
            yield client.proxy
        await serving
    for owner in "ab":
        await local.set_limits(owner, Limits())
        for sandbox in list(local.sandboxes.owned_by(owner)):
            await local.sandboxes.kill(sandbox)
        for template in local.catalog.templates(owner):
            await local.delete_template(owner, template.id)


async def listed(api, owner="a", **query):
    return [each.record.id for each in await api.page(owner, SandboxQuery(**query), None, 100)]


async def guest_of(api, sandbox_id):
    machine_id = (await api.reach(sandbox_id)).record.machine_id
    return engine.Guest(lambda: api.guest_socket(sandbox_id, machine_id))


async def test_a_sandbox_lives_by_its_id_and_events_report_each_change(api):
    made = await api.create("a", "base", OPTIONS)
    name, status = made.id, await api.find(made.id)
    assert status.serving and status.record == made and "private" not in repr(made)
    assert (await api.variables("a", name))["WORD"] == "private"
    guest = await guest_of(api, name)
    assert await guest.call(wire.Hello(), wire.Greeting)
    guest.close(engine.GuestUnavailable())

    await api.set_egress("a", name, engine.make_egress(allow_internet=False))
    assert (await api.describe("a", name)).status.record.options.egress.allow_internet is False
    await api.add_notes(
        [Note(name, made.started_at - 1, "info", "Noted"), Note("no", 0, "info", "")]
    )
    assert (await api.logs("a", name))[0].message == "Noted"
    snapshot = await api.snapshot("a", name, "kept")
    assert await api.snapshots("a", name, "kept", None, 9) == [snapshot]
    [(child, failure)] = await api.fork("a", name, 1, 600)
    assert failure is None and await listed(api, metadata={"kind": "test"}) == [child.id, name]

    await api.pause("a", name)
    for refused in (api.pause("a", name), api.set_timeout("a", name, 9), api.reach(name)):
        with pytest.raises(engine.SandboxPaused):
            await refused
    with pytest.raises(engine.GuestUnavailable):
        await api.guest_socket(name, made.machine_id)
    assert await listed(api, paused=True) == [name]
    running, paused, _, _, _ = (await api.census(["a"]))["a"]
    assert (running, paused) == (1, 1) and (await api.disk_use("a")).saved > 0
    assert await api.vcpus_in_use(["a", "b"]) == {"a": child.shape.vcpus, "b": 0}
    await api.roll_back("a", name, "kept")
    assert [(await api.connect("a", name, 600)).resumed for _ in range(2)] == [True, False]
    assert not await api.kill_if_paused("a", name, 2**33)
    await api.kill("a", name)
    assert await api.find(name) is None

    history = await api.history("a", name)
    assert history.latest.kind == "killed" and await api.ended("a", {"kind": "test"}, None, 1) == [
        history
    ]
    [created] = await api.lifecycle_events("a", engine.EventQuery(name, ("created",)), 9)
    assert created.event == history.created and (await api.logs("a", name))[0].message == "Noted"
    assert (await api.next_lifecycle_events("a", created.number - 1))[0] == created
    assert (await api.totals(["a"]))["a"].ends["request"] and await api.usage(0, 2**33, "day")
    assert (await api.post("a", "http://127.0.0.1:1", {}, b"")).failure == "refused"

    numbers, reasons = [status.as_of], []
    async with contextlib.aclosing(api.events(status.as_of)) as events:
        while len(reasons) < 2:
            numbers.append((event := await anext(events)).number)
            assert isinstance(event, Changed | Disconnected)
            if isinstance(event, Disconnected):
                reasons.append(type(event.reason.error()))
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert reasons == [engine.GuestPaused, engine.GuestUnavailable]


async def test_no_call_reaches_another_owners_sandbox(api):
    name = (await api.create("a", "base", OPTIONS)).id
    values = {"owner": "b", "sandbox_id": name, "timeout_s": 9, "count": 1, "name": None}
    values |= {"snapshot": "x", "before": 2**33, "seconds": None, "egress": engine.Egress()}
    calls = {
        title: {each: values[each] for each in method.parameters if each in values}
        for title, method in methods_of(engine.EngineApi).items()
        if method.parameters[:2] == ["owner", "sandbox_id"]
    }
    assert len(calls) > 12
    for title, arguments in calls.items():
        with pytest.raises(engine.NotFound):
            await getattr(api, title)(**arguments)
    assert await listed(api, "b") == [] and await listed(api) == [name]


async def test_limits_hold_and_what_a_caller_forgot_to_check_is_refused(api):
    for options in (
        Options(timeout_s=float("nan")),
        Options(timeout_s=1, variables={"A=": ""}),
        Options(timeout_s=1, egress=engine.Egress(dns_servers=["127.0.0.1"])),
    ):
        with pytest.raises(engine.InvalidRequest):
            await api.create("a", "base", options)
    with pytest.raises(engine.TemplateMissing) as missing:
        await api.create("a", "absent:tag", OPTIONS)
    assert missing.value.name == "absent"
    with pytest.raises(engine.InvalidRequest, match="not suspended"):
        await api.erase("a")
    await api.set_limits("a", Limits(sandboxes=0))
    with pytest.raises(engine.HostFull, match="maximum number"):
        await api.create("a", "base", OPTIONS)


async def test_the_sandbox_of_a_cancelled_create_is_killed(api, shared_server, monkeypatch):
    monkeypatch.setattr(failpoints, "_DIRECTORY", shared_server.failpoints)
    shared_server.arm("start.committed", "sleep 1")
    creating = asyncio.create_task(api.create("a", "base", OPTIONS))
    await until(lambda: shared_server.fired("start.committed"), interval=0)
    assert creating.cancel()
    await until(lambda: not shared_server.vms())
    assert await listed(api) == []
    assert (await api.ended("a", {}, None, 1))[0].latest.cause.reason == "abandoned"


async def test_a_secrets_value_goes_in_and_never_comes_out(api):
    made = await api.create_secret("a", "Key", "value", {"for": "tests"}, False)
    updated = await api.update_secret("a", "key", "other", None)
    assert await api.secrets("a") == [updated] == [await api.secret("a", made.id)]
    assert (made.ciphertext, updated.ciphertext, updated.version) == (b"", b"", 2)
    with pytest.raises(engine.NotFound):
        await api.secret("b", made.id)
    await api.delete_secret("a", "key")
    assert await api.secrets("a") == []


async def test_a_build_takes_uploads_and_reports_its_outcome(api):
    async def content(*, breaks):
        yield b"archive"
        if breaks:
            raise ConnectionError

    assert [each.name for each in await api.public_templates()] == ["base"]
    job = await api.request_build("a", "built:v1", [], 1, 256, engine.Ceiling(), 0)
    assert await api.own_templates("a") == [await api.template("a", "built")]
    with pytest.raises((ConnectionError, engine.HostError)):
        await api.store_upload("a", "../cut", 0, content(breaks=True))
    await api.store_upload("a", "../whole", 7, content(breaks=False))
    assert [await api.has_upload("a", "built", each) for each in ("../cut", "../whole")] == [
        False,
        True,
    ]

    await api.start_build(
        "a", job.id, plans.BuildPlan("absent", [plans.Step(plans.Run(":"), "RUN")])
    )
    async with asyncio.timeout(60):
        while not (job := await api.build("a", job.id)).finished:
            await asyncio.sleep(0.02)
    [last] = await api.build_log("a", job.id, LogQuery(("error",), 9, backward=True))
    assert "'absent' not found" in job.error and job.error in last.message
    assert (await api.build_history("a")).jobs[-1] == job
    with pytest.raises(engine.NotFound):
        await api.build("b", job.id)
    assert await api.clear_build_cache() >= 7


async def test_a_program_can_still_serve_the_handlers_from_the_engines_own_process(local):
    await local.set_limits("a", Limits())
    metrics = Metrics(local, Gaps())
    services = Services(
        local, Credentials(None, b"key"), None, "a.test", None, Gaps(), metrics, None
    )
    sandbox = await local.sandboxes.create("a", "base", OPTIONS)
    call = Call(
        services, Request({"type": "http", "path_params": {"sandbox": sandbox.id}}), "a", "", b""
    )
    try:
        assert call.sandbox() is sandbox
        reply = json.loads((await lifecycle.describe(call)).body)
        assert reply == detail_view(services, sandbox.record)
        assert b'e2b_compat_sandboxes{state="running",team="a"} 1.0' in metrics.render()
        assert await (await reach(services, sandbox)).call(wire.Hello(), wire.Greeting)
    finally:
        await local.sandboxes.kill(sandbox)
        await services.tasks.stop_loops()
