"""The e2b-desktop SDK, with a real browser in the sandbox and another that watches its stream."""

import importlib
import io
import os
import shutil

import pytest

from tests.conftest import use
from tests.support import assets, soak_assets
from tests.support.guest import sh, succeeds
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
PAGE = b"""<title>Colours</title><body style="background: #f00">
<script>
const paint = (colour) => (document.body.style.background = colour);
onclick = () => paint("#0f0");
onkeydown = (event) => event.key == "b" && paint("#00f");
</script>"""


@pytest.fixture(scope="module")
def desktop_server(workspace, ca_directory):
    def state():
        return server.get("/built-in-templates")[-1]["state"]

    server = Server(workspace / "desktop", ca_directory, "--templates", "base,desktop")
    try:
        server.start()
        eventually(lambda: state() != "building", 900, interval=1)
        yield server
    finally:
        server.remove()


@pytest.fixture
def server(desktop_server, monkeypatch):
    monkeypatch.syspath_prepend(assets.python_client(*soak_assets.DESKTOP_CLIENTS))
    yield from use(desktop_server, monkeypatch)


@pytest.fixture
def desktop(server, internet):
    internet.files["/"] = PAGE
    # With a list of names, TLS is intercepted, so the browsers must trust the egress CA.
    desktop = importlib.import_module("e2b_desktop").Sandbox.create(timeout=3600)
    desktop.update_network({"allow_out": ["allowed.test"], "deny_out": ["0.0.0.0/0"]})
    shown(desktop, "xfce4-panel")
    return desktop


def shown(desktop, kind):
    search = f"xdotool search --onlyvisible --class {kind}"
    eventually(lambda: succeeds(desktop, search), 900, interval=2)


def busy_percent(desktop):
    return float(sh(desktop, "cat /proc/pressure/cpu").split()[1].removeprefix("avg10="))


def await_colour(screenshot, colour):
    """Wait until the middle of the screen has this colour.

    If `TEST_SCREENSHOTS` names a directory, the last screenshot is saved there.
    """

    def seen():
        image = importlib.import_module("PIL.Image").open(io.BytesIO(screenshot())).convert("RGB")
        if directory := os.environ.get("TEST_SCREENSHOTS"):
            image.save(f"{directory}/{screenshot.__qualname__}-{bytes(colour).hex()}.png")
        pixel = image.getpixel((image.width // 2 - 30, image.height // 2 + 30))
        return all(abs(got - wanted) < 30 for got, wanted in zip(pixel, colour, strict=True))

    eventually(seen, 900, interval=3)


def test_the_mouse_moves_and_typed_keys_reach_a_terminal(desktop):
    assert desktop.get_screen_size() == (1024, 768)
    desktop.move_mouse(100, 200)
    assert desktop.get_cursor_position() == (100, 200)
    desktop.launch("xfce4-terminal")
    shown(desktop, "xfce4-terminal")
    (window,) = desktop.get_application_windows("xfce4-terminal")
    sh(desktop, f"xdotool windowactivate --sync {window}")
    desktop.write("echo typed > note")
    desktop.press("enter")
    eventually(lambda: sh(desktop, "cat note; :") == "typed", 120, interval=1)


@pytest.mark.parametrize("browser", ["firefox", "google-chrome"])
def test_a_browser_is_used_directly_and_through_the_stream(desktop, browser):
    # The SDK gives noVNC about 10 s, which an emulated guest meets only with nothing else to do.
    eventually(lambda: busy_percent(desktop) < 10, 900, interval=3)
    desktop.stream.start(require_auth=True)

    desktop.launch(browser, "https://allowed.test/")
    await_colour(desktop.screenshot, RED)
    desktop.left_click(512, 384)
    await_colour(desktop.screenshot, GREEN)

    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
        ]
        viewer = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = viewer.new_page(ignore_https_errors=True)
        page.goto(desktop.stream.get_url(auth_key=desktop.stream.get_auth_key()), timeout=600_000)
        await_colour(page.screenshot, GREEN)
        page.keyboard.press("b")
        await_colour(page.screenshot, BLUE)
    desktop.stream.stop()
