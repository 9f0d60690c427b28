import subprocess
import sys

from tests.support import assets
from tests.support.clients import clean_environment, output_of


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
