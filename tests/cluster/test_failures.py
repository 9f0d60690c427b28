"""What a cluster does when one of its parts dies, is cut off, or gives wrong answers."""

import contextlib

import pytest
from e2b import NotFoundException, Sandbox, SandboxException

from tests.support.cluster_base import SLOW
from tests.support.marks import Mark
from tests.support.waiting import PATIENCE, eventually

LOST = "was lost: its node stopped answering"
PROMPTLY = {"timeout": 30 * PATIENCE}  # Only against a hang.


def connect(cluster, sandbox, **options):
    return cluster.request("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", json={}, **options)


def assert_refused(response, cause):
    assert response.status_code == 503 and cause in response.json()["message"], response.text


def await_loss(cluster, sandbox):
    eventually(lambda: sandbox.sandbox_id not in cluster.listed(), 180, interval=0.5)
    with pytest.raises(NotFoundException):
        sandbox.get_info()
    assert LOST in cluster.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["message"]


def health_through(cluster, sandbox, front):
    host = f"49983-{sandbox.sandbox_id}"
    return cluster.request("GET", "/health", host=host, front=front, **PROMPTLY).status_code


def test_a_killed_front_costs_only_its_open_connections(cluster):
    sandbox = cluster.create_on("n1")
    mark, vmms = Mark(sandbox), cluster.vmm_pids("n1")
    waiter = sandbox.commands.run(
        "until [ -e go ]; do sleep .1; done; echo done", background=True, timeout=0
    )
    for index in (0, 1):
        cluster.kill_front(index)
    with pytest.raises(Exception):  # noqa: B017  Its kind depends on the SDK's HTTP client.
        waiter.wait()

    again = Sandbox.connect(sandbox.sandbox_id)
    waiter = again.commands.connect(waiter.pid)
    again.files.write("go", "")
    assert waiter.wait().stdout == "done\n"
    mark.check(again)
    assert cluster.vmm_pids("n1") == vmms


def test_a_killed_node_loses_what_ran_and_its_uploaded_pauses_resume_elsewhere(cluster):
    running, uploaded, local = (cluster.create_on("n1") for _ in range(3))
    marks = Mark(uploaded), Mark(local)
    for each in (uploaded, local):
        each.pause()
        cluster.await_upload(each)
    local.connect(**SLOW)
    marks[1].put(local)
    cluster.stop_store()
    try:
        local.pause()
        cluster.open_only("n1", "n2")
        cluster.kill_node("n1")
    finally:
        cluster.start_store()
    try:
        await_loss(cluster, running)
        history = cluster.get(f"/sandboxes/{running.sandbox_id}/history")
        assert (history["endReason"], history["endDetail"]) == (
            "lost",
            "its node stopped answering",
        )
        assert cluster.states()["n1"] == "gone"
        marks[0].check(uploaded.connect(**SLOW))
        assert cluster.node_of(uploaded) == "n2"
        # The store has an older pause of this one, which must not stand in.
        assert_refused(connect(cluster, local), "has not uploaded it")
    finally:
        cluster.start_node("n1")
    cluster.await_upload(local)
    cluster.open_only("n2")
    marks[1].check(local.connect(**SLOW))


def test_a_partitioned_node_never_runs_a_sandbox_twice_or_brings_back_an_older_state(cluster):
    stranded, travelling = cluster.create_on("n1"), cluster.create_on("n1")
    mark = Mark(travelling)
    for each in (stranded, travelling):
        each.pause()
        cluster.await_upload(each)
    stranded.connect(**SLOW)  # The store still has its pause.
    cluster.open_only("n1", "n2")
    cluster.partition("n1")
    try:
        assert connect(cluster, stranded, **PROMPTLY).status_code in (503, 404)
        await_loss(cluster, stranded)
        assert connect(cluster, stranded).status_code == 404
        assert len(cluster.vmm_pids("n1")) == 1 and not cluster.vmm_pids("n2")
        mark.check_and_renew(travelling.connect(**SLOW))
        travelling.pause()
    finally:
        cluster.heal("n1")

    cluster.open_only("n1")
    assert not cluster.vmm_pids("n1")  # It has ended them before it joined again.
    assert cluster.listed() == {travelling.sandbox_id: "paused"}
    mark.check(travelling.connect(**SLOW))  # And not from the older pause on its own disk.
    assert cluster.node_of(travelling) == "n1"


@pytest.mark.parametrize("outage", ["crashed", pytest.param("frozen", marks=pytest.mark.long)])
def test_sandboxes_run_on_and_keep_their_deadlines_while_the_database_is_down(cluster, outage):
    lasting = cluster.create_on("n1")
    pausing = cluster.create_on("n1", lifecycle={"on_timeout": "pause"})
    ending = cluster.create_on("n2")
    marks = Mark(lasting), Mark(pausing)
    [(lease_s,)] = cluster.sql("SELECT extract(epoch FROM max(expires) - now()) FROM leases")
    leases = cluster.sql("SELECT id FROM leases ORDER BY id")
    for each in (pausing, ending):  # The outage outlasts a lease.
        each.set_timeout(int(lease_s) + 5)

    with getattr(cluster.postgres, outage)():
        for front in (0, 1):  # One of them has never heard of the sandbox.
            assert health_through(cluster, lasting, front) == 204
            assert cluster.request("GET", "/health", front=front).status_code == 204
        marks[0].check_and_renew(lasting)
        create = cluster.request("POST", "/sandboxes", json={"templateID": "base"}, **PROMPTLY)
        assert_refused(create, "database is unavailable")
        pause = cluster.request("POST", f"/sandboxes/{lasting.sandbox_id}/pause", **PROMPTLY)
        assert_refused(pause, "database is unavailable")
        eventually(lambda: not cluster.vmm_pids("n2"), 120)
        eventually(lambda: health_through(cluster, pausing, 0) == 503)
        marks[0].check_and_renew(lasting)

    def listed():
        with contextlib.suppress(AssertionError):
            return cluster.listed()

    eventually(
        lambda: listed() == {lasting.sandbox_id: "running", pausing.sandbox_id: "paused"}, 90
    )
    assert cluster.get(f"/sandboxes/{ending.sandbox_id}/history")["endReason"] == "timeout"
    cluster.open_only("n2")
    marks[0].check(lasting)
    marks[1].check(pausing.connect(**SLOW))
    assert cluster.sql("SELECT id FROM leases ORDER BY id") == leases


def test_only_the_calls_that_need_the_object_store_fail_while_it_is_down(cluster):
    running, far = cluster.create_on("n1"), cluster.create_on("n2")
    marks = Mark(running), Mark(far)
    far.pause()
    cluster.await_upload(far)
    cluster.stop_store()
    try:
        near = cluster.create_on("n1")
        near.pause()
        path = f"/sandboxes/{running.sandbox_id}/snapshots"
        assert_refused(cluster.request("POST", path, json={}, **PROMPTLY), "object store")
        assert_refused(connect(cluster, far, **PROMPTLY), "object store")
        marks[0].check_and_renew(running)
    finally:
        cluster.start_store()
    cluster.await_upload(near)
    marks[1].check(far.connect(**SLOW))
    assert running.create_snapshot(**SLOW).snapshot_id


def test_a_damaged_object_is_detected_and_never_restored(cluster):
    sandbox = cluster.create_on("n1")
    mark, before = Mark(sandbox), cluster.objects()
    sandbox.pause()
    cluster.await_upload(sandbox)
    added = {key: size for key, size in cluster.objects().items() if key not in before}
    cluster.damage(max(added, key=added.get))

    cluster.open_only("n2")
    with pytest.raises(SandboxException, match=r"422.*cannot be used"):
        sandbox.connect(**SLOW)
    assert not cluster.vmm_pids("n2") and cluster.listed() == {sandbox.sandbox_id: "paused"}
    cluster.open_only("n1")  # Which still has a sound copy.
    mark.check(sandbox.connect(**SLOW))
