"""Guests or other programs fill the disk, with the store in the usual image file on ext4."""

import contextlib
import shutil

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template

from tests.conftest import use
from tests.support.builds import build
from tests.support.filesystems import mount_new
from tests.support.guest import sh
from tests.support.neighbours import (
    GREEDY,
    assert_whole,
    await_log,
    await_stall,
    create,
    fill_the_store,
    filled,
    start_writer,
    write_notes,
)
from tests.support.server import Server
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def small_host(workspace, ca_directory):
    # A quarter is the reserve, which must hold a pause and what fast writers take before they stall.
    mount_new(workspace / "ext4/data", "ext4", 6144)
    server = Server(workspace / "ext4", ca_directory, "--store-size-mib", "5120")
    yield server
    server.remove()
    shutil.rmtree(workspace / "ext4")


@pytest.fixture
def small(small_host, monkeypatch):
    yield from use(small_host, monkeypatch)


def test_greedy_writers_stall_and_a_quiet_sandbox_loses_nothing(small):
    fill_the_store(small.get)
    assert "Sandbox is stalled until there is room" in small.log.read_text()


def test_guests_lose_nothing_when_another_program_fills_the_host(small):
    sandbox = create()
    with filled(small.data, 0):
        notes = write_notes(sandbox)
        sh(sandbox, "yes | head -c 100M > large")
        assert_whole(sandbox, notes)
        assert sh(sandbox, "uniq -c large") == f"{50 * 2**20} y"
    assert sandbox.pause()
    assert_whole(sandbox.connect(), notes)


def test_a_greedy_build_fails_and_gives_its_space_back(small):
    with pytest.raises(BuildException, match="disk is too full for this build"):
        build(Template().from_base_image().run_cmd(GREEDY))
    eventually(lambda: small.request("POST", "/sandboxes", json={"templateID": "base"}).is_success)


def test_nothing_new_is_made_from_the_reserve_and_a_stop_saves_or_freezes(small):
    sandbox = create()
    notes = write_notes(sandbox)
    with filled(small.store, 400):
        with pytest.raises(SandboxException, match=r"507.*in reserve"):
            Sandbox.create()
        assert "A create from 'base' failed for team default" in small.log.read_text()
        start_writer(sandbox)
        await_stall(small.get, sandbox)
        small.restart()
        assert "Sandbox is left frozen" in small.log.read_text()
        await_stall(small.get, sandbox)
    await_log(small.get, sandbox, "Sandbox continues")
    sh(sandbox, "pkill -x dd; :")
    assert_whole(sandbox, notes)


def test_idle_uploads_hold_no_space_and_a_teams_further_ones_wait(small):
    def drafts():
        return len(list(small.store.glob("uploads/drafts/*")))

    sandbox = create()
    template = small.request("POST", "/v3/templates", json={"name": "slow"}).json()["templateID"]
    with contextlib.ExitStack() as stack:
        for number in range(20):
            url = small.get(f"/templates/{template}/files/{number:064}")["url"]
            head = f"PUT /{url.split('/', 3)[3]} HTTP/1.1\r\nHost: api.{small.domain}\r\n"
            sock = stack.enter_context(small.tls_socket())
            sock.sendall(f"{head}Content-Length: {2**29}\r\n\r\nx".encode())
        eventually(lambda: drafts() == 16)
        assert sandbox.pause() and drafts() == 16
    eventually(lambda: drafts() == 0)
