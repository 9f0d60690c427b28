"""Other SDKs and notebooks, configured only with the variables that the server gives out."""

import importlib.metadata
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import assets
from tests.support.clients import client_environment, output_of

HERE = Path(__file__).parent


@pytest.mark.parametrize("requirements", assets.OLD_CLIENTS, ids=" ".join)
def test_older_python_sdks_pass_the_scenario(server, requirements):
    environment = client_environment(server) | {
        "PYTHONPATH": str(assets.python_client(*requirements))
    }
    versions = output_of([sys.executable, "-S", "-P", HERE / "scenario.py"], environment)
    assert versions.split() == [each.partition("==")[2] for each in requirements]


def test_the_newest_python_sdks_pass_the_scenario(server):
    versions = output_of([sys.executable, "-P", HERE / "scenario.py"], client_environment(server))
    assert versions.split() == [
        importlib.metadata.version(name) for name in ("e2b", "e2b-code-interpreter")
    ]


def test_the_javascript_sdks_pass_the_scenario(server):
    environment = client_environment(server) | {
        "NODE_PATH": str(assets.npm_client() / "node_modules")
    }
    assert output_of(["node", HERE / "scenario.cjs"], environment) == "done"


def test_the_example_notebook_runs_and_leaves_no_sandbox(server, monkeypatch):
    for name, value in client_environment(server).items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.read(assets.REPOSITORY / "examples/analysis.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert "Rows after resuming: 72" in repr(outputs) and not server.listed()


def test_load_ext_configures_a_notebook(server, monkeypatch):
    monkeypatch.setenv("E2B_COMPAT_DATA_DIR", str(server.data))
    monkeypatch.setenv("E2B_DOMAIN", "nowhere.localhost:1")
    cells = [
        "from e2b_code_interpreter import Sandbox",
        "%load_ext e2b_compat",
        "Sandbox.create().run_code('6 * 7').text",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with monkeypatch.context() as untrusting:
        untrusting.delenv("SSL_CERT_FILE")
        nbclient.NotebookClient(notebook, timeout=300).execute()
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "'42'"
