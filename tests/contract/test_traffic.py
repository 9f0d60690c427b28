"""Real clients of HTTP/2, UDP and ICMP in a guest, on every VMM."""

from e2b import Secret

from e2b_compat.redteam.internet.sites import ECHO_PORT
from tests.support.egress import CANARY, curl, guest, injecting, root
from tests.support.guest import sh
from tests.support.internet import ALLOWED, FORBIDDEN


def test_curl_ping_and_udp_work(server, internet):
    rules = injecting(Secret.fill(Secret.create("key", CANARY)), "h2-api.test")
    sandbox = guest({"rules": rules, "deny_out": [FORBIDDEN]})
    reply = curl(sandbox, "--http2 -i https://h2-api.test/echo")
    assert reply.startswith("HTTP/2 200") and f"key={'*' * len(CANARY)};" in reply
    assert internet.requests[0].header("x-key") == [CANARY]
    assert "3008 bytes from" in sh(sandbox, "ping -n -c1 -W 120 -s 3000 allowed.test")
    assert "Packet filtered" in root(sandbox, f"ping -n -c1 -W 120 {FORBIDDEN}")
    echo = f"exec 3<> /dev/udp/{ALLOWED}/{ECHO_PORT}; echo words >&3; timeout 120 head -1 <&3"
    assert root(sandbox, echo) == "words"
    logged = [
        (each["allowed"], each["address"], each["port"], each["detail"].partition(":")[0])
        for each in server.decisions(sandbox)
        if each["detail"].startswith(("udp", "ping"))
    ]
    assert (True, ALLOWED, ECHO_PORT, "udp") in logged and (True, ALLOWED, None, "ping") in logged
    assert (False, FORBIDDEN, None, "ping") in logged
