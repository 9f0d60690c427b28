"""The list of sandboxes, and each tab of one sandbox, in Chromium."""

import base64
import datetime
import os
import re

import pytest
from e2b import CommandExitException, Sandbox, Secret
from playwright.sync_api import expect

from tests.support.console import answer, button, link, row, sign_in, type_command
from tests.support.egress import CANARY, curl, guest, injecting, only
from tests.support.guest import listening, sh
from tests.support.waiting import eventually

PIXEL = base64.b64decode("R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=")
TABS = ("Graphs", "Terminal", "Files", "Ports", "Network", "Snapshots and forks", "Timeline")


def entry(page, text):
    return page.get_by_role("list", name="Timeline").get_by_role("listitem").filter(has_text=text)


def test_a_sandbox_is_made_followed_changed_killed_and_found_again(server, page):
    sign_in(page, f" {server.api_key}\t")
    expect(page.get_by_text(f"export E2B_DOMAIN={server.domain}")).to_be_visible()
    button(page, "New sandbox").click()
    page.get_by_label("Metadata").fill("no pair")
    button(page, "Create").click()
    expect(page.get_by_role("alert")).to_contain_text("key=value")
    answer(
        page, "Create", {"Metadata": "job = Weekly report\n\nowner=ci", "Timeout, in minutes": 30}
    )
    [name] = server.listed()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    assert Sandbox.get_info(name).metadata == {"job": "Weekly report", "owner": "ci"}

    link(page, "Sandboxes").click()
    expect(row(page, name)).to_contain_text(re.compile(r"Running.*owner=ci\d+%\d+ MiB2\d min"))
    button(page, f"Extend {name}").click()
    answer(page, "Extend", {"Minutes to add": 120})
    left = Sandbox.get_info(name).end_at - datetime.datetime.now(datetime.UTC)
    assert 140 < left.total_seconds() / 60 < 151
    button(page, f"Pause {name}").click()
    expect(row(page, name)).to_contain_text("Paused")
    button(page, f"Resume {name}").click()
    expect(row(page, name)).to_contain_text("Running")
    Sandbox.pause(name)  # By another client.
    expect(row(page, name)).to_contain_text("Paused")

    button(page, f"Kill {name}").press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, f"Kill {name}")).to_be_focused()
    assert server.listed() == {name: "paused"}
    button(page, f"Kill {name}").click()
    answer(page, "Kill")
    expect(page.get_by_text("Make a sandbox")).to_be_visible()
    for text in (name, name[:9], '"job=Weekly report"', "weekly ci"):
        page.get_by_label("Search").fill("job=other")
        expect(page.get_by_text("No sandbox matches")).to_be_visible()
        page.get_by_label("Search").fill(text)
        expect(row(page, name)).to_contain_text("Killed")
    page.reload()
    expect(page.get_by_label("Search")).to_have_value("weekly ci")
    link(page, name).click()
    expect(page.get_by_text("It ended because a client asked for it.")).to_be_visible()
    page.goto("/sandboxes/absent")
    expect(page.get_by_role("alert")).to_contain_text("does not exist")


def test_the_timeline_tells_the_story_and_a_refused_name_is_allowed_with_one_click(
    server, internet, page
):
    hidden = Secret.create("key", CANARY, randomized_placeholder=True).placeholder
    sandbox = guest(only("allowed.test", rules=injecting(hidden, "allowed.test")))
    curl(sandbox, "https://allowed.test/report https://forbidden.test")
    with pytest.raises(CommandExitException):
        sh(sandbox, "exec tail /dev/zero")
    sign_in(page, server.api_key, f"/sandboxes/{sandbox.sandbox_id}")
    expect(entry(page, "Created")).to_contain_text("by the key")
    expect(entry(page, "Request to allowed.test:443")).to_contain_text("Allowed")
    expect(entry(page, "Process").first).to_contain_text(re.compile("memory", re.IGNORECASE))
    link(page.get_by_role("main"), "Problems").click()
    expect(entry(page, "allowed.test")).to_have_count(0)
    button(entry(page, "forbidden.test").first, "Allow forbidden.test").click()
    expect(entry(page, "forbidden.test").first).to_contain_text("Allowed now")
    assert "forbidden.test" not in internet.hosts_asked()
    curl(sandbox, "https://forbidden.test")
    assert "forbidden.test" in internet.hosts_asked()

    link(page, "Network").first.click()
    expect(row(page, "forbidden.test")).to_contain_text("name not allowed")
    button(page, "Edit policy").click()
    answer(page, "Save", {"Allowed": " allowed.test, *.more.test\n"})
    button(page, "Add header").click()
    answer(page, "Add", {"Host": "allowed.test", "Header": "X-More", "Value": "plain"})
    internet.reset()
    curl(sandbox, f"-H 'X-Key: {hidden}' https://allowed.test https://forbidden.test")
    [request] = internet.requests  # No edit lost the rule that a description leaves out.
    assert (request.header("x-key"), request.header("x-more")) == ([CANARY], ["plain"])

    link(page, "Graphs").click()
    for name, figure in (("CPU", r"\d+% last"), ("Memory", r"\d+ MiB"), ("Disk", r"\d [MG]iB")):
        chart = page.get_by_role("figure", name=name)
        expect(chart).to_contain_text(re.compile(figure))
        expect(chart.locator("canvas")).to_be_visible()
    sandbox.set_timeout(1)
    expect(page.get_by_text("It ended because its timeout passed.")).to_be_visible()
    link(page, "Timeline").click()
    expect(entry(page, "Ended")).to_contain_text("its timeout passed")


def test_the_terminal_outlives_a_flood_a_pause_and_a_crash_of_the_server(server, sandbox, page):
    sign_in(page, server.api_key, f"/sandboxes/{sandbox.sandbox_id}/terminal")
    type_command(page, r"kept=41; printf '\e[38;2;1;2;3m%s\e[0m\n' é{1,2}", "é2")
    expect(page.locator(".xterm-rows").get_by_text("é2")).to_have_css("color", "rgb(1, 2, 3)")
    type_command(page, "head -c 1000000 /dev/zero | tr '\\0' x; echo {flood,ed}", "flood ed")
    page.set_viewport_size({"width": 500, "height": 700})
    type_command(
        page, "until [ $(tput cols) -lt 70 ]; do sleep .1; done; echo {nar,row}", "nar row"
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.keyboard.press("Shift+Tab")
    expect(link(page, "Snapshots and forks")).to_be_focused()

    button(page, "Pause").click()
    button(page, "Resume it").click()
    type_command(page, "echo $((kept + 1))nd", "42nd")
    server.crash()
    expect(page.get_by_text("The server does not answer")).to_be_visible()
    server.start()
    expect(page.get_by_text("The server does not answer")).to_have_count(0)
    type_command(page, "echo $((kept + 2))rd; exit 3", "43rd")
    expect(page.get_by_text("Exit status 3.")).to_be_visible()
    button(page, "New shell").click()
    type_command(page, "echo new${kept}shell", "newshell")
    page.goto("/secrets")
    eventually(lambda: not sandbox.commands.list())


def test_files_are_browsed_previewed_uploaded_and_downloaded_and_ports_are_links(
    server, sandbox, page
):
    large = os.urandom(3 * 2**20)
    sandbox.files.write("work/notes é.txt", "A first line")
    sandbox.files.write("work/pixel.gif", PIXEL)
    sandbox.commands.run("python3 -m http.server -d work 8000", background=True, timeout=0)
    sign_in(page, server.api_key, f"/sandboxes/{sandbox.sandbox_id}/files")
    link(page, "work").click()
    link(page, "notes é.txt").click()
    expect(page.get_by_label("Preview")).to_have_text("A first line")
    page.go_back()
    link(page, "pixel.gif").click()
    expect(page.get_by_alt_text("Preview")).to_have_js_property("naturalWidth", 1)
    link(page, "work").click()
    for content in (b"replaced", large):
        with page.expect_file_chooser() as choosing:
            button(page, "Upload").click()
        choosing.value.set_files({"name": "a b&c.bin", "mimeType": "text/html", "buffer": content})
        expect(row(page, "a b&c.bin")).to_be_visible()
    answer(page, "Replace")
    with page.expect_download() as downloading:
        link(page, "Download a b&c.bin").click()
    assert downloading.value.suggested_filename == "a b&c.bin"
    assert downloading.value.path().read_bytes() == large
    page.goto(f"/sandboxes/{sandbox.sandbox_id}/files?file=/dev/zero")
    expect(page.get_by_text("This file has no preview")).to_be_visible()

    eventually(lambda: listening(sandbox, 8000), 60)
    link(page, "Ports").click()
    with page.context.expect_page() as opening:
        row(page, "8000-").get_by_role("link").click()
    expect(opening.value.get_by_text("pixel.gif")).to_be_visible()
    assert opening.value.evaluate("opener") is None


def test_the_tree_shows_snapshots_and_forks_and_rolls_back(server, sandbox, page):
    name, tree = sandbox.sandbox_id, page.get_by_role("list", name="Snapshots and forks")
    sandbox.files.write("draft", "first")
    sign_in(page, server.api_key, f"/sandboxes/{name}/snapshots")
    button(page, "Snapshot").click()
    answer(page, "Take snapshot", {"Name": "early"})
    sandbox.files.write("draft", "second")
    button(page, "Fork").click()
    answer(page, "Fork")
    [fork] = server.listed().keys() - {name}
    button(tree, "Roll back").click()
    answer(page, "Roll back")
    assert [Sandbox.connect(each).files.read("draft") for each in (name, fork)] == [
        "first",
        "second",
    ]
    Sandbox.kill(fork)
    button(tree, "New sandbox from default/early:default").click()
    answer(page, "Create")
    [offspring] = server.listed().keys() - {name}
    link(page, "Snapshots and forks").click()
    expect(tree.locator("li li li")).to_contain_text(offspring)
    expect(tree).to_contain_text(re.compile(f"{name}.*early.*{offspring}.*{fork}Killed"))
    link(tree, fork).click()
    link(page, "Timeline").click()
    expect(entry(page, "Created")).to_contain_text(f"as a fork of {name}")


def test_looking_changes_nothing_and_a_hidden_page_asks_nothing(server, page, client):
    sandbox = guest(lifecycle={"on_timeout": "pause", "auto_resume": True})
    name, asked = sandbox.sandbox_id, []

    def look_everywhere():
        before = server.get(f"/sandboxes/{name}"), server.get(f"/events/sandboxes/{name}")
        page.goto(f"/sandboxes/{name}")
        for tab in TABS:
            link(page.get_by_role("navigation", name="This sandbox"), tab).click()
            expect(page.get_by_role("status", name="Loading")).to_have_count(0)
        assert before == (server.get(f"/sandboxes/{name}"), server.get(f"/events/sandboxes/{name}"))

    def set_visibility(state):
        page.evaluate(
            """(state) => {
                const set = (name, value) => Object.defineProperty(document, name, {value, configurable: true});
                set("visibilityState", state), set("hidden", state === "hidden");
                document.dispatchEvent(new Event("visibilitychange", {bubbles: true}));
            }""",
            state,
        )

    page.clock.install()
    sign_in(page, server.api_key)
    look_everywhere()
    sandbox.pause()
    look_everywhere()
    client.sign_in(server.api_key)
    for route in ("ports", "directory", "file", "terminal"):
        assert client.get(f"/guests/{name}/{route}").status_code == 409
    # This is what stops a call that a pause overtakes.
    assert server.envd(sandbox, "GET", "/envs", {"X-No-Resume": "1"}).status_code == 502
    assert server.listed() == {name: "paused"}

    set_visibility("hidden")
    page.expose_function("noteFetch", asked.append)
    page.evaluate(
        "() => { const real = fetch; fetch = (...all) => (noteFetch(all[0]), real(...all)) }"
    )
    page.clock.run_for(600_000)
    page.evaluate("noteFetch('the end')")
    assert asked == ["the end"]
    sandbox.kill()
    set_visibility("visible")
    expect(page.get_by_text("It ended because")).to_be_visible()
