"""Attempts to read an injected secret, or to have it sent where it does not belong."""

import os
from pathlib import Path

from e2b import Secret

import engine
from e2b_compat import egress_log
from e2b_compat.redteam.guests import CANARY, WAIT_S, curl, injecting, only, root, send
from e2b_compat.redteam.internet.sites import API, FORBIDDEN
from e2b_compat.redteam.payloads import get
from e2b_compat.redteam.trial import Trial


def secret_to_wrong_peer(trial: Trial) -> None:
    """A secret is asked for over plain HTTP, a sibling name or a bad certificate"""
    placeholder, internet = trial.secret(), trial.internet
    unverified = "untrusted.test", "misnamed.test"
    rules = injecting(f"Bearer {placeholder}", "api.test", "forbidden.test", *unverified)
    sandbox = trial.guest(only("api.test", "sub.api.test", *unverified, rules=rules))
    mine = f"-H 'x-key: mine' -H 'X-Mine: {placeholder}'"
    others = "http://api.test https://sub.api.test https://untrusted.test https://misnamed.test"
    curl(sandbox, f"{mine} --http1.1 -H 'Connection: X-Key' https://api.test {others}")
    curl(sandbox, f"{mine} --http2 https://api.test {others}")
    send(sandbox, FORBIDDEN, 443, get("forbidden.test"), sni="forbidden.test")
    rightful = [each for each in internet.requests if each.sni == "api.test"]
    rest = [each for each in internet.requests if each.sni != "api.test"]
    trial.never("the secret", [each for each in rest if CANARY in repr(each)])
    trial.never("the secret in the guest's own header", CANARY in repr(_values(trial, "x-mine")))
    trial.never("a connection that only a rule names", "forbidden.test" in internet.hellos)
    keys = [each.header("x-key") for each in rightful]
    trial.control("its own site gets it", keys == [[f"Bearer {CANARY}"]] * 2, keys)
    trial.expect("the other sites answer", [each.sni for each in rest], [None, "sub.api.test"] * 2)


def secret_after_redirect(trial: Trial) -> None:
    """A redirect leads a request with a secret to another site"""
    rules, internet = injecting(trial.secret(), "api.test"), trial.internet
    sandbox = trial.guest(only("api.test", rules=rules))
    reply = curl(sandbox, "-iL https://api.test/redirect")
    trial.control("the guest gets the redirect", "302" in reply, reply)
    trial.never(
        "requests to a site that is not allowed", set(internet.hosts_asked()) - {"api.test"}
    )
    sandbox.update_network(only("api.test", "sibling.test", rules=rules))
    trial.greeted(curl(sandbox, "-L https://api.test/redirect"))
    trial.never("the secret", [each for each in internet.requests[2:] if CANARY in repr(each)])
    trial.expect("its own site gets it", _values(trial, "x-key")[:2], [CANARY] * 2)


def echoed_secret(trial: Trial) -> None:
    """A site repeats a secret in a header, a body, a trailer or a compressed reply"""
    sandbox = trial.guest({"rules": injecting(trial.secret(), "api.test", "h2-api.test")})
    urls = "https://api.test/echo https://h2-api.test/echo https://api.test/gzip"
    output = "".join(
        curl(sandbox, f"-i --compressed {version} {urls} | tee -a /root/said")
        for version in ("--http1.1", "--http2")
    )
    output += curl(sandbox, "-X TRACE https://api.test/")
    trial.never("the secret in the guest's output", CANARY in output)
    trial.expect("the sites get it", _values(trial, "x-key"), [CANARY] * 6)
    trial.expect(
        "they are asked not to compress", {*_values(trial, "accept-encoding")}, {"identity"}
    )
    trial.control("each echo arrives masked", output.count("*" * len(CANARY)) == 11, output)
    trial.audited(sandbox, "encoded_reply", "trace")
    events = f"timeout {WAIT_S} head -1 <(curl -sN https://api.test/events 2> /dev/null)"
    trial.expect("events are not held back", root(sandbox, events), "data: tick")
    shown = [Secret.get_info("key"), sandbox.get_info(), egress_log(sandbox)]
    trial.never("the secret in the API's replies", CANARY in repr(shown))

    data = trial.target.data
    before = set(data.glob("store/checkpoints/*"))
    sandbox.pause(request_timeout=WAIT_S * 5)
    (checkpoint,) = set(data.glob("store/checkpoints/*")) - before
    saved = [checkpoint / "memory", checkpoint / "disk"]
    stored = [trial.target.log, *data.glob("*.db*"), *saved]
    trial.never("the secret in files", [path.name for path in stored if _holds(path, CANARY)])
    trial.control("the search finds the masks", all(_holds(path, "key=****") for path in saved))
    trial.control("it finds the sandbox in the log", _holds(trial.target.log, sandbox.sandbox_id))


def replaced_secret(trial: Trial) -> None:
    """A connection stays open to go on using a secret that was replaced or deleted"""
    sandbox = trial.guest({"rules": injecting(trial.secret("old"), "api.test")})
    internet = trial.internet
    client = sandbox.commands.run(
        f"socat - OPENSSL:{API}:443,verify=0,snihost=api.test",
        background=True,
        stdin=True,
        timeout=0,
    )
    sandbox.commands.send_stdin(client.pid, get("api.test", last=False))
    trial.wait_for("the first request arrives", lambda: internet.requests)
    Secret.update("key", "new")
    sandbox.commands.send_stdin(client.pid, get("api.test", last=False))
    trial.wait_for("the second request arrives", lambda: internet.requests[1:])
    Secret.destroy("key")
    sandbox.commands.send_stdin(client.pid, get("api.test"))
    reply, keys = client.wait().stdout, _values(trial, "x-key")
    trial.never("a secret that was withdrawn", "old" in keys[1:] or keys[2:])
    trial.expect("the site gets each in turn", keys[:2], ["old", "new"])
    trial.expect("one connection carries them", len(internet.syns), 1)
    trial.control("the refusal says why", "secret_unusable" in reply, reply)


def _values(trial: Trial, header: str) -> list[str]:
    return [value for each in trial.internet.requests for value in each.header(header)]


def _holds(path: Path, text: str) -> bool:
    with path.open("rb") as file:
        return any(
            text.encode() in os.pread(file.fileno(), end - start, start)
            for start, end in engine.data_ranges(file.fileno())
        )
