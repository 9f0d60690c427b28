"""Other clients, with nothing but what the server tells them, and the shim."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import assets

HERE = Path(__file__).parent


def clean_environment():
    return {"PATH": os.environ["PATH"]}


def client_environment(server):
    printed = subprocess.check_output(
        [sys.executable, "-m", "e2b_compat", "env", "--json", "--data-dir", server.data],
        env=clean_environment(),
    )
    return clean_environment() | json.loads(printed)


def output_of(command, environment, **options):
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("requirements", assets.OLD_CLIENTS, ids=" ".join)
def test_u01_u02_older_python_sdks(server, requirements):
    environment = client_environment(server) | {
        "PYTHONPATH": str(assets.python_client(*requirements))
    }
    versions = output_of([sys.executable, "-S", "-P", HERE / "scenario.py"], environment)
    assert versions.split() == [each.partition("==")[2] for each in requirements]


def test_u01_u03_the_newest_python_sdks(server):
    versions = output_of([sys.executable, "-P", HERE / "scenario.py"], client_environment(server))
    assert versions.split() == [
        importlib.metadata.version(name) for name in ("e2b", "e2b-code-interpreter")
    ]


def test_the_javascript_sdks(server):
    environment = client_environment(server) | {
        "NODE_PATH": str(assets.npm_client() / "node_modules")
    }
    assert output_of(["node", HERE / "scenario.cjs"], environment) == "done"


def test_the_example_notebook(server, monkeypatch):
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


def test_the_shim_resolves_our_domain_where_the_system_does_not(server, tmp_path):
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    program = f"""if True:
        import socket, urllib.request, e2b, e2b_compat
        def resolves(name):
            try:
                return bool(socket.getaddrinfo(name, 443))
            except OSError:
                return False
        assert not resolves("api.e2b.localhost")
        e2b_compat.configure({str(server.data)!r})
        assert not resolves("other.localhost")
        sandbox = e2b.Sandbox.create()
        sandbox.commands.run("echo served > index.html; /.runtime/bin/busybox httpd -p 8000")
        print(urllib.request.urlopen("https://" + sandbox.get_host(8000)).read().decode())
    """
    bare = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount --bind "$0" /etc/nsswitch.conf; exec "$@"',
        tmp_path / "nsswitch.conf",
    ]
    environment = clean_environment() | {
        "PYTHONPATH": str(assets.python_client("e2b==2.21.1")),
        "E2B_DOMAIN": "nowhere.localhost:1",
    }
    assert output_of([*bare, sys.executable, "-c", program], environment) == "served"


def test_the_pytest_plugin_acts_only_on_request(server, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import e2b\ndef test_it(): assert e2b.Sandbox.create().kill()\n"
    )

    def run(data_dir, *flags):
        environment = clean_environment() | {
            "E2B_COMPAT_DATA_DIR": str(data_dir),
            "E2B_DOMAIN": "nowhere.localhost:1",
        }
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *flags],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    assert "1 failed" in run(server.data).stdout
    assert "1 passed" in run(server.data, "--e2b-compat").stdout
    assert "no server has started" in run(tmp_path, "-o", "e2b_compat=true").stderr
