import json
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.support import assets
from tests.support.clients import cli
from tests.support.guest import sh
from tests.support.server import free_port

NOBODY = pwd.getpwnam("nobody")
EXAMPLES = assets.REPOSITORY / "examples"
EXAMPLE_AND_CONSOLE = """
import os, re, runpy, sys, urllib.request
runpy.run_path(sys.argv[1], run_name="__main__")
get = lambda path: urllib.request.urlopen(f"https://console.{os.environ['E2B_DOMAIN']}{path}").read()
files = re.findall(r'"(/static/.*?)"', get("/").decode())
print(sorted(path.rpartition(".")[2] for path in files if get(path)))
"""


@pytest.mark.parametrize(
    ("example", "says"),
    [
        ("hello.py", "3\n2\n1\nHELLO FROM A MICROVM\nKilled; still running: False\n"),
        ("websocket_server.py", "A plain page\nThe server says: welcome\nIt echoes: hello\n"),
        (
            "pause_and_fork.py",
            "True\nfirst draft, as fork 0 has it\nfirst draft, as fork 1 has it\nAfter the rollback: first draft\n",
        ),
    ],
    ids=["hello", "websocket", "fork"],
)
def test_each_example_runs_and_prints_its_result(server, example, says):
    result = cli(
        "run",
        "--data-dir",
        server.data,
        "--",
        sys.executable,
        EXAMPLES / example,
        env={"PATH": os.environ["PATH"]},
    )
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.endswith(says)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_example_and_has_a_console(
    server, tmp_path, source, monkeypatch
):
    monkeypatch.setenv(
        "npm_config_cache", str(shutil.copytree(assets.console_packages(), tmp_path / "npm"))
    )
    monkeypatch.setenv("npm_config_offline", "true")
    checkout, offline = tmp_path / "checkout", ["--no-index", "--find-links", assets.wheelhouse()]
    assets.copy_sources(checkout)
    shutil.copy(assets.REPOSITORY / ".gitignore", checkout)  # It names the built pages.
    if source == "wheel":
        assets.pip("wheel", *offline, "--no-deps", "--wheel-dir", tmp_path, checkout)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        commit = [
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-qm",
            "All",
        ]
        for arguments in (["init", "-q"], ["add", "."], commit):
            subprocess.run(["git", *arguments], cwd=checkout, check=True)
        requirement = f"git+file://{checkout}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    assets.pip("--python", python, "install", "--no-compile", *offline, requirement)
    shutil.rmtree(checkout)
    server.stop()
    result = cli(
        "run",
        *server.flags,
        "--",
        python,
        "-c",
        EXAMPLE_AND_CONSOLE,
        EXAMPLES / "hello.py",
        program=[python.with_name("e2b-compat")],
        cwd=tmp_path,
    )
    assert result.returncode == 0 and "HELLO FROM A MICROVM" in result.stdout, result.stderr
    assert result.stdout.endswith("['css', 'js', 'svg']\n")
    assert "Stopped" in result.stderr and "e2b-compat:" not in result.stdout
    assert not server.store.is_mount()


def test_run_passes_on_the_status_and_becomes_the_invoking_user(server):
    def run(*command, **options):
        return cli("run", "--data-dir", server.data, "--", *command, **options)

    assert [run("sh", "-c", script).returncode for script in ("exit 7", "kill -9 $$")] == [7, 137]
    assert run("/no/such/program").returncode == 127
    script = 'id -u; curl -sS -H "X-API-Key: $E2B_API_KEY" https://api.$E2B_DOMAIN/sandboxes'
    result = run(
        "sh",
        "-c",
        script,
        env={"PATH": os.environ["PATH"], "SUDO_UID": str(NOBODY.pw_uid)},
        cwd="/",
    )
    assert result.stdout == f"{NOBODY.pw_uid}\n[]", result.stderr


def test_env_works_for_the_user_who_used_sudo_and_for_no_other(server, workspace):
    server.restart(prelude=f"import os; os.environ['SUDO_UID'] = '{NOBODY.pw_uid}'")
    home = workspace / "home"
    home.mkdir()
    os.chown(home, NOBODY.pw_uid, -1)

    def as_user(uid, *arguments):
        # This Python may live where no other user can read, so it loads all that it needs first.
        program = (
            "import os, sys, locale, shutil, encodings.idna, e2b_compat.cli.main as cli;"
            f"parser = cli._parser(); cli._parser = lambda: parser; os.setuid({uid}); cli.main()"
        )
        return cli(
            *arguments,
            "--data-dir",
            server.data,
            program=[sys.executable, "-c", program],
            env={"HOME": str(home)},
        )

    variables = json.loads(as_user(NOBODY.pw_uid, "env", "--json").stdout)
    assert (variables["E2B_DOMAIN"], variables["E2B_API_KEY"]) == (server.domain, server.api_key)
    assert Path(variables["SSL_CERT_FILE"]).read_text().count("BEGIN CERTIFICATE") > 10
    assert f"export E2B_API_KEY={server.api_key}\n" in as_user(NOBODY.pw_uid, "env").stdout
    assert "belongs to the user" in as_user(12345, "env").stderr
    assert "sudo" in as_user(12345, "serve").stderr


def test_serve_explains_why_it_cannot_start(server, tmp_path):
    elsewhere = ["--data-dir", tmp_path, "--cache-dir", assets.CACHE]
    for flags, complaint in (
        (server.flags, f"another server (pid {server.process.pid}) is using"),
        ([*elsewhere, "--listen", f"localhost:{server.port}"], "Address already in use"),
        ([*elsewhere, "--tls-cert", "no.pem", "--tls-key", "no.key"], "cannot use the certificate"),
        (["--max-sandboxes", "many"], "--max-sandboxes"),
    ):
        result = cli("serve", *flags)
        assert result.returncode and complaint in result.stderr and result.stderr.count("\n") == 1


def test_auto_says_why_it_emulates_and_then_serves_only_loopback(tmp_path):
    hide_kvm = 'mount -t tmpfs none /mnt; cp -a /dev/null /dev/urandom /mnt; mount --move /mnt /dev; exec "$@"'
    program = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        hide_kvm,
        "sh",
        sys.executable,
        "-m",
        "e2b_compat",
    ]
    result = cli(
        "serve",
        "--data-dir",
        tmp_path,
        "--cache-dir",
        assets.CACHE,
        "--listen",
        f"0.0.0.0:{free_port()}",
        program=program,
    )
    assert result.returncode == 1
    assert "because /dev/kvm cannot be opened" in result.stderr and "is not served" in result.stderr


def test_an_operators_certificate_serves_their_domain(server, ca_directory):
    pem = str(ca_directory / "server.pem")
    server.restart("--tls-cert", pem, "--tls-key", pem, "--domain", "e2b.localhost")
    assert sh(Sandbox.create(), "echo served") == "served"
    assert json.loads(cli("env", "--json", "--data-dir", server.data).stdout).keys() == {
        "E2B_DOMAIN",
        "E2B_API_KEY",
    }
    server.stop()


def test_doctor_passes_a_healthy_host_and_names_a_missing_package(server, tmp_path):
    has_old = os.uname().machine == "x86_64"
    old = ["--firecracker-dir", assets.firecracker_dir()] if has_old else []
    healthy = cli("doctor", *server.flags, *old)  # Only once, since it may wait for KVM.
    assert (
        healthy.returncode == 0
        and f"ok       a server answers at {server.domain}" in healthy.stdout
    )
    bare = cli("doctor", *server.flags, env={"PATH": str(tmp_path)})
    assert (
        bare.returncode == 1
        and "failure  mmdebstrap: run: sudo apt-get install mmdebstrap" in bare.stdout
    )
    if has_old:
        assert "warning  Firecracker (found 1.12.1, wants 1.16 or later): " in healthy.stdout
