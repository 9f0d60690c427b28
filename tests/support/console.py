"""Using the console in Chromium."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import PATIENCE

WAIT_MS = 120_000 * PATIENCE
_FLAGS = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)


@contextlib.contextmanager
def console_page(browser, domain):
    """A page in a fresh profile. The console's script must not fail, or break its own policy."""
    url, faults = f"https://console.{domain}", []

    def heed(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    # test_browser.py covers trust in the server's CA.
    with browser.new_context(base_url=url, ignore_https_errors=True) as context:
        context.set_default_timeout(WAIT_MS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", heed)
        page.on("request", lambda it: url in it.url or faults.append(it.url))
        yield page
    assert not faults


def sign_in(page, key, path="/"):
    page.goto(path)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(button(page, "Sign out")).to_be_visible()


def follow_link(page, url):
    page.goto(url)
    expect(button(page, "Sign out")).to_be_visible()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def answer(page, verb, fields=()):
    """Fill the open dialog in, press its button, and wait until its work is done."""
    dialog = page.get_by_role("dialog")
    title = dialog.get_attribute("aria-label")
    for label, value in dict(fields).items():
        field = dialog.get_by_label(label, exact=True)
        field.set_checked(value) if isinstance(value, bool) else field.fill(str(value))
    button(dialog, verb).click()
    expect(page.get_by_role("dialog", name=title)).to_have_count(0)


def type_command(page, command, output):
    """Run a command in the open terminal. It must not itself hold the text of its output."""
    expect(page.get_by_text("Connected", exact=True)).to_be_visible()
    page.locator(".xterm").click()
    page.keyboard.type(command)
    page.keyboard.press("Enter")
    expect(page.locator(".xterm-rows")).to_contain_text(output)
