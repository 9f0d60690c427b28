"""The code interpreter."""

from typing import Any

from e2b_compat.check.trial import PATIENCE_S, Trial, Unsupported, expect, sdk


def run_code(trial: Trial) -> None:
    sandbox, heard = _interpreter(trial), list[Any]()
    sandbox.run_code("x = 20; print('said')", on_stdout=heard.append)
    expect("the streamed output", [each.line for each in heard], ["said\n"])
    expect("the state", sandbox.run_code("x + 22").text, "42")
    expect("the error", sandbox.run_code("1 / 0").error.name, "ZeroDivisionError")
    code = "import os; print(os.environ['A'])"
    expect("a variable", sandbox.run_code(code, envs={"A": "b"}).logs.stdout, ["b\n"])


def rich_results(trial: Trial) -> None:
    sandbox = _interpreter(trial)
    table = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results[0]
    expect("the table", table.data, {"a": [1, 2]})
    code = "import matplotlib.pyplot as plt; plt.bar(['a'], [1]); plt.title('T'); plt.show()"
    plot = sandbox.run_code(code).results[0]
    expect("the plot", (bool(plot.png), plot.chart.type, plot.chart.title), (True, "bar", "T"))


def contexts(trial: Trial) -> None:
    sandbox = _interpreter(trial)
    listed = sdk("list_code_contexts", root=sandbox)
    context = sandbox.create_code_context(cwd="/tmp", language="bash", request_timeout=PATIENCE_S)
    expect("its directory", sandbox.run_code("pwd", context=context).logs.stdout, ["/tmp\n"])
    expect("the list", context.id in [each.id for each in listed()])
    sandbox.remove_code_context(context)
    expect("the list after a removal", context.id in [each.id for each in listed()], False)


def _interpreter(trial: Trial) -> Any:
    try:
        import e2b_code_interpreter
    except ImportError:
        raise Unsupported("e2b-code-interpreter is not installed") from None
    try:
        return trial.sandbox(kind=e2b_code_interpreter.Sandbox)
    except Exception as error:
        if str(error).startswith("404"):
            raise Unsupported(f"the server lacks the interpreter's template: {error}") from None
        raise
