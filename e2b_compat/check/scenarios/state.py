"""Pausing, snapshots and forks."""

from typing import Any

import e2b

from e2b_compat.check.trial import PATIENCE_S, Trial, expect, output, sdk, until


def pause_and_resume(trial: Trial) -> None:
    sandbox, pid = _busy(trial)
    sdk("pause" if hasattr(sandbox, "pause") else "beta_pause", root=sandbox)()
    expect("the state", sandbox.get_info().state, "paused")
    _expect_carried_over(e2b.Sandbox.connect(sandbox.sandbox_id), pid)


def pause_filesystem_only(trial: Trial) -> None:
    sandbox, _ = _busy(trial)
    sdk("pause", "mode", root=sandbox)(mode="filesystem")
    sandbox.connect(request_timeout=PATIENCE_S)
    expect(
        "the file, and the processes", output(sandbox, "cat note; ! pgrep -f 'slee[p] 6'"), "kept"
    )


def auto_pause(trial: Trial) -> None:
    sandbox = trial.sandbox(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.set_timeout(1)
    until("the pause", lambda: sandbox.get_info().state == "paused")
    expect("a command that resumes it", output(sandbox, "echo awake"), "awake")


def snapshots(trial: Trial) -> None:
    delete, (sandbox, pid) = sdk("Sandbox.delete_snapshot"), _busy(trial)
    snapshot = sandbox.create_snapshot().snapshot_id
    trial.callback(delete, snapshot)
    expect(
        "the list", [each.snapshot_id for each in sandbox.list_snapshots().next_items()], [snapshot]
    )
    _expect_carried_over(trial.sandbox(snapshot), pid)


def fork(trial: Trial) -> None:
    sandbox, pid = _busy(trial)
    children = sdk("fork", root=sandbox)(count=2, timeout=PATIENCE_S, request_timeout=PATIENCE_S)
    made = [trial.own(each) for each in children if not isinstance(each, Exception)]
    expect("the children", made, children)
    made[0].files.write("note", "changed")
    _expect_carried_over(made[1], pid)


def _busy(trial: Trial) -> tuple[Any, int]:
    sandbox = trial.sandbox()
    sandbox.files.write("note", "kept")
    handle = sandbox.commands.run("sleep 600", background=True, timeout=0)
    handle.disconnect()
    return sandbox, handle.pid


def _expect_carried_over(sandbox: Any, pid: int) -> None:
    expect("the file, and the process", output(sandbox, f"cat note; kill -0 {pid}"), "kept")
