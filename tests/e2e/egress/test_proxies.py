"""Real guests behind the operator's HTTP proxy, and behind SOCKS5 proxies of their own."""

import pytest
from e2b import Sandbox, Template

import e2b_compat
from engine.egress.upstream import STAND_IN
from engine.util import certificates
from tests.support import proxies
from tests.support.builds import build
from tests.support.console_client import Client
from tests.support.egress import curl, guest, injecting, only, root
from tests.support.internet import ALLOWED, API, CDN, DEAD, FORBIDDEN
from tests.support.proxies import HTTP_PROXY, PASSWORD, SOCKS_PROXY, SOCKS_TLS_PORT, USERNAME
from tests.support.registry import Registry, busybox_layer
from tests.support.waiting import eventually

SOCKS = {"address": f"socks.test:{SOCKS_PROXY[1]}", "username": USERNAME, "password": PASSWORD}
SOCKS_IN_TLS = SOCKS | {
    "address": f"{SOCKS_PROXY[0]}:{SOCKS_TLS_PORT}",
    "tls": {"server_name": "socks.test", "ca_cert": certificates.public_part(proxies.PRIVATE_CA)},
}


@pytest.fixture
def socks(internet, tmp_path):
    internet.zone["socks.test"] = [SOCKS_PROXY[0]]
    with proxies.microsocks(internet, tmp_path) as asked:
        yield asked


@pytest.fixture
def behind_proxy(server, internet, tmp_path, monkeypatch):
    """Restarts the server with more flags, and returns what the proxy has been asked for."""

    def restart(*flags):
        with monkeypatch.context() as patch:
            patch.setenv("E2B_COMPAT_UPSTREAM_PROXY", proxies.http_proxy_url())
            server.restart(*flags)
        internet.reset()
        internet.zone["socks.test"] = [SOCKS_PROXY[0]]
        return asked

    ports = (80, 443, 5003, SOCKS_TLS_PORT)
    with proxies.tinyproxy(internet, tmp_path, *(f"ConnectPort {n}" for n in ports)) as asked:
        yield restart
    server.clear()
    server.stop()
    assert PASSWORD not in server.log.read_text()


def reasons(sandbox):
    return {each.reason for each in e2b_compat.egress_log(sandbox) if not each.allowed}


def test_guests_and_webhooks_go_through_the_upstream_proxy(server, internet, behind_proxy, socks):
    asked = behind_proxy("--upstream-proxy-exceptions", f"localhost,.cdn.test,{FORBIDDEN}")
    internet.zone["a.cdn.test"] = [CDN]
    hook = {"name": "n", "url": "https://hooks.test/in", "events": ["sandbox.lifecycle.created"]}
    hook = server.request("POST", "/events/webhooks", json=hook | {"signatureSecret": "s"}).json()
    sandbox = guest()
    eventually(lambda: "hooks.test" in internet.hosts_asked())
    server.request("DELETE", f"/events/webhooks/{hook['id']}")

    urls = f"http://allowed.test http://a.cdn.test http://{FORBIDDEN}"
    assert curl(sandbox, urls).count("says hello") == 3
    curl(sandbox, f"http://intranet.test http://{HTTP_PROXY[0]}:{HTTP_PROXY[1]} {ALLOWED}:8443")
    assert asked() == [f"{API}:443", f"{ALLOWED}:80", f"{ALLOWED}:8443"]
    assert reasons(sandbox) == {"private_address", "proxy_refused"}

    sandbox.update_network(only("allowed.test", egress_proxy=SOCKS_IN_TLS))
    assert "says hello" in curl(sandbox, "https://allowed.test")
    assert asked()[3:] == [SOCKS_IN_TLS["address"]] and socks() == ["allowed.test:443"]
    assert set(internet.syns) == {HTTP_PROXY, (CDN, 80), (FORBIDDEN, 80)}


def test_guests_and_image_pulls_work_when_only_the_proxy_resolves(
    server, internet, behind_proxy, tmp_path
):
    with Registry(internet, tmp_path / "registry", 5003) as registry:
        image = registry.push("tiny", busybox_layer())
        asked = behind_proxy("--upstream-proxy-resolves")
        internet.zone["registry.test"] = [API]
        build(Template().from_image(image), skip_cache=True)
    assert set(asked()) == {f"{API}:5003"} and set(internet.syns) == {HTTP_PROXY}

    asked, before = behind_proxy("--upstream-proxy-resolves", "--egress-resolvers", DEAD), asked()
    sandbox = guest({"rules": injecting("value", "allowed.test")})
    assert STAND_IN in root(sandbox, "getent hosts allowed.test")
    assert curl(sandbox, "https://allowed.test http://allowed.test").count("says hello") == 2
    assert internet.requests[0].header("x-key") == ["value"]
    curl(sandbox, "allowed.test:8443")
    assert asked()[len(before) :] == ["allowed.test:443", "allowed.test:80"]
    assert reasons(sandbox) == {"name_needed"} and set(internet.syns) == {HTTP_PROXY}


def test_a_sandbox_has_a_socks_proxy_of_its_own(server, internet, socks):
    for address, cause in (("intranet.test:1080", "private"), ("missing.test:1", "no IPv4")):
        with pytest.raises(Exception, match=f"400: .*{cause}"):
            guest({"egress_proxy": {"address": address}})
    assert not server.vms()

    sandbox = guest({"egress_proxy": SOCKS, "deny_out": [FORBIDDEN]})
    internet.reset()
    internet.zone["socks.test"] = [SOCKS_PROXY[0]]
    assert "says hello" in curl(sandbox, f"http://allowed.test http://{FORBIDDEN}")
    assert socks() == [f"{ALLOWED}:80"] and set(internet.syns) == {SOCKS_PROXY}

    stream = sandbox.commands.run("curl -sN allowed.test/events?often", background=True, timeout=0)
    eventually(lambda: any("events" in each.path for each in internet.requests))
    sandbox.update_network({"egress_proxy": SOCKS_IN_TLS})
    with pytest.raises(Exception, match="code 56"):  # A reset.
        stream.wait()
    shown = {"address": SOCKS_IN_TLS["address"], "username": USERNAME}
    assert sandbox.get_info().network["egress_proxy"] == shown | {
        "tls": {"server_name": "socks.test"}
    }

    # The console edits a policy by sending back what it has read.
    with Client(server.domain) as console:
        console.sign_in(server.api_key)
        policy = console.get(f"/console/sandboxes/{sandbox.sandbox_id}/policy")
        edited = policy.json() | {"denyOut": [FORBIDDEN]}
        console.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=edited).raise_for_status()
    sandbox.pause()
    server.restart()
    copy = Sandbox.connect(sandbox.sandbox_id).fork()[0]
    assert curl(copy, "-o /dev/null -w %{size_download} allowed.test/zeros/8") == str(8 * 2**20)
    assert set(internet.syns) == {SOCKS_PROXY, (SOCKS_PROXY[0], SOCKS_TLS_PORT)}

    copy.update_network({"egress_proxy": SOCKS | {"password": "wrong"}})
    assert "proxy_auth_failed" in curl(copy, "allowed.test")
    copy.update_network({})
    assert "says hello" in curl(copy, "allowed.test") and (ALLOWED, 80) in internet.syns
    files = [server.log, *server.data.glob("*.db*"), *server.data.glob("api/*.db*")]
    assert not any(PASSWORD.encode() in each.read_bytes() for each in files)
    assert PASSWORD not in policy.text
