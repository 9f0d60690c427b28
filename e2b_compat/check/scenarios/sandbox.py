"""Making, finding and ending sandboxes."""

import asyncio

import e2b

from e2b_compat.check.trial import Trial, expect, output, raising, sdk, until


def create_and_kill(trial: Trial) -> None:
    sandbox = trial.sandbox(envs={"WORD": "hello"}, metadata={"name": trial.name}, secure=True)
    expect("a variable", output(sandbox, "echo $WORD"), "hello")
    expect("the metadata", sandbox.get_info().metadata, {"name": trial.name})
    expect("is_running", e2b.Sandbox.connect(sandbox.sandbox_id).is_running())
    expect("kill", sandbox.kill())
    expect("is_running after kill", sandbox.is_running(), False)
    expect("a second kill", sandbox.kill(), False)


def async_client(trial: Trial) -> None:
    async def use() -> str:
        sandbox = trial.own(await e2b.AsyncSandbox.create())
        await sandbox.files.write("note", "text")
        return str((await sandbox.commands.run("cat note")).stdout)

    expect("the output", asyncio.run(use()), "text")


def timeout(trial: Trial) -> None:
    sandbox = trial.sandbox()
    sandbox.set_timeout(1)
    until("the sandbox to end", lambda: not sandbox.is_running())
    with raising(e2b.SandboxException, "connecting to an ended sandbox"):
        e2b.Sandbox.connect(sandbox.sandbox_id).commands.run("true")


def listing(trial: Trial) -> None:
    query = sdk("SandboxQuery")(metadata={"name": trial.name})
    listed = sdk("Sandbox.list", "limit")
    made = {trial.sandbox(metadata={"name": trial.name}).sandbox_id for _ in range(2)}
    pages = listed(query=query, limit=1)
    found = pages.next_items()
    expect("the first page's length", len(found), 1)
    while pages.has_next:
        found += pages.next_items()
    expect("the sandboxes", {each.sandbox_id for each in found}, made)


def size(trial: Trial) -> None:
    sandbox = trial.sandbox(cpu_count=2, memory_mb=512)
    info = sandbox.get_info()
    expect("the size", (info.cpu_count, info.memory_mb), (2, 512))
    expect("nproc", output(sandbox, "nproc"), "2")


def idempotency(trial: Trial) -> None:
    first, second = (trial.sandbox(idempotency_key=trial.name) for _ in range(2))
    expect("the repeated create's sandbox", second.sandbox_id, first.sandbox_id)


def metrics(trial: Trial) -> None:
    sample = until("a sample", sdk("get_metrics", root=trial.sandbox()))[-1]
    expect("memory in use", 0 < sample.mem_used <= sample.mem_total)
