"""Building templates through the SDK."""

import gzip
import os

import httpx
from e2b import BuildException, Sandbox, Template

from tests.support.server import trusting
from tests.support.waiting import PATIENCE, eventually


def build(template, name="built", **options):
    """Return the log's messages."""
    entries = []
    options = {"memory_mb": 512, **options}
    try:
        Template.build(template, name, on_build_logs=entries.append, **options)
    except BuildException:
        print(*entries[-30:], sep="\n")
        raise
    return [entry.message for entry in entries]


def start(name="built", **options):
    return Sandbox.create(name, timeout=3600, request_timeout=180 * PATIENCE, **options)


def finished(info):
    def status():
        found = Template.get_build_status(info)
        return found.status.value in ("ready", "error") and found

    return eventually(status, timeout=300, interval=0.2)


def logged(info, message):
    def found():
        return any(each.message == message for each in Template.get_build_status(info).log_entries)

    eventually(found, timeout=180, interval=0.2)


def copy_archive(server, content, source=".", then=()):
    """Build with an archive that the SDK would never make. Return the final status."""
    info = server.request("POST", "/v3/templates", json={"name": "raw", "memoryMB": 512}).json()
    template, label = f"/templates/{info['templateID']}", os.urandom(32).hex()
    url = server.request("GET", f"{template}/files/{label}").json()["url"]
    content = content if content[:2] == b"\x1f\x8b" else gzip.compress(content)
    httpx.put(url, content=content, verify=trusting(), trust_env=False).raise_for_status()
    steps = [{"type": "COPY", "args": [source, "/target"], "filesHash": label}, *then]
    path = f"{template}/builds/{info['buildID']}"
    server.request("POST", f"/v2{path}", json={"fromTemplate": "base", "steps": steps})

    def status():
        found = server.request("GET", f"{path}/status").json()
        return found["status"] in ("ready", "error") and found

    return eventually(status, timeout=300, interval=0.3)
