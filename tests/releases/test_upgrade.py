"""What a released server stored opens in this one."""

import pytest
from e2b import Template, wait_for_port

from tests.support import releases
from tests.support.builds import build, start
from tests.support.clients import operate
from tests.support.guest import count, listening, sh, start_counter
from tests.support.server import Server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


def test_sandboxes_snapshots_and_templates_of_format_1(workspace, ca_directory, monkeypatch):
    old, server = (
        releases.release(releases.FORMAT_1),
        Server(workspace / "upgrade", ca_directory),
    )
    try:
        server.start("--cache-dir", old / "cache", cwd=old)
        monkeypatch.setenv("E2B_DOMAIN", server.domain)
        monkeypatch.setenv("E2B_API_KEY", server.api_key)
        template = Template().from_base_image().run_cmd("echo old > note")
        build(template.set_start_cmd("/.runtime/bin/busybox httpd -f -p 8000", wait_for_port(8000)))
        paused, running = start(), start()
        assert sh(paused, "cat /proc/1/comm; printenv SHELL; :") == "busybox"
        pid = start_counter(paused)
        assert count(paused, pid) == 1
        snapshot = paused.create_snapshot()
        paused.pause()

        server.restart()
        assert sh(start("base"), "cat /proc/1/comm") == "systemd"
        for each in (paused.connect(), start(snapshot.snapshot_id), *running.fork(timeout=3600)):
            assert (
                listening(each, 8000) and sh(each, "cat note; printenv SHELL") == "old\n/bin/bash"
            )
        assert count(paused, pid) == count(start(snapshot.snapshot_id), pid) == 2
        paused.pause(mode="filesystem")
        build(Template().from_template("built").run_cmd("echo new >> note"), "derived")
        operate(server, "publish", "built", "shared")
        for each in (paused.connect(request_timeout=180), start(), start("shared")):
            assert listening(each, 8000) and each.files.read("note") == "old\n"
        assert start("derived").files.read("note") == "old\nnew\n"
        assert "Traceback" not in server.log.read_text()
    finally:
        server.remove()
