import asyncio
import hashlib
import re
import textwrap
import time

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from e2b_compat.envd_api.envelopes import envelope
from tests.support.guest import listening, run_python, sh, succeeds
from tests.support.neighbours import await_log
from tests.support.waiting import eventually
from tests.support.wheels import wheel

STREAM = {"Content-Type": "application/connect+json"}
HTTPD = "/.runtime/bin/busybox httpd -f -p"


@pytest.mark.quick
def test_a_command_gets_its_user_directory_and_variables_and_reports_its_status(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err > /dev/stderr; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (
        3,
        "out\n",
        "err\n",
    )
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("kill -SEGV $$")
    assert (failure.value.exit_code, failure.value.error) == (-1, "signal: segmentation fault")
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("true", shell=["/no/such/shell", "-c"])
    assert failure.value.exit_code == 127
    assert sh(sandbox, "echo $0", shell=["bash", "-c"]) == "/usr/bin/bash"
    assert sh(sandbox, "id -Gn; pwd") == "user sudo systemd-journal\n/home/user"
    assert sh(sandbox, "id -Gn; pwd; echo $HOME", user="root") == "root\n/root\n/root"
    assert sh(sandbox, 'pwd; echo "$A"', cwd="../..", envs={"A": "é\n$(x)"}) == "/\né\n$(x)"
    assert (
        sh(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}; ls /proc/$$/fd; :") == "y\n141\n0\n1\n2"
    )
    with pytest.raises(AuthenticationException, match="invalid username: 'nobody2'"):
        sh(sandbox, "true", user="nobody2")
    with pytest.raises(InvalidArgumentException, match="/missing"):
        sh(sandbox, "true", cwd="/missing")
    with pytest.raises(InvalidArgumentException, match="NUL"):
        sh(sandbox, "true\0")
    with pytest.raises(InvalidArgumentException, match="too long"):
        sh(sandbox, "#" * 200_000)


def test_base_compiles_and_installs(sandbox):
    sandbox.files.write("main.c", 'int puts(const char *); int main() { puts("compiled"); }')
    assert sh(sandbox, "gcc main.c && ./a.out; node -p 6*7; sudo whoami") == "compiled\n42\nroot"
    assert int(sh(sandbox, "df --output=avail -B1G / | tail -1")) > 10
    sandbox.files.write("tiny-1-py3-none-any.whl", wheel("tiny", 1, tiny=""))
    sh(sandbox, "pip install --no-index ./*.whl")
    assert sh(sandbox, "python -c 'import tiny; print(tiny.__file__)'").startswith("/usr/local/")
    assert "tun" in sh(sandbox, "sudo ip tuntap add t0 mode tun && cat /proc/modules")


def test_the_sdk_commits_to_and_clones_a_git_repository(sandbox):
    sandbox.files.write("repo/file", "text")
    sandbox.git.init("repo", initial_branch="main")
    sandbox.git.add("repo")
    sandbox.git.commit("repo", "First", author_name="Test", author_email="test@example.com")
    sandbox.git.clone("/home/user/repo", "copy")
    assert sandbox.git.status("copy").is_clean and sandbox.files.read("copy/file") == "text"


def test_stdin_arrives_intact_whether_sent_whole_or_streamed(sandbox):
    data = bytes(range(256)) * 8192
    handle = sandbox.commands.run("sha256sum", background=True, stdin=True)
    sandbox.commands.send_stdin(handle.pid, data)
    sandbox.commands.stream_input(handle.pid, iter([b"a", b"b"]))
    sandbox.commands.close_stdin(handle.pid)
    assert handle.wait().stdout.split()[0] == hashlib.sha256(data + b"ab").hexdigest()
    closed = sandbox.commands.run("sleep 99", background=True)
    with pytest.raises(SandboxException, match="stdin"):
        sandbox.commands.send_stdin(closed.pid, "x")


def test_streamed_input_acts_before_it_ends(sandbox):
    handle = sandbox.commands.run(
        'while read -r name; do : > "$name"; done', background=True, stdin=True
    )

    def lines():
        yield "first\n"
        eventually(lambda: sandbox.files.exists("first"))
        yield "second\n"

    sandbox.commands.stream_input(handle.pid, lines())
    eventually(lambda: sandbox.files.exists("second"))


@pytest.mark.quick
def test_a_terminal_resizes_and_takes_ctrl_c(sandbox):
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.send_stdin(terminal.pid, b"stty size; sleep 1000\n")
    eventually(lambda: succeeds(sandbox, "pgrep -x sleep"))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    eventually(lambda: not succeeds(sandbox, "pgrep -x sleep"))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0
    assert b"24 80" in b"".join(output) and b"30 100" in b"".join(output)


def test_a_timeout_ends_the_process(sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 999; touch finished", timeout=2)
    eventually(lambda: not succeeds(sandbox, "pgrep -x sleep"), timeout=10)
    assert sandbox.commands.list() == [] and not sandbox.files.exists("finished")


def test_a_list_waits_out_a_timeout_that_a_client_may_have_seen(server, sandbox):
    lasting = sandbox.commands.run("sleep 999", background=True, timeout=600)
    with server.envd_stream(
        sandbox,
        "POST",
        "/process.Process/Start",
        {**STREAM, "Connect-Timeout-Ms": "450"},
        content=envelope({"process": {"cmd": "sleep", "args": ["999"]}}),
    ) as started:
        assert [each.pid for each in sandbox.commands.list()] == [lasting.pid]
        assert b'"start"' in started.read() and b"deadline_exceeded" in started.content


@pytest.mark.parametrize("ending", ["kill", "timeout"])
def test_children_end_with_their_command_and_daemons_do_not(sandbox, ending):
    daemon = "setsid sh -c 'while echo tick; do sleep 0.2; done' ticker &"
    handle = sandbox.commands.run(
        f"{daemon} {HTTPD} 8000 & wait", background=True, timeout=8 if ending == "timeout" else 0
    )
    eventually(lambda: listening(sandbox, 8000) and succeeds(sandbox, "pgrep -x sleep"))
    if ending == "kill":
        assert handle.kill() and not handle.kill()
    with pytest.raises(CommandExitException if ending == "kill" else TimeoutException):
        handle.wait()
    eventually(lambda: not listening(sandbox, 8000))
    assert succeeds(sandbox, "sleep 1; pgrep -f 'ticke[r]$'")


@pytest.mark.parametrize(
    ("ticks", "away_s"), [(6, 3), pytest.param(180, 120, marks=pytest.mark.soak)]
)
def test_a_job_is_found_again_with_all_that_it_printed(sandbox, ticks, away_s):
    job = f"read -r _; for n in $(seq {ticks}); do echo $n; sleep 1; done; exit 7"
    handle = sandbox.commands.run(job, background=True, stdin=True, timeout=0)
    handle.disconnect()
    sandbox.commands.send_stdin(handle.pid, "\n")
    time.sleep(away_s)
    other = Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(CommandExitException) as failure:
        other.commands.connect(handle.pid, timeout=0).wait()
    assert (failure.value.exit_code, failure.value.stdout.split()) == (
        7,
        [str(n + 1) for n in range(ticks)],
    )


def test_unheard_output_is_bounded_and_the_exit_waits(sandbox):
    handle = sandbox.commands.run("read -r _; seq 1000000", background=True, stdin=True, timeout=0)
    handle.disconnect()
    sandbox.commands.send_stdin(handle.pid, "\n")
    eventually(lambda: not sandbox.commands.list(), timeout=120)
    output = sandbox.commands.connect(handle.pid).wait().stdout
    assert output.endswith("999999\n1000000\n") and 2**20 <= len(output) <= 2**20 + 2**17
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(99999)


def test_a_greedy_process_dies_and_the_sandbox_lives(server, sandbox):
    for _ in range(4):
        sandbox.commands.run("while :; do :; done", background=True, timeout=0)
    greedy = run_python(sandbox, "hoard = []\nwhile True: hoard.append(b'x' * 2**20)")
    while any(process.pid == greedy.pid for process in sandbox.commands.list()):
        sandbox.files.write("alive", "yes")
        assert sh(sandbox, "cat alive") == "yes"
    with pytest.raises(CommandExitException, match=r"(?s)code -1.*ran out of memory") as death:
        greedy.wait()
    assert "out of memory" in death.value.error
    history = server.get(f"/sandboxes/{sandbox.sandbox_id}/history")
    assert [each["pid"] for each in history["processes"] if each["outOfMemory"]] == [greedy.pid]
    assert "out of memory" in str(history["warnings"])
    assert len(sandbox.commands.list()) == 4


def test_a_process_that_thrashes_is_killed_and_said_to_be(server, sandbox):
    # It grows so slowly, and rereads so much of a library, that the kernel never kills it.
    hog = """
        import glob, mmap, os
        def workload(name):
            return open("/sys/fs/cgroup/system.slice/memory." + name).read().split()
        library = open(max(glob.glob("/usr/lib/*/libnode.so*"), key=os.path.getsize), "rb")
        code = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)
        hoard = b"x" * (int(workload("max")[0]) - len(code) // 2)
        while True:
            code[::4096]
    """
    sandbox.files.write("hog.py", textwrap.dedent(hog))
    with pytest.raises(CommandExitException, match=r"(?s)code 137.*ran out of memory"):
        sh(sandbox, "python3 hog.py; exit $?")
    assert "oom_kill 0" in sandbox.files.read("/sys/fs/cgroup/system.slice/memory.events")
    assert re.search(rf"{sandbox.sandbox_id}: Process \d+ .*out of memory", server.log.read_text())
    await_log(server.get, sandbox, "Its memory ran out")

    with pytest.raises(CommandExitException) as other:
        sh(sandbox, "kill -KILL $$")
    assert "memory" not in str(other.value)


async def test_120_commands_run_at_once(async_sandbox):
    await async_sandbox.commands.run("mkfifo nap")
    waiting = "until [ -e go ]; do read -rt 2 <> nap; done; echo went"
    run = async_sandbox.commands.run
    handles = await asyncio.gather(
        *(run(waiting, background=True, timeout=0, request_timeout=300) for _ in range(120))
    )
    assert len(await async_sandbox.commands.list()) == 120
    await async_sandbox.files.write("go", "")
    assert [(await handle.wait()).stdout for handle in handles] == ["went\n"] * 120


def test_a_kill_mid_command_raises_what_e2b_raises(sandbox):
    handle = sandbox.commands.run("sleep 99", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="sandbox was killed or reached its end of life"):
        handle.wait()


def test_raw_rpc_calls_get_keepalives_tags_and_the_right_error_codes(server, sandbox):
    def unary(method, **options):
        return server.envd(sandbox, "POST", f"/process.Process/{method}", **options).json()

    start = envelope({"process": {"cmd": "sleep", "args": ["4"]}, "tag": "nap", "future": {}})
    reply = server.envd(
        sandbox,
        "POST",
        "/process.Process/Start",
        {**STREAM, "Keepalive-Ping-Interval": "1"},
        content=start,
    )
    order = [
        reply.content.index(part)
        for part in (b'"start"', b'"keepalive"', b'"end"', envelope({}, 2))
    ]
    assert order == sorted(order)
    by_tag = server.envd(
        sandbox,
        "POST",
        "/process.Process/Connect",
        STREAM,
        content=envelope({"process": {"tag": "nap"}}),
    )
    assert b"exit status 0" in by_tag.content
    assert unary("Teleport", json={})["code"] == "unimplemented"
    assert (
        unary("SendSignal", json={"process": {"pid": 1}, "signal": "SIGNAL_SIGTERM"})["code"]
        == "not_found"
    )
    assert unary("SendInput", json={"process": {"pid": -1}})["code"] == "invalid_argument"
    assert (
        "content type"
        in unary("List", content=b"", headers={"Content-Type": "text/plain"})["message"]
    )
    cut = server.envd(sandbox, "POST", "/process.Process/Start", STREAM, content=start[:-1])
    assert b"middle of a message" in cut.content


def test_the_daemon_survives_a_wrecked_root_filesystem_and_its_own_death(sandbox):
    sh(sandbox, "rm -rf /usr/bin/python3* /usr/lib/python3.* /usr/bin/bash", user="root")
    with pytest.raises(TimeoutException):
        sh(sandbox, "kill -9 $PPID; sleep 9", user="root")
    time.sleep(0.5)

    def answer():
        try:
            return sh(sandbox, "echo $E2B_SANDBOX_ID $USER")
        except TimeoutException:
            return None

    assert eventually(answer) == f"{sandbox.sandbox_id} user"
