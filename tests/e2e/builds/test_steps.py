import subprocess
import sys

import pytest
from e2b import BuildException, SandboxException, Template, wait_for_file, wait_for_port

from tests.support import assets
from tests.support.builds import build, start
from tests.support.clients import client_environment, output_of
from tests.support.guest import sh, succeeds

DOCKERFILE = """
ARG IMAGE=base:1
FROM ${OWNER:-e2bdev}/${IMAGE%:*}
ARG IMAGE
ENV GREETING=${IMAGE/base*/hello} PATH=/opt/tools:$PATH WHO=uid-33
RUN head -c 16 /dev/urandom | base64 > /drawn; mkdir -p /home/user/.cache/tool /usr/local/app /code/app
WORKDIR /home/user/${PLACE-absent}
COPY note.txt .
COPY --chown=${WHO#*-} note.txt /${GREETING:?}
"""


def test_a_dockerfile_is_built_and_only_what_changed_is_built_again(server, tmp_path):
    def built(note, **options):
        (tmp_path / "note.txt").write_text(note)
        log = build(Template(file_context_path=tmp_path).from_dockerfile(DOCKERFILE), **options)
        with start() as sandbox:
            assert sh(sandbox, "pwd; cat note.txt") == f"/home/user/absent\n{note}"
            assert sh(sandbox, "stat -c %u /hello") == "33"
            sh(sandbox, "mkdir dist ~/.cache/pip /usr/local/app/more /code/app/more")
            assert sh(sandbox, "echo $GREETING $USER $PATH").startswith(
                "hello user /opt/tools:/usr"
            )
            return log.count("CACHED"), sh(sandbox, "cat /drawn")

    _, drawn = built("one")
    # The SDK adds USER and WORKDIR before, and USER after. ENV needs no VM, and has no layer.
    assert built("one") == (7, drawn)
    assert built("two") == (4, drawn)
    cached, drawn_again = built("two", skip_cache=True)
    assert cached == 0 and drawn_again != drawn
    assert Template.get_info("built").build_count == 4


def test_a_builds_copies_user_and_variables_reach_its_sandboxes(server, tmp_path):
    (tmp_path / "tree/deep").mkdir(parents=True)
    for name in ("tree/a.txt", "tree/b.md", "tree/deep/c.txt", "it's $(odd).txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "tree/link").symlink_to("a.txt")
    (tmp_path / "large").write_bytes(bytes(range(256)) * 20_000)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("tree", "whole")
        .copy("tree/*.txt", "/matched", user="root:33", mode=0o600, gzip=False)
        .copy("it's $(odd).txt", "/into/")
        .copy("large", "whole/deep", gzip=False)
        .set_envs({"A": "1", "LITERAL": "$(id) `id` \\$A"})
        .set_envs({"B": "${A}2${MISSING:-3}"})
        .set_user("newcomer")
        .set_workdir("/w")
        .set_workdir("sub")
        .run_cmd('echo "$(whoami) $B" > made')
        .run_cmd("whoami > by-root", user="root")
    )
    build(template, min_free_disk_mb=14000)
    sandbox = start(envs={"A": "mine"})
    assert sh(sandbox, "pwd; cat made by-root").split() == ["/w/sub", "newcomer", "123", "root"]
    assert sh(sandbox, 'echo "$A $HOME $LITERAL"') == "mine /home/newcomer $(id) `id` $A"
    assert sorted(
        sh(sandbox, "cd /home/user/whole; find . -user user -printf '%P:%y '").split()
    ) == [":d", "a.txt:f", "b.md:f", "deep/c.txt:f", "deep/large:f", "deep:d", "link:l"]
    assert sh(sandbox, "stat -c '%n %u:%g %a' /matched/*") == "/matched/a.txt 0:33 600"
    assert sandbox.files.read("/into/it's $(odd).txt") == "it's $(odd).txt"
    assert sandbox.files.read("/home/user/whole/deep/large", "bytes") == bytes(range(256)) * 20_000
    assert int(sh(sandbox, "df -m --output=avail / | tail -1")) >= 14000


def test_the_start_command_lives_on_and_is_inherited(server):
    serve = "echo $WORD $$ >> /tmp/starts; echo serving; exec socat TCP-LISTEN:8000,fork EXEC:true"
    template = Template().from_base_image().set_envs({"WORD": "first"})
    log = build(template.set_start_cmd(serve, wait_for_port(8000)), max_memory_mb=640)
    assert "serving" in log
    first, second = start(), start(memory_mb=640)
    for sandbox in (first, second):
        assert succeeds(sandbox, "[ $(wc -l < /tmp/starts) = 1 ] && pgrep socat")
    assert second.get_info().memory_mb == 640
    with pytest.raises(SandboxException, match="over the template's 640"):
        start(memory_mb=1024)

    first.pause(keep_memory=False)
    first.connect(request_timeout=180)
    assert succeeds(first, "[ $(wc -l < /tmp/starts) = 2 ] && pgrep socat")

    build(Template().from_template("built").set_envs({"WORD": "second"}), "derived")
    assert sh(start("derived"), "cut -d' ' -f1 /tmp/starts") == "second"


def test_errors_point_at_the_failing_step(server):
    def failure(template):
        entries = []
        with pytest.raises(BuildException) as caught:
            Template.build(template, "failing", memory_mb=512, on_build_logs=entries.append)
        assert not Template.exists("failing")
        line = str(caught.traceback[-1].statement)
        return str(caught.value), line, [entry.message for entry in entries]

    template = Template().from_base_image().set_envs({"A": "b"})
    template = template.run_cmd("seq 100000; echo the reason >&2; exit 3")
    template = template.run_cmd("true")
    message, line, log = failure(template)
    assert message.endswith("the reason >&2; exit 3': exit status 3") and "seq" in line
    assert 20_000 < len(log) < 20_100 and "100000" in "".join(log[-3:])

    message, _, _ = failure(Template().from_base_image().run_cmd("whoami", user="nobody1"))
    assert message.endswith("command failed: unauthenticated: invalid username: 'nobody1'")

    template = Template().from_base_image()
    template = template.set_start_cmd("exit 7", wait_for_file("/never"))
    message, line, _ = failure(template)
    assert message == "the start command 'exit 7' failed: exit status 7" and "set_start" in line

    message, line, _ = failure(Template().from_template("absent"))
    assert message == "template 'absent' not found" and "from_template" in line


@pytest.mark.soak
def test_e2bs_command_line_creates_lists_and_deletes_templates(server, tmp_path):
    def e2b(*arguments):
        program = assets.npm_client() / "node_modules/.bin/e2b"
        environment = client_environment(server) | {"HOME": str(tmp_path), "NO_COLOR": "1"}
        return output_of([program, "template", *arguments], environment, cwd=tmp_path)

    (tmp_path / "note.txt").write_text("by the command line")
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY note.txt /note.txt\n")
    e2b("create", "from-cli", "--memory-mb", "512")
    with start("from-cli") as sandbox:
        assert sandbox.files.read("/note.txt") == "by the command line"
    assert "from-cli" in e2b("list")
    e2b("delete", "from-cli", "--yes")
    assert "No templates found" in e2b("list")


def test_the_custom_template_example_builds_and_runs(server):
    example = assets.REPOSITORY / "examples/custom_template.py"
    result = subprocess.run(
        [sys.executable, example], env=client_environment(server), capture_output=True, text=True
    )
    assert result.stdout.endswith("Hello from a template\n"), result.stdout + result.stderr
