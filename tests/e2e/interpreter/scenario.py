"""What every Python SDK must be able to do. Each version runs this in its own environment."""

import importlib.metadata
import importlib.util
import os
import re

import e2b

# Some versions check the key's shape before they send it.
assert re.fullmatch("e2b_[0-9a-f]{40}", os.environ["E2B_API_KEY"])
version = importlib.metadata.version("e2b")
create = e2b.Sandbox if version.startswith("1.") else e2b.Sandbox.create

sandbox = create(envs={"A": "one"}, metadata={"client": version}, timeout=300)
assert sandbox.commands.run("echo $A").stdout == "one\n"
sandbox.files.write("dir/file", "text")
again = e2b.Sandbox.connect(sandbox.sandbox_id)
assert again.files.read("dir/file") == "text"
assert [entry.name for entry in again.files.list("dir")] == ["file"]
job = again.commands.run("sleep 99", background=True)
assert [each.pid for each in sandbox.commands.list()] == [job.pid] and job.kill()
try:
    sandbox.commands.run("exit 3")
    raise AssertionError("a failure went unnoticed")
except e2b.CommandExitException as failure:
    assert failure.exit_code == 3
sandbox.set_timeout(200)
assert sandbox.get_info().metadata == {"client": version}
listed = e2b.Sandbox.list()
assert [
    each.sandbox_id for each in (listed if isinstance(listed, list) else listed.next_items())
] == [sandbox.sandbox_id]
if pause := getattr(sandbox, "pause", None) or getattr(sandbox, "beta_pause", None):
    pause()
    assert e2b.Sandbox.connect(sandbox.sandbox_id).files.read("dir/file") == "text"
again.kill()
assert not sandbox.is_running()

if importlib.util.find_spec("e2b_code_interpreter"):
    import e2b_code_interpreter

    with e2b_code_interpreter.Sandbox.create() as interpreter:
        interpreter.files.write("number", "41")
        assert interpreter.run_code("int(open('number').read()) + 1").text == "42"
    version += " " + importlib.metadata.version("e2b-code-interpreter")
print(version)
