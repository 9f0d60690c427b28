"""The console, through a cluster's fronts."""

import re

from playwright.sync_api import expect

from tests.support.console import (
    answer,
    button,
    chromium,
    console_page,
    follow_link,
    link,
    row,
    type_command,
)
from tests.support.waiting import eventually


def test_a_sign_in_holds_on_every_front_and_a_terminal_follows_a_drained_sandbox(cluster):
    first, second = cluster.nodes
    sandbox = cluster.create_on(first, metadata={"job": "moving"})
    cluster.open_only(first, second)
    cluster.request("POST", "/sandboxes", front=1, json={"templateID": "absent\0"})
    url = cluster.operator("console")["url"]
    with chromium() as browser, console_page(browser, cluster.domain) as page:
        follow_link(page, url)
        cookie = {"Cookie": "{name}={value}".format_map(page.context.cookies()[0])}
        for front in (0, 1):
            assert cluster.get("/api/session", front=front, host="console", headers=cookie)[
                "operator"
            ]
        link(page, "Problems").click()
        expect(row(page, "absent\\u0000").first).to_be_visible()
        link(page, "Teams").click()
        expect(row(page, "default")).to_contain_text("102512 MiB")
        page.goto("/sandboxes?q=job=moving")
        link(page, sandbox.sandbox_id).click()
        link(page, "Terminal").click()
        type_command(page, "kept=41; echo {is,kept}", "is kept")

        nodes = page.context.new_page()
        nodes.goto("/nodes")
        node = nodes.get_by_role("row").filter(has=nodes.get_by_text(first, exact=True))
        expect(node).to_contain_text(re.compile(r"open1\d+%.*iB.*iB"))
        button(node, "Drain").click()
        answer(nodes, "Drain")
        expect(node).to_contain_text("drained")
        eventually(lambda: cluster.node_of(sandbox) == second, 180)
        button(node, "Open").click()
        expect(node).to_contain_text("open0")

        page.bring_to_front()
        type_command(page, "echo $((kept + 1))nd | tee answer", "42nd")
        link(page, "Files").click()
        with page.expect_file_chooser() as choosing:
            button(page, "Upload").click()
        choosing.value.set_files(
            {"name": "large", "mimeType": "text/plain", "buffer": bytes(2**20)}
        )
        expect(row(page, "large")).to_contain_text("1 MiB")
        link(page, "answer").click()
        expect(page.get_by_label("Preview")).to_have_text("42nd")
        link(page, "Timeline").click()
        expect(page.get_by_text("because its node was drained").first).to_be_visible()
