"""Small things that tests do inside a sandbox."""

import textwrap

from tests.support.waiting import eventually

# Holds a number in memory only, and adds one for each line that it is sent.
COUNTER = "n=0; while read -r _; do n=$((n + 1)); echo $n > /tmp/count; done"


def sh(sandbox, command, **options):
    return sandbox.commands.run(command, **{"timeout": 300, **options}).stdout.strip()


def succeeds(sandbox, command):
    return sh(sandbox, f"if {command}; then echo yes; fi").endswith("yes")


def run_python(sandbox, source, name="program.py", **options):
    sandbox.files.write(name, textwrap.dedent(source))
    return sandbox.commands.run(
        f"exec python3 -u /home/user/{name}", **{"background": True, "timeout": 0, **options}
    )


def listening(sandbox, port):
    return bool(sh(sandbox, f"ss -Hltn sport = :{port}"))


def serve_python(sandbox, source, port, **options):
    handle = run_python(sandbox, source, f"server{port}.py", **options)
    eventually(lambda: listening(sandbox, port), timeout=60)
    return handle


def start_counter(sandbox):
    handle = sandbox.commands.run(COUNTER, background=True, stdin=True, timeout=0)
    handle.disconnect()
    return handle.pid


def count(sandbox, pid):
    """Advance the counter, and return its value."""
    sandbox.files.remove("/tmp/count")
    sandbox.commands.send_stdin(pid, "\n")
    eventually(lambda: sandbox.files.exists("/tmp/count"))
    return int(eventually(lambda: sandbox.files.read("/tmp/count")))
