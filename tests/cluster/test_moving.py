"""Sandboxes, snapshots and templates that go from one node to another."""

import pytest
from e2b import Sandbox, Template

from tests.support.cluster_base import SLOW
from tests.support.marks import Mark
from tests.support.waiting import eventually


def test_a_sandbox_paused_on_one_node_resumes_on_the_other_as_it_was(cluster):
    sandbox = cluster.create_on("n1")
    mark = Mark(sandbox)
    for name in ("n2", "n1"):
        sandbox.pause()
        cluster.open_only(name)
        sandbox = Sandbox.connect(sandbox.sandbox_id, **SLOW)
        assert cluster.node_of(sandbox) == name and not cluster.vmm_pids(cluster.other(name))
        mark.check_and_renew(sandbox)


def test_an_idle_pause_uploads_at_most_5_mib(cluster):
    sandbox = cluster.create_on("n1")
    sandbox.commands.run("true")
    before = cluster.objects()
    sandbox.pause()
    cluster.await_upload(sandbox)
    uploaded = sum(size for key, size in cluster.objects().items() if key not in before)
    print(f"The pause uploaded {uploaded / 2**20:.2f} MiB")
    assert 0 < uploaded <= 5 * 2**20


def test_traffic_wakes_a_sandbox_on_another_node(cluster):
    sandbox = cluster.create_on("n1", lifecycle={"on_timeout": "pause", "auto_resume": True})
    mark = Mark(sandbox)
    sandbox.pause()
    cluster.open_only("n2")
    mark.check_and_renew(sandbox)  # Its front still takes it for running on the first node.
    assert cluster.node_of(sandbox) == "n2"


def test_a_snapshot_and_a_template_made_on_one_node_start_on_the_other(cluster):
    sandbox = cluster.create_on("n1")
    mark, snapshot = Mark(sandbox), sandbox.create_snapshot(**SLOW)
    sandbox.kill()
    Template.build(Template().from_template("base").run_cmd("echo built > ~/made"), "made-on-n1")

    with cluster.create_on("n2", snapshot.snapshot_id) as copy:
        assert cluster.node_of(copy) == "n2"
        mark.check_and_renew(copy)
    with cluster.create_on("n2", "made-on-n1") as built:
        assert built.files.read("/home/user/made") == "built\n"
    assert "n2 Booting the made-on-n1" not in cluster.logs()


def test_a_drain_moves_every_sandbox_and_loses_none(cluster):
    running = [cluster.create_on("n1") for _ in range(2)]
    paused = cluster.create_on("n1")
    marks = {each: Mark(each) for each in (*running, paused)}
    ends = [each.get_info().end_at for each in running]
    paused.pause()
    cluster.open_only("n1", "n2")

    assert [each["state"] for each in cluster.operator("nodes", "drain", "n1")] == ["drained"]
    assert not cluster.vmm_pids("n1")
    eventually(lambda: cluster.node_of(running[0]) == "n2", 120)  # With no request to prompt it.
    paused.connect(**SLOW)
    for sandbox, mark in marks.items():
        mark.check_and_renew(sandbox)
        assert cluster.node_of(sandbox) == "n2"
    for sandbox, end in zip(running, ends, strict=True):
        assert abs((sandbox.get_info().end_at - end).total_seconds()) < 30


@pytest.mark.long
def test_a_drain_waits_while_no_other_node_is_open(cluster):
    sandbox = cluster.create_on("n1")
    mark, logged = Mark(sandbox), len(cluster.logs())
    cluster.cli("nodes", "drain", "n1", "--no-wait")
    eventually(lambda: "The drain is waiting, as no open node" in cluster.logs()[logged:])
    mark.check_and_renew(sandbox)
    assert cluster.node_of(sandbox) == "n1"
    cluster.cli("nodes", "uncordon", "n2")
    eventually(lambda: cluster.node_of(sandbox) == "n2", 120)
    mark.check_and_renew(sandbox)


def test_a_restart_of_a_node_ends_no_sandbox(cluster):
    sandbox = cluster.create_on("n1")
    mark, vmms = Mark(sandbox), cluster.vmm_pids("n1")
    cluster.restart_node("n1")
    mark.check_and_renew(sandbox)
    assert cluster.vmm_pids("n1") == vmms
