"""Templates, secrets and webhooks, and the operator's pages, in Chromium."""

import csv
import re

import pytest
from e2b import Sandbox, SandboxException, Template
from playwright.sync_api import expect

from tests.support.builds import finished
from tests.support.console import answer, button, link, row, sign_in
from tests.support.egress import CANARY, curl, guest, injecting


def test_a_build_is_followed_tagged_and_published(server, operator):
    page = operator
    script = "seq 250"
    link(page, "Templates").click()
    expect(row(page, "base")).to_contain_text("Built in")
    link(page, "Builds").click()
    failing = Template.build_in_background(Template().from_template("absent"), "broken")
    assert finished(failing).status.value == "error"
    link(page, failing.build_id[:8]).click()
    expect(page.get_by_role("alert")).to_contain_text("absent")

    info = server.request("POST", "/v3/templates", json={"name": "tool", "memoryMB": 512}).json()
    page.goto(f"/builds/{info['buildID']}")
    expect(page.get_by_text("Waiting")).to_be_visible()
    plan = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": [script]}]}
    path = f"/v2/templates/{info['templateID']}/builds/{info['buildID']}"
    server.request("POST", path, json=plan).raise_for_status()
    expect(page.get_by_role("log")).to_contain_text("Build finished")
    assert re.findall(r"(?m)^[\d:]+ (\d+)$", page.get_by_role("log").inner_text()) == [
        str(number) for number in range(1, 251)
    ]
    link(page, "Templates").click()
    link(page, "tool").click()
    button(page, "Add tag").click()
    answer(page, "Add", {"Tags": "stable, v1"})
    button(page, "Remove the tag v1").click()
    answer(page, "Remove")
    assert {each.tag for each in Template.get_tags("tool")} == {"default", "stable"}
    button(page, "Publish").click()
    answer(page, "Publish", {"Shared name": "common"})
    button(page, "Delete").click()
    answer(page, "Delete")
    expect(row(page, "common")).to_contain_text("Shared")
    button(page, "Withdraw common").click()
    answer(page, "Withdraw")
    assert not Template.exists("common") and not Template.exists("tool")


def test_a_secret_is_only_written_and_a_webhook_shows_its_deliveries(server, internet, page, team):
    replies = []
    sign_in(page, team[1], "/webhooks")
    button(page, "New webhook").click()
    fields = {"Name": "billing", "URL": "https://allowed.test/in", "Signing secret": CANARY}
    answer(page, "Save", fields | {"killed": False})
    link(page, "Secrets").click()
    page.on("requestfinished", lambda request: replies.append(request.response()))
    button(page, "New secret").click()
    answer(page, "Save", {"Name": "token", "Value": "first"})
    button(page, "Replace token").click()
    answer(page, "Replace", {"Value": CANARY})
    expect(row(page, "token")).to_contain_text("${e2b.secrets.token}2")
    assert CANARY not in page.content() + "".join(each.text() for each in list(replies))

    sandbox = guest({"rules": injecting("${e2b.secrets.token}", "api.test")}, api_key=team[1])
    curl(sandbox, "https://api.test")
    assert [CANARY] in [each.header("x-key") for each in internet.requests]
    button(page, "Delete token").click()
    answer(page, "Delete")
    expect(page.get_by_text("No secrets")).to_be_visible()
    link(page, "Webhooks").click()
    link(page, "billing").click()
    expect(row(page, sandbox.sandbox_id)).to_contain_text(re.compile("created.*200"))
    button(page, "Details").click()
    expect(page.get_by_role("dialog")).to_contain_text('"type":"sandbox.lifecycle.created"')
    page.keyboard.press("Escape")
    button(page, "Edit").click()
    answer(page, "Save", {"Send deliveries": False})
    [saved] = server.request("GET", "/events/webhooks", headers={"X-API-Key": team[1]}).json()
    assert not saved["enabled"] and len(saved["events"]) == 5
    button(page, "Delete").click()
    answer(page, "Delete")
    expect(page.get_by_text("No webhooks")).to_be_visible()


@pytest.fixture
def no_lab_afterwards(server):
    yield
    operator = {"X-API-Key": server.operator_key}
    server.request("DELETE", "/operator/teams/lab?force=true", headers=operator)


@pytest.mark.usefixtures("no_lab_afterwards")
def test_the_operator_runs_teams_and_keys_and_sees_use_usage_and_problems(server, operator):
    page = operator
    link(page, "Teams").click()
    button(page, "New team").click()
    answer(page, "Create", {"Name": "lab", "Running sandboxes": 1, "vCPUs": 8})
    link(page, "API keys").click()
    page.get_by_label("Team", exact=True).select_option("lab")
    button(page, "New key").click()
    answer(page, "Create", {"Label": "notebooks", "Days until it expires": 7})
    key = page.get_by_role("dialog").locator("pre").inner_text()
    button(page, "Close").click()
    sandbox = Sandbox.create(api_key=key, timeout=3600)
    for body in ({"templateID": "base"}, {"templateID": "absent"}, {"envVars": {CANARY: 1}}):
        reply = server.request("POST", "/sandboxes", json=body, headers={"X-API-Key": key})
        assert reply.is_client_error

    link(page, "Problems").click()
    expect(page.get_by_role("row")).to_contain_text(["Reason", "invalid", "absent", "maximum"])
    assert CANARY not in page.content()
    link(page, "Gaps").click()
    expect(row(page, "absent")).to_contain_text("missing template")
    link(page, "Teams").click()
    expect(row(page, "lab")).to_contain_text("1 of 102 of 8512 MiB")
    link(page, "Nodes").click()
    expect(page.get_by_role("region", name="This machine")).to_contain_text("Running sandboxes1")
    link(page, "Usage").click()
    expect(page.get_by_role("figure").locator("canvas")).to_be_visible()
    with page.expect_download() as downloading:
        link(page, "Download CSV").click()
    rows = list(csv.DictReader(downloading.value.path().read_text().splitlines()))
    assert {each["team"] for each in rows} == {"lab"} and float(rows[-1]["vcpu_hours"]) > 0

    page.goto("/sandboxes")
    expect(row(page, sandbox.sandbox_id)).to_contain_text("lab")
    link(page, "Teams").click()
    button(row(page, "lab"), "Suspend").click()
    answer(page, "Suspend")
    with pytest.raises(SandboxException, match="suspended"):
        sandbox.get_info()
    button(page, "Delete lab").click()
    answer(page, "Delete", {"Also delete its sandboxes, templates, snapshots and secrets": True})
    link(page, "Problems").click()
    expect(page.get_by_role("status", name="Loading")).to_have_count(0)
    expect(page.get_by_role("cell", name="lab", exact=True)).to_have_count(0)


def test_every_page_fits_a_narrow_screen_and_the_theme_is_kept(operator):
    page = operator
    paths = [each.get_attribute("href") for each in page.locator(".sidebar nav a").all()]
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    button(page, "Light theme").click()
    page.set_viewport_size({"width": 360, "height": 700})
    for path in paths:
        page.goto(path)
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        expect(page.get_by_role("status", name="Loading")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        expect(page.get_by_role("alert")).to_have_count(0)
    assert len(paths) == 9
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    button(page, "Menu").click()
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
