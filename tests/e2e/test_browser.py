"""Web pages as clients."""

import json
import shutil
import subprocess
from pathlib import Path

from e2b import Sandbox

from tests.support import assets
from tests.support.clients import clean_environment, output_of
from tests.support.manual import block

ORIGIN = {"Origin": "https://page.test"}


def trust_as_documented(server, home):
    script = block("openssl x509").removeprefix("sudo ") + block("certutil")
    subprocess.run(
        ["sh", "-ec", script.replace("/var/lib/e2b-compat", str(server.data))],
        cwd=home,
        env=clean_environment() | {"HOME": str(home)},
        stdin=subprocess.DEVNULL,
        check=True,
    )
    assert "PRIVATE KEY" not in (home / "e2b-compat-ca.crt").read_text()


def test_a_page_in_chromium_uses_signed_urls_and_the_sdk_but_no_operator_route(
    server, sandbox, tmp_path
):
    trust_as_documented(server, tmp_path)
    sandbox.files.write("report", "ready")
    operator = {"X-API-Key": server.operator_key}
    (metrics_key,) = (
        server.request("GET", "/operator/metrics-key", headers=operator).json().values()
    )
    given = {
        "domain": server.domain,
        "apiKey": server.api_key,
        "operatorKey": server.operator_key,
        "metricsKey": metrics_key,
        "downloadUrl": sandbox.download_url("report"),
        "uploadUrl": sandbox.upload_url("received"),
    }
    modules = [str(each / "node_modules") for each in (assets.browser_tools(), assets.npm_client())]
    environment = clean_environment() | {"HOME": str(tmp_path), "NODE_PATH": ":".join(modules)}
    driver = ["node", Path(__file__).with_name("browser_driver.cjs"), shutil.which("chromium")]
    seen = json.loads(output_of([*driver, json.dumps(given)], environment))

    assert "sandbox was killed or reached its end of life" in seen.pop("ending")
    assert seen == {
        "download": "ready",
        "part": ["ea", "bytes 1-2/5"],
        "upload": 200,
        "badSignature": 401,
        "badKey": 401,
        "operator": ["blocked"] * 4,
        "command": "written",
        "files": True,
        "oneOrigin": ["written", "routed\n"],
        "pages": [1, 1],
        "running": [False, False],
    }
    assert sandbox.files.read("received") == "from a page"


def test_a_preflight_needs_no_key_and_wakes_no_sandbox(server):
    def preflight(path, host="api", asking="x-access-token"):
        headers = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": asking}
        reply = server.request("OPTIONS", path, host=host, headers=ORIGIN | headers)
        return reply.is_success and reply.headers["access-control-allow-headers"] == asking

    def readable(path, host="api", **headers):
        reply = server.request("GET", path, host=host, headers=headers)
        return reply.headers.get("access-control-allow-origin") == "*"

    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    envd = f"49983-{sandbox.sandbox_id}"
    assert "Origin" in server.envd(sandbox, "GET", "/files?path=/etc/passwd").headers["vary"]
    sandbox.pause()
    assert preflight("/files", envd) and preflight("/health", "49983-gone")
    assert preflight("/sandboxes") and preflight("/metrics", asking="e2b-sandbox-id")
    assert not preflight("/metrics") and not preflight("/operator/keys", asking="e2b-sandbox-id")
    assert readable("/envs", envd, **ORIGIN) and not readable("/envs", envd)
    assert readable("/metrics", **ORIGIN, **{"E2b-Sandbox-Id": sandbox.sandbox_id})
    assert not readable(
        "/metrics", **ORIGIN, **{"Access-Control-Request-Headers": "e2b-sandbox-id"}
    )
    assert not readable("/%6fperator/keys", **ORIGIN, **{"X-API-Key": server.operator_key})
    assert server.listed() == {sandbox.sandbox_id: "paused"}
    exposed = server.request("GET", "/health", headers=ORIGIN).headers[
        "access-control-expose-headers"
    ]
    assert "X-Next-Token" in exposed and "X-Total-Running" in exposed
