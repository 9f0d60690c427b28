import asyncio
import base64

import pytest
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

from e2b_compat.check.scenarios import SCENARIOS
from e2b_compat.check.trial import run
from tests.support.guest import sh
from tests.support.waiting import eventually
from tests.support.wheels import wheel

AWKWARD = 'it\'s "q" \\ $(x) `y` !z\né\u2028'


def value(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution.text or "".join(execution.logs.stdout)


def test_a_create_that_comes_too_early_says_how_far_the_build_is(server):
    assert (
        server.early_reply["code"] == 503 and "still being built: " in server.early_reply["message"]
    )
    assert server.early_base.status_code == 201


def test_cells_share_state_and_report_output_errors_and_counts(sandbox):
    heard = []
    first = sandbox.run_code(
        "import sys; x = 'a'; print(1); print('\\u2028', file=sys.stderr); x",
        on_stdout=heard.append,
    )
    assert (first.text, first.execution_count, first.logs.stderr) == ("a", 1, ["\u2028\n"])
    assert [each.line for each in heard] == ["1\n"] and isinstance(heard[0].timestamp, int)
    failed = sandbox.run_code("raise KeyError(x)")
    assert (failed.error.name, failed.error.value, failed.execution_count) == ("KeyError", "'a'", 2)
    assert "raise KeyError(x)" in failed.error.traceback and "\x1b" not in failed.error.traceback
    assert value(sandbox, "!whoami; pwd").split() == ["root", "/home/user"]
    assert (
        value(sandbox, "[n for n in globals() if n in ('plt', 'pandas', 'os', '_warm_up')]") == "[]"
    )
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"
    assert sandbox.commands.list() == []


def test_tables_images_and_json_arrive_as_rich_results(sandbox):
    def result(code):
        (only,) = sandbox.run_code(code).results
        return only

    table = result(
        "import pandas as pd; pd.DataFrame({'n': [1.5, None], 't': pd.to_datetime(['2020-01-02', None])})"
    )
    assert (
        table.data == {"n": [1.5, None], "t": ["2020-01-02T00:00:00", None]}
        and "<table" in table.html
    )
    assert result("{'a': list(range(2000))}").json == {"a": list(range(2000))}
    assert result("from PIL import Image; Image.new('RGB', (2, 2)).save('dot.png')").png
    bundle = {
        "text/markdown": "m",
        "text/latex": "l",
        "image/svg+xml": "s",
        "application/pdf": "p",
        "x/y": "z",
    }
    shown = result(f"display({bundle}, raw=True)")
    assert (
        shown.markdown,
        shown.latex,
        shown.svg,
        shown.pdf,
        shown.extra,
        shown.is_main_result,
    ) == (*"mlsp", {"x/y": "z"}, False)
    # What cannot be made into structured data still arrives.
    assert result("loop = []; loop.append(loop); loop").text == "[[...]]"
    assert result("{(1, 2): object, 3: 2**99}").json is None
    assert (
        "<table"
        in result(
            "pd.DataFrame([[2**99, {1}]], columns=pd.MultiIndex.from_tuples([(1, 2), (1, 3)]))"
        ).html
    )


def test_the_first_plot_imports_nothing_and_has_its_chart(sandbox):
    sandbox.run_code("import sys; loaded = set(sys.modules)")
    plot = sandbox.run_code(
        "import pandas, matplotlib.pyplot as plt; plt.bar(['a', 'b'], [1, 2]); plt.title('标题'); plt.show()"
    )
    (figure,) = plot.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG") and not plot.logs.stderr
    assert (figure.chart.title, [each.value for each in figure.chart.elements]) == ("标题", [1, 2])
    assert value(sandbox, "sorted(set(sys.modules) - loaded)") == "[]"


def test_pip_adds_packages(sandbox):
    sandbox.files.write("tiny-1-py3-none-any.whl", wheel("tiny", 1, tiny="NAME = 'tiny'"))
    assert (
        value(
            sandbox, "!pip install -q --no-index ./tiny-1-py3-none-any.whl\nimport tiny; tiny.NAME"
        )
        == "tiny"
    )


def test_each_sandbox_draws_its_own_numbers(server):
    draw = (
        "import os, random, numpy; print(random.random(), numpy.random.rand(), os.urandom(8).hex())"
    )
    assert len({number for _ in range(3) for number in value(Sandbox.create(), draw).split()}) == 9


def test_an_abandoned_cell_is_interrupted_and_a_dead_kernel_is_replaced(sandbox):
    # An earlier cell's thread that is never silent must not hide the client's leaving.
    chatter = "while True: print(1, flush=True); time.sleep(0.1)"
    sandbox.run_code(
        f"import threading, time; x = 1; threading.Thread(target=exec, args=[{chatter!r}, globals()]).start()"
    )
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=2)
    assert value(sandbox, "x") == "1"
    assert sandbox.run_code("import os; os._exit(1)").error.name == "ContextRestarting"
    assert sandbox.run_code("x").error.name == "NameError"
    sh(sandbox, "pkill -9 -f 'python3 -m code_interpreter.servic[e]$'", user="root")
    eventually(lambda: sh(sandbox, "curl -s localhost:49999/health; :") == '"OK"', timeout=120)
    assert value(sandbox, "1 + 1") == "2"


def test_a_cells_variables_override_the_sandboxs_for_that_cell_only(server):
    sandbox, read = Sandbox.create(envs={"A": "1"}), "import os; print(os.environ.get('A'), end='')"
    found = [
        sh(sandbox, "echo $A"),
        value(sandbox, read),
        value(sandbox, read, envs={"A": "2"}),
        value(sandbox, read),
    ]
    assert found == ["1", "1", "2", "1"]
    assert value(sandbox, read, envs={"A": AWKWARD}) == AWKWARD
    (fork,) = sandbox.fork(timeout=600)
    assert value(fork, "os.environ['E2B_SANDBOX_ID']") == fork.sandbox_id


async def test_contexts_run_independently_and_can_be_restarted_and_removed(server):
    sandbox = await AsyncSandbox.create(timeout=3600)
    context = await sandbox.create_code_context(cwd="/tmp", request_timeout=300)
    assert [each.language for each in await sandbox.list_code_contexts()] == [
        "python",
        "javascript",
        "python",
    ]
    # One context waits for a file that only the other makes.
    waiting = sandbox.run_code(
        "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.1)"
    )
    await asyncio.gather(
        waiting, sandbox.run_code("open('go', 'w').close(); mine = 1", context=context)
    )
    assert (await sandbox.run_code("mine")).error.name == "NameError"
    await sandbox.restart_code_context(context)
    assert (await sandbox.run_code("mine", context=context)).error.name == "NameError"
    await sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        await sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="no kernel for 'cobol'"):
        await sandbox.run_code("1", language="cobol")


@pytest.mark.parametrize(
    ("language", "define", "show", "endless"),
    [
        ("bash", "n=41", 'printf "%s%s\\n" $((n + 1)) "$A"', "while :; do :; done"),
        (
            "js",
            "import { sep } from 'path'; const n = await Promise.resolve(40 + sep.length)",
            "console.log(n + 1 + process.env.A)",
            "for (;;);",
        ),
        (
            "ts",
            "const n: number = 41",
            "console.log(`${n + 1 as number}${process.env.A}`)",
            "await new Promise(() => {})",
        ),
        ("r", "n <- 41", 'cat(n + 1, Sys.getenv("A"), "\\n", sep = "")', "Sys.sleep(999)"),
        (
            "java",
            "int n = 41;",
            'System.out.println(n + 1 + System.getProperty("A"))',
            "Thread.sleep(999999);",
        ),
    ],
    ids=lambda each: each if each.isalpha() else "",
)
def test_other_languages_keep_state_through_errors_and_interrupts(
    sandbox, language, define, show, endless
):
    assert sandbox.run_code(define, language=language).error is None
    assert sandbox.run_code(
        "nonsense" if language != "bash" else "(exit 3)", language=language
    ).error
    with pytest.raises(TimeoutException):
        sandbox.run_code(endless, language=language, timeout=5)
    assert value(sandbox, show, language=language, envs={"A": AWKWARD}) == f"42{AWKWARD}\n"


def test_java_and_r_are_ready_at_once_and_differ_between_sandboxes(server):
    cells = {
        "java": 'System.out.print(System.getenv("A") + " " + java.util.concurrent.ThreadLocalRandom.current().nextLong() + " " + Math.random())',
        "r": 'cat(Sys.getenv("A"), sprintf("%.12f", runif(1)))',
    }
    words = []
    for number in "12":
        sandbox = Sandbox.create(envs={"A": number}, timeout=3600)
        frozen = sh(sandbox, "pgrep -r T -x 'java|R'").split()
        printed = [value(sandbox, cells[each], language=each).split() for each in cells]
        assert len(frozen) == 2 and sh(sandbox, "pgrep -r S,R -x 'java|R'").split() == frozen
        assert [each[0] for each in printed] == [number, number]
        words += [word for each in printed for word in each[1:]]
    assert len(set(words)) == 6


@pytest.mark.soak
def test_a_kernel_that_waited_is_replaced_if_it_has_died_or_is_outdated(server):
    sandbox = Sandbox.create(timeout=3600)
    sh(sandbox, "pkill -9 -x java; touch /usr/local/lib/R/site-library/new", user="root")
    frozen = sh(sandbox, "pgrep -x R")
    assert value(sandbox, "1 + 1", language="java") == "2"
    assert value(sandbox, "cat(Sys.getpid())", language="r") not in ("", frozen)


def test_execute_demands_the_token(server, sandbox):
    host, body = f"49999-{sandbox.sandbox_id}", {"code": "open('/tmp/ran', 'w')"}
    for path in ("/execute", "/%65xecute", "/execute?x"):
        for headers in ({}, {"X-Access-Token": server.token(Sandbox.create())}):
            assert (
                server.request("POST", path, host=host, headers=headers, json=body).status_code
                == 401
            )
    assert not sandbox.files.exists("/tmp/ran")
    token = {"X-Access-Token": server.token(sandbox)}
    for bad in (b"{", b"[]", b'{"code": 1}', b'{"env_vars": {"A=": ""}}', b'{"code": "\\ud800"}'):
        assert (
            server.request("POST", "/execute", host=host, headers=token, content=bad).status_code
            == 400
        )


def test_the_interpreter_outlives_pauses_restarts_and_reboots(server, sandbox):
    sandbox.run_code("kept = 'yes'")
    sandbox.pause()
    server.restart()
    assert value(sandbox.connect(), "kept") == "yes"
    sandbox.pause(mode="filesystem")
    assert value(sandbox.connect(), "'kept' in globals()") == "False"


def test_a_derived_template_keeps_a_working_interpreter(server, tmp_path):
    (tmp_path / "extra-1-py3-none-any.whl").write_bytes(wheel("extra", 1, extra="ANSWER = 42"))
    template = (
        Template(file_context_path=tmp_path)
        .from_image("e2bdev/code-interpreter:latest")
        .copy("*.whl", "/wheels")
        .pip_install("--no-index /wheels/*.whl")
        .run_cmd("sudo test -x /root/.jupyter/start-up.sh")
        .set_envs({"FROM_TEMPLATE": "yes"})
    )
    Template.build(template, "derived")
    code = "import extra, os; print(extra.ANSWER, os.environ['FROM_TEMPLATE'])"
    assert value(Sandbox.create("derived"), code) == "42 yes\n"


@pytest.mark.parametrize("name", [each for each in SCENARIOS if each.startswith("interpreter.")])
def test_each_interpreter_scenario_of_check_passes(server, name):
    assert (result := run(SCENARIOS[name])).outcome == "pass", result
