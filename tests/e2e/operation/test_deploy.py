"""Follows docs/deploy.md, using the page's own code blocks."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest
from e2b import Sandbox, Secret

from e2b_compat.check.scenarios import SCENARIOS
from e2b_compat.check.trial import run
from e2b_compat.settings import load_settings
from tests.support import assets
from tests.support.builds import start
from tests.support.clients import client_environment, output_of
from tests.support.guest import count, start_counter
from tests.support.manual import block
from tests.support.server import Server, free_port
from tests.support.waiting import accepts, eventually


def test_the_config_file_is_valid(tmp_path):
    (tmp_path / "config.toml").write_text(block("tls_cert"))
    settings = load_settings({"config": tmp_path / "config.toml"}, {})
    assert settings.public_domain(settings.address[1]) == "sandbox.example.com"


def test_the_server_works_behind_the_documented_nginx(server, ca_directory, tmp_path, monkeypatch):
    port, pem = free_port(), str(ca_directory / "server.pem")
    site = block("proxy_pass").replace("listen 443", f"listen 127.0.0.1:{port}")
    site = site.replace(":8443", f":{server.port}").replace("sandbox.example.com", "e2b.localhost")
    site = re.sub(r"/etc/letsencrypt/\S+\.pem", pem, site)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    outer = f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
    (tmp_path / "nginx.conf").write_text(f"{outer} http {{ access_log off; {temporary} {site} }}")
    command = [assets.nginx(), "-e", "stderr"]

    server.restart("--domain", f"e2b.localhost:{port}")
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        nginx = stack.enter_context(subprocess.Popen([*command, "-c", tmp_path / "nginx.conf"]))
        stack.callback(nginx.kill)
        eventually(lambda: accepts("127.0.0.1", port))
        monkeypatch.setenv("E2B_DOMAIN", f"e2b.localhost:{port}")
        for name in ("commands.terminal", "files.signed_urls", "network.private_ports"):
            assert (result := run(SCENARIOS[name])).outcome == "pass", result
        sandbox, data = Sandbox.create(), os.urandom(3 * 2**20)
        sandbox.files.write("large", data)
        assert sandbox.files.read("large", "bytes") == data
        example = [sys.executable, assets.REPOSITORY / "examples/websocket_server.py"]
        assert output_of(example, client_environment(server)).endswith("It echoes: hello")
        sandbox.kill()


@pytest.mark.timeout(900)
def test_a_backup_is_restored_elsewhere(workspace, ca_directory, monkeypatch):
    def follow(script, data):
        script = script.replace("/var/lib/e2b-compat", str(data)).replace("/backups", str(backups))
        commands = [
            line.removeprefix("sudo ") for line in script.splitlines() if "systemctl" not in line
        ]
        subprocess.run(["sh", "-ec", "\n".join(commands)], check=True)

    backups = workspace / "backups"
    backups.mkdir()
    first, second = (Server(workspace / name, ca_directory) for name in ("first", "second"))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, backups)
        for server in (first, second):
            stack.callback(server.remove)
        monkeypatch.setenv("E2B_DOMAIN", first.start().domain)
        monkeypatch.setenv("E2B_API_KEY", first.api_key)
        running = Sandbox.create(timeout=3600)
        pid = start_counter(running)
        assert count(running, pid) == 1
        running.create_snapshot("saved")
        Secret.create("key", "value")
        first.stop()
        follow(block("tar --create"), first.data)

        shutil.rmtree(second.data)
        follow(block("tar --extract"), second.data)
        monkeypatch.setenv("E2B_DOMAIN", second.start().domain)
        assert count(Sandbox.connect(running.sandbox_id), pid) == 2
        assert count(start("saved"), pid) == 2 and Secret.exists("key")
        second.clear()
        second.stop()
        assert not second.store.is_mount() and not second.cgroups()
