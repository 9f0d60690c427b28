import pytest
from e2b_code_interpreter import Sandbox

from tests.conftest import use
from tests.support.server import Server
from tests.support.waiting import eventually


def templates(server):
    return {
        each["name"]: each["state"] for each in server.request("GET", "/built-in-templates").json()
    }


@pytest.fixture(scope="package")
def interpreter_server(workspace, ca_directory):
    server = Server(
        workspace / "interpreter", ca_directory, "--templates", "base,code-interpreter-v1"
    )
    try:
        server.start()
        create = {"templateID": "code-interpreter-v1"}
        server.early_reply = server.request("POST", "/v2/sandboxes", json=create).json()
        server.early_base = server.request("POST", "/sandboxes", json={"templateID": "base"})
        eventually(lambda: templates(server)["code-interpreter-v1"] != "building", 900, interval=1)
        assert set(templates(server).values()) == {"ready"}, server.log.read_text()
        server.clear()
        yield server
    finally:
        server.remove()


@pytest.fixture
def server(interpreter_server, monkeypatch):
    yield from use(interpreter_server, monkeypatch)


@pytest.fixture
def sandbox(server):
    return Sandbox.create(timeout=3600)
