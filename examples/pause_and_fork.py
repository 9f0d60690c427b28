"""Pause a sandbox, fork it, and roll it back, while a process runs in it.

Run it with: sudo e2b-compat run -- python examples/pause_and_fork.py
"""

from e2b import Sandbox

import e2b_compat

with Sandbox.create() as sandbox:
    pid = sandbox.commands.run("sleep infinity", background=True, timeout=0).pid
    sandbox.files.write("plan.txt", "first draft")

    sandbox.pause()
    sandbox.connect()
    print("Same process after a pause:", [each.pid for each in sandbox.commands.list()] == [pid])

    for number, fork in enumerate(sandbox.fork(count=2, timeout=60)):
        if isinstance(fork, Exception):
            raise fork
        fork.commands.run(f"echo ', as fork {number} has it' >> plan.txt")
        print(fork.files.read("plan.txt"), end="")
        fork.kill()

    snapshot = sandbox.create_snapshot()
    sandbox.files.write("plan.txt", "a mistake")
    e2b_compat.rollback(sandbox, snapshot)
    print("After the rollback:", sandbox.files.read("plan.txt"))

Sandbox.delete_snapshot(snapshot.snapshot_id)
