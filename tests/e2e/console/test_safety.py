"""What guests, other teams and former holders of a key must not get from the console."""

import itertools
import json

import pytest
from e2b import Sandbox
from playwright.sync_api import expect
from websockets import ConnectionClosed, InvalidStatus

from e2b_compat.console import terminal, throttle
from e2b_compat.console.routes import CONSOLE_ROUTES
from e2b_compat.control.routes import OPERATOR_ROUTES
from e2b_compat.services.credentials import key_id
from tests.support.clients import operate
from tests.support.console import (
    button,
    follow_link,
    link,
    row,
    sign_in,
    type_command,
)
from tests.support.console_client import Client, read_until
from tests.support.guest import listening, sh
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=document.title=1>"
# Runs in a guest's page, in the browser of someone who is signed in to the console.
FROM_A_SIBLING = """async ([origin, id]) => {
    const sandbox = `${origin}/api/sandboxes/${id}`, credentials = "include";
    const outcome = (promise) => promise.then(() => "reached", () => "blocked");
    const loads = (tag, src) => new Promise((onload, onerror) =>
        document.body.append(Object.assign(document.createElement(tag), {src, onload, onerror})));
    await outcome(fetch(`${sandbox}/pause`, {method: "POST", mode: "no-cors", credentials}));
    await loads("iframe", `${origin}/sandboxes`);
    document.cookie = `__Host-console=theirs; Secure; Path=/; Domain=${location.hostname.replace(/^[^.]*./, "")}`;
    return {
        read: await outcome(fetch(sandbox, {credentials})),
        kill: await outcome(fetch(sandbox, {method: "DELETE", credentials})),
        script: await outcome(loads("script", `${origin}/api/guests/${id}/file?path=a.js`)),
        terminal: await outcome(new Promise((onopen, onerror) => Object.assign(
            new WebSocket(`${origin.replace("https", "wss")}/api/guests/${id}/terminal?shell=a`), {onopen, onerror}))),
        cookie: document.cookie,
    };
}"""


def test_a_guests_page_can_neither_use_nor_frame_the_console(server, sandbox, page):
    name, origin = sandbox.sandbox_id, f"https://console.{server.domain}"
    sandbox.files.write("a.js", "0")
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0)
    sign_in(page, server.api_key)
    [cookie] = page.context.cookies()
    assert cookie["name"].startswith("__Host-") and cookie["httpOnly"] and cookie["secure"]
    eventually(lambda: listening(sandbox, 8000), 60)
    theirs = page.context.new_page()
    theirs.goto(f"https://8000-{name}.{server.domain}/")

    seen = theirs.evaluate(FROM_A_SIBLING, [origin, name])
    assert seen == dict.fromkeys(("read", "kill", "script", "terminal"), "blocked") | {"cookie": ""}
    assert not theirs.frames[1].url.startswith(origin)
    with theirs.expect_response(f"{origin}/api/**") as navigating:
        theirs.evaluate("(url) => { location = url }", f"{origin}/api/guests/{name}/file?path=a.js")
    assert navigating.value.status == 403
    assert server.listed() == {name: "running"} and len(sandbox.commands.list()) == 1
    page.reload()
    expect(row(page, name)).to_contain_text("Running")
    # The headers that route the SDK's requests must not bring a guest's page to this origin.
    routed = {"E2b-Sandbox-Id": name, "E2b-Sandbox-Port": "8000"}
    reply = server.request("GET", "/", host="console", headers=routed)
    policy = reply.headers["content-security-policy"]
    assert "Directory listing" not in reply.text
    assert "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_a_guests_text_stays_text_and_its_files_are_never_pages(server, page, client):
    sandbox = Sandbox.create(timeout=3600, metadata={MARKUP: MARKUP})
    base, script = f"/sandboxes/{sandbox.sandbox_id}", "<script>document.title=1</script>"
    files = {f"{MARKUP}.html": script, "a\u202egpj.svg": f"<svg>{script}</svg>", "b.png": script}
    sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    sign_in(page, server.api_key)
    expect(row(page, f"{MARKUP}={MARKUP}")).to_be_visible()
    page.goto(f"{base}/files")
    for name in (f"{MARKUP}.html", "a\\u202egpj.svg"):
        link(page, name).click()
        expect(page.get_by_label("Preview")).to_contain_text(script)
        page.go_back()
    link(page, "b.png").click()
    expect(page.get_by_text("This file has no preview")).to_be_visible()
    link(page, "Terminal").click()
    type_command(page, f"printf '\\e]0;1\\a%s%s\\n' '{MARKUP}' shown", f"{MARKUP}shown")
    assert page.title().startswith(sandbox.sandbox_id) and not page.locator("img").count()

    route = f"/guests/{sandbox.sandbox_id}/file"
    with page.expect_download(), pytest.raises(Exception, match="Download is starting"):
        page.goto(f"/api{route}?path={MARKUP}.html")
    client.sign_in(server.api_key)
    for path in files:
        headers = client.get(route, params={"path": path}).headers
        assert headers["content-type"] == "application/octet-stream"
        assert headers["content-disposition"].startswith("attachment;")
        assert "sandbox" in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"


def test_revoking_a_key_ends_its_sign_ins_and_terminals(server, page, client, team):
    sandbox = Sandbox.create(api_key=team[1], timeout=3600)
    sign_in(page, team[1], f"/sandboxes/{sandbox.sandbox_id}/terminal")
    type_command(page, "echo {still,here}", "still here")
    client.sign_in(team[1])
    with client.terminal(sandbox) as idle, client.terminal(sandbox) as typing:
        for each in (idle, typing):
            read_until(each, b"$ ")
        operate(server, "keys", "revoke", key_id(team[1]))
        assert client.get("/console/sandboxes").status_code == 401
        with pytest.raises(ConnectionClosed):
            typing.send(b"touch /tmp/late\n")
            read_until(typing, b"never")
        with pytest.raises(ConnectionClosed) as closing:
            read_until(idle, b"never")
    assert closing.value.rcvd.code == terminal.SIGNED_OUT
    expect(page.get_by_label("API key")).to_be_visible()
    eventually(lambda: not sandbox.commands.list())
    assert not sandbox.files.exists("/tmp/late")


def test_a_team_sees_only_its_own_and_changes_need_the_consoles_origin(
    server, sandbox, client, team
):
    name = sandbox.sandbox_id
    server.request("POST", "/sandboxes", json={"templateID": name})  # A failed create, and a gap.
    paths = [path.format(sandbox=name) for _, path, _ in CONSOLE_ROUTES]
    paths += [f"/guests/{name}/{each}" for each in ("ports", "directory", "file", "terminal")]
    paths += [f"/sandboxes/{name}", f"/console/sandboxes?q={name}&state=all"]
    assert {client.get(path).status_code for path in paths} == {401}
    assert client.get("/v2/sandboxes", headers={"X-API-Key": server.api_key}).status_code == 401
    client.sign_in(team[1])
    for path in paths:
        reply = client.get(path)
        assert reply.status_code in (403, 404) or name not in reply.text, path
        assert reply.status_code == 404 or f"/{name}" not in path, path
        assert client.get(path, params={"team": "default"}).status_code == 403, path
    for method, path, _ in OPERATOR_ROUTES:
        for spelling in (path, path.replace("/o", "/%6f", 1)):
            assert client.request(method, spelling).status_code == 403, path
    assert client.get("/console/usage.csv").status_code == 403

    client.sign_in(server.api_key)
    assert "envdAccessToken" not in client.get(f"/console/sandboxes/{name}").raise_for_status().text
    origins = [None, "null", f"https://8000-{name}.{server.domain}", "http" + client.origin[5:]]
    changes = [("DELETE", f"/sandboxes/{name}"), ("PUT", f"/guests/{name}/file?path=a")]
    changes += [("POST", "/session"), ("DELETE", "/session")]
    for origin, change in itertools.product(origins, changes):
        request = client.build_request(*change, headers={"Origin": origin or ""})
        if origin is None:
            del request.headers["Origin"]
        assert client.send(request).status_code == 403, (origin, change)
    for origin in origins:
        with pytest.raises(InvalidStatus, match="403"):
            client.terminal(sandbox, origin=origin)
    with client.terminal(sandbox) as socket, pytest.raises(ConnectionClosed, match="size"):
        read_until(socket, b"$ ")
        socket.send(json.dumps({"size": {"cols": -1, "rows": 1}}))
        read_until(socket, b"never")
    assert sh(sandbox, "ls") == ""
    stolen = dict(client.cookies)
    client.delete("/session").raise_for_status()
    client.cookies.update(stolen)
    assert client.get("/console/sandboxes").status_code == 401


def test_the_operators_link_works_once_and_failed_sign_ins_are_limited(server, page, client):
    url = operate(server, "console").strip()
    assert f"The console is at https://console.{server.domain}" in server.log.read_text()
    as_cookie = {"Cookie": f"__Host-console={url.partition('#')[2]}"}
    assert client.get("/operator/teams", headers=as_cookie).status_code == 401
    follow_link(page, url)
    expect(link(page, "Teams")).to_be_visible()
    assert "#" not in page.url
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("This link is used")

    with Client(server.domain, "127.0.0.9") as guesser:  # Other tests keep their own address.
        guesses = [server.operator_key, server.operator_key + b"default".hex(), ""]
        guesses += ["e2b_" + "0" * 40] * (throttle.MAX_FAILURES - len(guesses))
        statuses = [guesser.post("/session", json={"key": it}).status_code for it in guesses]
        assert set(statuses) == {401}
        refused = guesser.post("/session", json={"key": server.api_key})
        assert refused.status_code == 429 and "try again in" in refused.text
    client.sign_in(server.api_key)
