"""Commands, terminals and git."""

import e2b

from e2b_compat.check.trial import Mismatch, Trial, expect, output, raising, sdk, until


def run(trial: Trial) -> None:
    sandbox, heard = trial.sandbox(), list[str]()
    sandbox.commands.run("echo out; echo err >&2", on_stdout=heard.append, on_stderr=heard.append)
    expect("the streamed output", sorted(heard), ["err\n", "out\n"])
    expect("the defaults", output(sandbox, "echo $(whoami) $PWD"), "user /home/user")
    found = output(sandbox, "echo $(whoami) $PWD $A", user="root", cwd="/tmp", envs={"A": "a b"})
    expect("the options", found, "root /tmp a b")


def failures(trial: Trial) -> None:
    commands = trial.sandbox().commands
    with raising(e2b.TimeoutException, "a command past its timeout"):
        commands.run("sleep 60", timeout=1)
    try:
        commands.run("echo why >&2; exit 3")
    except e2b.CommandExitException as error:
        expect("the failure", (error.exit_code, error.stderr), (3, "why\n"))
    else:
        raise Mismatch("a failed command raised nothing")


def background(trial: Trial) -> None:
    commands = trial.sandbox().commands
    first, second = (commands.run("sleep 600", background=True, timeout=0) for _ in range(2))
    expect("the list", {first.pid, second.pid} <= {each.pid for each in commands.list()})
    first.disconnect()
    expect("the pid on connecting", commands.connect(first.pid).pid, first.pid)
    expect("the kills", (commands.kill(first.pid), second.kill()), (True, True))
    until("the command to end", lambda: first.pid not in {each.pid for each in commands.list()})


def stdin(trial: Trial) -> None:
    commands = trial.sandbox().commands
    close = sdk("close_stdin", root=commands)
    handle = commands.run("cat", background=True, stdin=True)
    commands.send_stdin(handle.pid, "one ")
    sdk("send_stdin", root=handle)("two")
    close(handle.pid)
    expect("the output", handle.wait().stdout, "one two")


def streamed_input(trial: Trial) -> None:
    sandbox = trial.sandbox()
    stream = sdk("commands.stream_input", root=sandbox)
    handle = sandbox.commands.run("cat", background=True, stdin=True)
    stream(handle.pid, iter([b"a", b"b"]))
    handle.close_stdin()
    expect("the output", handle.wait().stdout, "ab")
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    sandbox.pty.stream_input(terminal.pid, iter([b"exit ", b"0\n"]))
    expect("the terminal's status", terminal.wait().exit_code, 0)


def other_shell(trial: Trial) -> None:
    run, heard = sdk("commands.run", "shell", "retain_output", root=trial.sandbox()), list[str]()
    result = run("echo $0", shell=["/bin/sh", "-c"], retain_output=False, on_stdout=heard.append)
    expect("the output", (heard, result.stdout), (["/bin/sh\n"], None))


def terminal(trial: Trial) -> None:
    pty, shown = trial.sandbox().pty, list[bytes]()
    handle = pty.create(e2b.PtySize(rows=24, cols=80), user="root", cwd="/tmp", envs={"A": "b"})
    pty.resize(handle.pid, e2b.PtySize(rows=30, cols=100))
    pty.send_stdin(handle.pid, b"echo $(stty size) $USER $PWD $A; exit\n")
    handle.wait(on_pty=shown.append)
    expect("the terminal's output", b"30 100 root /tmp b" in b"".join(shown))
    other = pty.create(e2b.PtySize(rows=24, cols=80))
    expect("the pid on connecting", sdk("connect", root=pty)(other.pid).pid, other.pid)
    expect("kill", pty.kill(other.pid))


def git(trial: Trial) -> None:
    sandbox = trial.sandbox()
    git, origin = sdk("git", root=sandbox), "/home/user/origin"
    git.configure_user("Check", "check@example.com")
    git.set_config("pull.rebase", "false")
    expect("a setting", git.get_config("user.name"), "Check")
    git.dangerously_authenticate("name", "password", host="example.com")
    git.init(origin, bare=True, initial_branch="main")
    git.init("one", initial_branch="main")
    git.remote_add("one", "origin", origin)
    expect("the remote", git.remote_get("one", "origin"), origin)
    for text in ("first", "second"):
        sandbox.files.write("one/file", text)
        git.add("one")
        git.commit("one", text)
        git.push("one", "origin", "main")
        if text == "first":
            git.clone(origin, "two")
    git.pull("two")
    git.create_branch("two", "side")
    git.checkout_branch("two", "main")
    git.delete_branch("two", "side")
    expect("the branches", git.branches("two").branches, ["main"])
    git.reset("two", mode="mixed", target="HEAD~1")
    expect("the file after a pull", sandbox.files.read("two/file"), "second")
    git.restore("two", ["file"])
    expect("a clean tree", git.status("two").is_clean)
