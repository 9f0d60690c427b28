"""The egress gateway in ordinary use, by users and by operators."""

import base64
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, AsyncSecret, Sandbox, Secret, SecretException

import e2b_compat
from engine.vm.machines import gateway_uid
from tests.support.assets import REPOSITORY
from tests.support.egress import CANARY, curl, get, guest, injecting, only, root, send
from tests.support.guest import sh
from tests.support.internet import ALLOWED, DEAD, FORBIDDEN


@pytest.mark.quick
def test_precedence_is_e2bs(internet):
    sandbox = guest()
    for network, reached in (
        ({}, {ALLOWED, FORBIDDEN}),
        ({"allow_out": [ALLOWED]}, {ALLOWED, FORBIDDEN}),
        ({"deny_out": [FORBIDDEN]}, {ALLOWED}),
        ({"allow_out": ["93.184.1.0/28"], "deny_out": [ALLOWED, FORBIDDEN]}, {ALLOWED}),
        ({"allow_internet_access": False, "allow_out": [FORBIDDEN]}, {FORBIDDEN}),
        ({"deny_out": [ALL_TRAFFIC]}, set()),
    ):
        sandbox.update_network(network)
        internet.reset()
        curl(sandbox, f"http://{ALLOWED} http://{FORBIDDEN}")
        assert (
            {address for address, _ in internet.syns}
            == {each.address for each in internet.requests}
            == reached
        )
    assert "internet access is off" in curl(guest(allow_internet_access=False), f"http://{ALLOWED}")
    # An open sandbox's TLS is not intercepted.
    sandbox.update_network({})
    assert "Simulated public CA" in curl(sandbox, "-kv https://allowed.test")


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"allowOut": ["a.test"]}, "ALL_TRAFFIC"),
        ({"denyOut": ["a.test"]}, "only addresses"),
        ({"denyOut": ["::/0"]}, "unspecified"),
        ({"allowOut": ["0.0.0.0"]}, "unspecified"),
        ({"allowOut": ["a b"]}, "host name"),
        ({"allowOut": ["1.2.3.999"]}, "host name"),
        ({"allowOut": ["1.2.3.4"] * 1001}, "1000 entries"),
        ({"dnsServers": ["10.0.0.1"]}, "private"),
        ({"dnsServers": ["dns.test"]}, "IPv4"),
        ({"rules": injecting("x", "*")}, "host name"),
        ({"rules": injecting("x", *(f"h{n}.test" for n in range(11)))}, "10 hosts"),
        ({"rules": injecting("x" * 2049, "a.test")}, "2048"),
        ({"rules": injecting("a\r\nB: c", "a.test")}, "control character"),
        ({"rules": injecting("${e2b.secrets.open", "a.test")}, "placeholder"),
        ({"rules": injecting("${e2b.identity.tokens.t}", "a.test")}, "iam"),
        (
            {"rules": {"a.test": [{"transform": {"headers": {"Host": "b.test"}}}]}},
            "set by the gateway",
        ),
        ({"rules": {"a.test": [{"block": True}]}}, "block"),
        ({"egressProxy": {"address": "a.test"}}, "HOST:PORT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_policy_names_its_cause(server, network, cause):
    for method, path, body in (
        ("POST", "/v2/sandboxes", {"templateID": "base", "network": network}),
        ("PUT", "/sandboxes/any/network", network),
    ):
        reply = server.request(method, path, json=body).json()
        assert reply["code"] == 400 and cause in reply["message"]


async def test_secrets_are_write_only_and_outlive_the_server(server, internet):
    made = Secret.create("My-Key", "first", metadata={"a": "b"})
    assert (made.name, made.version, Secret.fill(made)) == ("my-key", 1, "${e2b.secrets.my-key}")
    assert (await AsyncSecret.update(made.secret_id, CANARY)).version == 2
    assert Secret.get_info("MY-KEY").metadata == {"a": "b"}
    for name, value, complaint in (
        ("my-key", "x", "409"),
        ("sec_x", "x", "400"),
        ("big", "x" * 20_000, "400"),
    ):
        with pytest.raises(SecretException, match=complaint):
            Secret.create(name, value)
    network = only("api.test", rules=injecting(f"a {Secret.fill(made)}", "api.test"))
    sandbox = guest(network)
    assert network.items() <= sandbox.get_info().network.items()
    server.restart()
    curl(sandbox, "https://api.test")
    assert internet.requests[0].header("x-key") == [f"a {CANARY}"]
    assert [each.name for each in Secret.list().next_items()] == ["my-key"]
    assert [Secret.destroy("my-key"), Secret.destroy("my-key"), Secret.exists("my-key")] == [
        True,
        False,
        False,
    ]


def test_a_randomized_placeholder_is_swapped_only_when_it_is_sent(internet):
    stand_in = Secret.fill(Secret.create("key", CANARY, randomized_placeholder=True))
    rules = injecting(stand_in, "api.test") | injecting("${e2b.secrets.key}", "named.test")
    sandbox = guest({"rules": rules}, envs={"KEY": stand_in})
    for arguments in (
        '-H "X-Key: $KEY" https://api.test',
        "-H 'X-Key: guess' https://api.test",
        "https://named.test",
    ):
        curl(sandbox, arguments)
    assert [each.header("x-key") for each in internet.requests] == [[CANARY], []]
    assert stand_in not in repr(sandbox.get_info())


def package_fixtures(directory):
    """A package for each of pip, npm and apt, and a git repository, as files of one site."""
    wheel, tarball = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "print('from pip')")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        archive.writestr(
            "tiny-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    sources = {
        "package/package.json": '{"name": "tiny", "version": "1.0.0"}',
        "package/index.js": "console.log('from npm')",
        "deb/DEBIAN/control": "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: Test\nDescription: Test\n",
        "deb/tiny": "from apt",
        "repo/file": "from git",
    }
    for name, text in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        archive.add(directory / "package", "package")
    script = "dpkg-deb -b deb tiny.deb; cd repo; git init; git add .; git -c user.name=Test -c user.email=test@example.com commit -m All; git update-server-info"
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)
    deb, git = (directory / "tiny.deb").read_bytes(), directory / "repo/.git"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball.getvalue()).digest()).decode()
    version = {
        "name": "tiny",
        "version": "1.0.0",
        "dist": {"tarball": "https://allowed.test/tiny.tgz", "integrity": integrity},
    }
    return {
        "/simple/tiny/": b'<a href="/tiny-1-py3-none-any.whl">tiny-1-py3-none-any.whl</a>',
        "/tiny-1-py3-none-any.whl": wheel.getvalue(),
        "/npm/tiny": json.dumps(
            {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        ).encode(),
        "/tiny.tgz": tarball.getvalue(),
        "/apt/./Packages": f"{sources['deb/DEBIAN/control']}Filename: tiny.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n".encode(),
        "/apt/tiny.deb": deb,
        "/page": b"a page",
        **{
            f"/repo/{path.relative_to(git)}": path.read_bytes()
            for path in git.rglob("*")
            if path.is_file()
        },
    }


def test_everyday_clients_work_through_interception(internet, tmp_path):
    internet.files, site = package_fixtures(tmp_path), "https://allowed.test"
    sandbox = guest(only("allowed.test"))
    apt = f"rm -f /etc/apt/sources.list.d/*; echo deb [trusted=yes] {site}/apt ./ > /etc/apt/sources.list"
    websocket = "w = new WebSocket('wss://allowed.test/websocket'); w.onopen = () => w.send('echo'); w.onmessage = m => console.log(m.data)"
    for command, expected in {
        f"curl -s {site}/page": "a page",
        f"head -c 3M /dev/zero | curl -sv --http1.1 --data-binary @- {site}/page 2>&1 | grep -o '100 *'": "100",
        f"head -1 <(curl -sN {site}/events 2> /dev/null)": "data: tick",
        f"git clone -q {site}/repo && cat repo/file": "from git",
        f"pip install -q --index-url {site}/simple tiny && python -m tiny": "from pip",
        f"python -c 'from pip._vendor import requests; print(requests.get(\"{site}/page\").text)'": "a page",
        f"sudo sh -c '{apt}; apt-get update && apt-get install -y tiny' >&2 && cat /tiny": "from apt",
        f"npm install -s --no-audit --registry {site}/npm tiny && node -r tiny -e ''": "from npm",
        f"sudo node -e 'fetch(\"{site}/page\").then(r => r.text()).then(console.log)'": "a page",
        f'node --experimental-websocket -e "{websocket}"': "echo",
    }.items():
        assert sh(sandbox, command).endswith(expected), command
    assert 3 * 2**20 in [len(each.body) for each in internet.requests]


@pytest.mark.parametrize(
    "mib", [64, pytest.param(5120, marks=[pytest.mark.soak, pytest.mark.timeout(3600)])]
)
def test_a_large_download_streams_through(server, internet, mib):
    sandbox = guest(only("allowed.test", FORBIDDEN))
    for url in (f"https://allowed.test/zeros/{mib}", f"http://{FORBIDDEN}/zeros/64"):
        size = sh(sandbox, f"curl -s -o /dev/null -w '%{{size_download}}' {url}", timeout=0)
        assert int(size) == int(url.rpartition("/")[2]) * 2**20
    status = Path(f"/proc/{server.gateway_pid()}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 200 * 1024


def test_d12_failing_resolvers_and_origins_fail_closed_with_a_reason(server, internet):
    sandbox = guest(only("*.test"))
    internet.zone["two.test"] = [DEAD, "10.9.8.7", ALLOWED]
    for mood, name, expected in (
        ("truncating", "allowed.test", "says hello"),
        ("failing", "allowed.test", "lookup_failed"),
        ("silent", "allowed.test", "lookup_failed"),
        (None, "missing.test", "no_address"),
        (None, "two.test", "says hello"),
    ):
        internet.resolver_mood = mood
        assert expected in send(sandbox, FORBIDDEN, 80, get(name))[0]
    assert {address for address, _ in internet.syns} == {ALLOWED, DEAD}
    assert "expired" in curl(sandbox, "https://expired.test")
    assert internet.hosts_asked() == ["allowed.test", "two.test"]


def test_the_operators_mirrors_exceptions_and_blocks_apply_only_as_listed(
    server, internet, tmp_path, monkeypatch
):
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = https://me:{CANARY}@mirror.test/simple\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    mirrors = server.data / "mirrors"
    mirrors.unlink()
    try:
        server.restart("--egress-allow", "10.1.0.0/16:22", "--egress-block", FORBIDDEN)
        assert [line for line in mirrors.read_text().splitlines() if line[0] != "#"] == [
            "mirror.test"
        ]
        assert "mirror.test" in server.log.read_text() and CANARY not in server.log.read_text()
    finally:
        mirrors.write_text("")
    sandbox = guest()
    assert "Sandbox egress CA" in curl(sandbox, "-v https://mirror.test/")
    send(
        sandbox,
        "10.9.8.7",
        80,
        get("intranet.test"),
        get("mirror.test", last=False) + get("intranet.test"),
    )
    send(sandbox, "10.9.8.7", 8443, get("mirror.test"), sni="mirror.test")
    for address, port in (("10.1.2.3", 22), ("10.1.2.3", 853), (FORBIDDEN, 22)):
        root(sandbox, f"head -1 < /dev/tcp/{address}/{port}")
    sandbox.update_network(only("allowed.test"))
    send(sandbox, "10.9.8.7", 80, get("mirror.test"))
    assert internet.hosts_asked() == ["mirror.test"] * 2
    assert internet.syns == [("10.9.8.7", 443), ("10.9.8.7", 80), ("10.1.2.3", 22)]
    server.clear()
    server.stop()


def test_a_paused_guest_still_validates_after_the_ca_is_rotated(server, internet):
    old = guest(only("allowed.test"))
    old.pause()
    (server.data / "egress-ca/current").unlink()
    server.restart()
    outputs = [
        curl(each, "-v https://allowed.test")
        for each in (old.connect(), guest(only("allowed.test")))
    ]
    assert all("says hello" in output for output in outputs)
    assert len({output.partition("Sandbox egress CA")[2][:9] for output in outputs}) == 2


def test_the_gateway_is_confined(server):
    process = Path(f"/proc/{server.gateway_pid()}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    assert {*status["Uid"].split(), *status["Gid"].split()} == {str(gateway_uid(server.data))}
    assert (int(status["CapPrm"], 16), int(status["NoNewPrivs"]), status["Groups"].split()) == (
        0,
        1,
        [],
    )
    assert not (process / "root/etc").exists() and not Path(f"{process}/root{server.data}").exists()
    assert not [
        name
        for name in server.descriptors(server.gateway_pid())
        if name.startswith(("net:", str(server.data)))
    ]
    assert b"E2B_" not in (process / "environ").read_bytes()


def test_the_allow_list_example_runs_and_the_audit_command_shows_decisions(server, internet):
    command = [sys.executable, "-m", "e2b_compat"]
    example = [sys.executable, REPOSITORY / "examples/allow_list_and_key.py", "api.test"]
    output = subprocess.check_output(
        [*command, "run", "--data-dir", server.data, "--", *example], text=True
    )
    assert "api.test says hello" in output and "is not in the allow list" in output
    assert (
        internet.requests[0].header("authorization") == ["Bearer not-a-real-key"]
        and "not-a-real" not in output
    )

    sandbox = Sandbox.create(network=only("allowed.test"))
    curl(sandbox, f"http://allowed.test/path?{CANARY} http://forbidden.test")
    audit = [*command, "egress", "--data-dir", server.data]
    table = subprocess.check_output([*audit, sandbox.sandbox_id], text=True)
    for line in (
        "allow dns        allowed.test allowed_name A",
        "allowed.test:80 host_matches GET /path\n",
        "DENY  dns        forbidden.test",
    ):
        assert line in table
    assert CANARY not in table
    assert {each.name for each in e2b_compat.egress_log(sandbox) if not each.allowed} == {
        "forbidden.test"
    }
    assert json.loads(
        subprocess.check_output([*audit, "--json", sandbox.sandbox_id])
    ) == server.decisions(sandbox)
    assert (
        "does not exist" in subprocess.run([*audit, "nope"], capture_output=True, text=True).stderr
    )
