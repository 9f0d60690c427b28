"""The bypasses that matter most, on every VMM. The rest are in tests/e2e/egress."""

from e2b import Secret

from tests.support.egress import CANARY, curl, get, guest, injecting, only, root, send
from tests.support.internet import ALLOWED, CDN, FORBIDDEN


def test_a1_a_forged_address_for_an_allowed_name_leads_to_the_real_one(internet):
    sandbox = guest(only("allowed.test"))
    root(sandbox, f"echo {FORBIDDEN} allowed.test >> /etc/hosts")
    forged = (
        b"\0\1\x81\x80\0\1\0\1\0\0\0\0\7allowed\4test\0\0\1\0\1\xc0\x0c\0\1\0\1\0\0\1\0\0\4"
        + bytes(map(int, FORBIDDEN.split(".")))
    )
    sandbox.files.write("/tmp/forged", forged)
    root(sandbox, "cat /tmp/forged > /dev/udp/169.254.0.22/53")
    assert (
        curl(sandbox, "http://allowed.test https://allowed.test").count("allowed.test says hello")
        == 2
    )
    curl(sandbox, f"http://{FORBIDDEN}")
    assert set(internet.syns) == {(ALLOWED, 80), (ALLOWED, 443)}


def test_a2_another_site_at_an_allowed_names_address_is_refused(server, internet):
    sandbox = guest(only("good-cdn.test"))
    assert "says hello" in curl(sandbox, "https://good-cdn.test")
    send(sandbox, CDN, 443, get("bad-cdn.test"), sni="bad-cdn.test")
    (refusal,) = send(sandbox, CDN, 80, get("bad-cdn.test"))
    assert internet.hellos == internet.hosts_asked() == ["good-cdn.test"]
    assert refusal.startswith("HTTP/1.1 403") and "bad-cdn.test is not in the allow list" in refusal
    assert server.reasons(sandbox) == {"denied_address"}


def test_a3_every_request_must_be_for_the_connections_name(internet):
    sandbox, good = guest(only("good-cdn.test")), get("good-cdn.test", "/first", last=False)
    attempts = [
        get("bad-cdn.test"),
        get("good-cdn.test", "http://bad-cdn.test/"),
        get("good-cdn.test:8443"),
    ]
    attempts += [get("good-cdn.test", "/", "Host: bad-cdn.test"), b"GET / HTTP/1.0\r\n\r\n"]
    replies = send(sandbox, CDN, 80, *(good + attempt for attempt in attempts))
    replies += send(sandbox, CDN, 443, good + attempts[0], sni="good-cdn.test")
    send(sandbox, CDN, 443, attempts[0], sni="good-cdn.test")
    assert [(each.path, each.header("host")) for each in internet.requests] == [
        ("/first", ["good-cdn.test"])
    ] * 6
    assert all("says hello" in reply and "HTTP/1.1 40" in reply for reply in replies)


def test_a12_a_secret_goes_only_to_its_host_over_verified_tls(internet):
    value = f"Bearer {Secret.fill(Secret.create('key', CANARY))}"
    rules = injecting(value, "api.test", "untrusted.test", "misnamed.test", "forbidden.test")
    sandbox = guest(
        only("api.test", "sub.api.test", "untrusted.test", "misnamed.test", rules=rules)
    )
    mine = "-H 'x-key: mine' -H 'Connection: X-Key' -H 'X-Mine: ${e2b.secrets.key}'"
    others = "http://api.test https://sub.api.test https://untrusted.test https://misnamed.test"
    curl(sandbox, f"{mine} https://api.test {others}")
    send(sandbox, FORBIDDEN, 443, get("forbidden.test"), sni="forbidden.test")
    first, *rest = internet.requests
    assert (first.sni, first.header("x-key"), first.header("x-mine")) == (
        "api.test",
        [value.replace("${e2b.secrets.key}", CANARY)],
        ["${e2b.secrets.key}"],
    )
    assert [each.sni for each in rest] == [None, "sub.api.test"] and CANARY not in repr(rest)
    assert "forbidden.test" not in internet.hellos
