import httpx
import pytest
from e2b import (
    AsyncTemplate,
    BuildException,
    ConnectionConfig,
    SandboxException,
    Template,
    TemplateBuildStatus,
    TemplateException,
)
from e2b.api.client.api.tags import get_templates_template_id_tags_groups as tag_groups
from e2b.api.client.api.tags import (
    get_templates_template_id_tags_tag_assignments as tag_assignments,
)
from e2b.api.client_sync import get_api_client

from tests.support.builds import build, finished, logged, start
from tests.support.guest import sh
from tests.support.server import trusting
from tests.support.waiting import eventually

# As a later release would: the platform's fingerprint changes.
UPGRADE = """
import engine.vm.machines
original = engine.vm.machines.Machines.__init__
def upgraded(self, *arguments):
    original(self, *arguments)
    self.fingerprint += "+1"
engine.vm.machines.Machines.__init__ = upgraded
"""


def saying(word):
    return Template().from_base_image().set_envs({"WORD": word})


def word(name):
    with start(name) as sandbox:
        return sh(sandbox, "echo $WORD")


def sleeper(name="built"):
    slow = saying("never").run_cmd("echo sleeping; sleep 600")
    return Template.build_in_background(slow, name, memory_mb=512)


async def test_templates_are_named_tagged_listed_and_deleted(server):
    first = await AsyncTemplate.build(saying("one"), "App:V1", tags=["stable"], memory_mb=512)
    assert first.tags == ["v1", "stable"] and Template.exists("default/app")
    with pytest.raises(SandboxException, match="tag 'default' does not exist"):
        start("app")
    second = Template.build(saying("two"), "app", memory_mb=256, cpu_count=1)
    assert second.template_id == first.template_id
    assert [word(each) for each in ("app", "app:stable", f"app:{first.build_id}")] == [
        *("two", "one", "one")
    ]

    assert Template.assign_tags("app", "stable").build_id == second.build_id
    Template.remove_tags("app", "v1")
    tags = {each.tag: each.build_id for each in Template.get_tags("app")}
    assert tags == {"default": second.build_id, "stable": second.build_id}
    with pytest.raises(TemplateException, match="cannot be removed"):
        Template.remove_tags("app", "default")
    with pytest.raises(TemplateException, match="built-in"):
        Template.assign_tags("base", "mine")

    info = Template.get_info("app")
    assert (info.default_build.memory_mb, info.build_count, info.spawn_count) == (256, 2, 3)
    pages = Template.list_builds("app", limit=1, statuses=[TemplateBuildStatus.READY])
    assert [(each.build_id, each.tags) for each in pages.next_items() + pages.next_items()] == [
        (second.build_id, ["default", "stable"]),
        (first.build_id, []),
    ]
    path = f"/templates/{first.template_id}"
    assert len(server.request("GET", path).json()["builds"]) == 2
    assert server.request("GET", f"{path}/tags/count").json() == {"total": 2}
    assert server.request("GET", f"{path}/tags/exists?tag=Stable").json()["exists"]
    client = get_api_client(ConnectionConfig())
    groups = tag_groups.sync(first.template_id, client=client, assignment_limit=1, tags_limit=1)
    [stable] = groups.tags
    assert (stable.tag, stable.has_more) == ("stable", True)
    [default] = tag_groups.sync("app", client=client, tags_cursor=groups.next_cursor).tags
    assert default.tag == "default" and not server.get(f"{path}/tags/groups?search=v1")["tags"]
    newest = tag_assignments.sync("app", "stable", client=client, limit=1)
    older = tag_assignments.sync("app", "stable", client=client, cursor=newest.next_cursor)
    builds = [str(each.build_id) for each in newest.data + older.data]
    assert builds == [second.build_id, first.build_id] and older.next_cursor is None
    logs = server.request("GET", f"{path}/builds/{first.build_id}/logs?direction=backward").json()
    assert logs["logs"][0]["message"].startswith("Build finished")
    assert server.request("GET", "/default-templates").json()[0]["aliases"] == ["base"]

    sandbox = start("app")
    sandbox.create_snapshot("saved")
    assert [each.names for each in Template.list().next_items()] == [["default/app"]]
    assert len(sandbox.list_snapshots().next_items()) == 1
    with pytest.raises(TemplateException, match="sandboxes are based on it"):
        Template.delete("app")
    sandbox.kill()
    assert Template.delete("app") and not Template.delete("app") and not Template.exists("app")


def test_a_cancelled_or_interrupted_build_leaves_the_last_one_and_nothing_else(server):
    build(saying("kept"))
    older = sleeper()
    logged(older, "sleeping")
    checkpoints = server.checkpoints()
    newer, first_ever = sleeper(), sleeper("first-ever")
    assert "a newer build" in finished(older).reason.message
    Template.delete("first-ever")
    assert "deleted" in finished(first_ever).reason.message

    logged(newer, "sleeping")
    crashed, queued = sleeper("crashed"), sleeper("queued")
    Template.delete("queued")
    assert "deleted" in finished(queued).reason.message
    server.crash()
    server.start()
    stopped = sleeper("stopped")
    server.restart()
    for info in (newer, crashed, stopped):
        assert finished(info).reason.message == "the server stopped during the build"
    assert [each.names for each in Template.list().next_items()] == [["default/built"]]
    assert word("built") == "kept"
    eventually(lambda: server.checkpoints() <= checkpoints)


def test_after_a_crash_a_build_is_ready_exactly_if_it_is_in_service(server):
    for point, status in (("published", "ready"), ("stepped", "error"), ("booted", "error")):
        server.arm(f"build.{point}", "sleep 600")
        info = Template.build_in_background(saying(point), "built", memory_mb=512)
        eventually(lambda: server.fired(f"build.{point}"), timeout=180)  # noqa: B023
        server.crash()
        server.start()
        assert finished(info).status.value == status
        assert word("built") == "published"


@pytest.mark.soak
def test_an_upgrade_boots_a_template_again_but_never_a_snapshot(server):
    def started(name):
        with start(name) as sandbox:
            return sandbox.files.read("/dev/shm/drawn")

    draw = "cat /proc/sys/kernel/random/uuid > /dev/shm/drawn"
    build(saying("old").set_start_cmd(draw, "test -s /dev/shm/drawn"))
    with start() as sandbox:
        sandbox.create_snapshot("saved")
    server.restart()
    drawn = started("saved")
    assert started("built") == drawn
    server.restart(prelude=UPGRADE)
    try:
        assert started("built") != drawn == started("saved")
    finally:
        server.stop()


def test_the_cache_keeps_within_its_limit(server, tmp_path):
    (tmp_path / "file").write_text("content")
    template = Template(file_context_path=tmp_path).from_base_image().copy("file", "/file")
    server.restart("--build-cache-mib", "0")
    try:
        build(template)
        assert start().files.read("/file") == "content"
        server.clear()
        eventually(lambda: len(server.checkpoints()) <= 2)  # The base's disk and memory.
        Template.build_in_background(Template().from_template("absent"), "trims")
        eventually(lambda: [each.name for each in server.store.glob("uploads/*")] == ["drafts"])
    finally:
        server.stop()


def test_bad_requests_name_their_cause(server):
    for name, options, cause in (
        ("base", {}, "built-in"),
        ("other/name", {}, "another team"),
        ("bad name", {}, "invalid template name"),
        ("a", {"tags": ["123e4567-e89b-12d3-a456-426614174000"]}, "not a UUID"),
        ("a", {"cpu_count": 3}, "even number"),
        ("a", {"memory_mb": 2**24}, "over this host's"),
    ):
        with pytest.raises(BuildException, match=cause):
            Template.build(saying("x"), name, **options)

    def register():
        info = server.request("POST", "/v3/templates", json={"name": "raw"}).json()
        return f"/templates/{info['templateID']}", f"/builds/{info['buildID']}"

    for body, cause in (
        ({}, "exactly one of"),
        ({"fromTemplate": "base", "steps": [{"type": "EXPOSE"}]}, "step 1 (EXPOSE)"),
        ({"fromTemplate": "base", "steps": [{"type": "COPY", "args": ["a", "b"]}]}, "filesHash"),
        ({"fromTemplate": "base", "steps": [{"type": "ENV"}] * 501}, "<= 500"),
    ):
        response = server.request("POST", "/v2" + "".join(register()), json=body)
        assert response.status_code == 400 and cause in response.text
        eventually(lambda: not Template.exists("raw"))

    template, build_path = register()
    url = server.request("GET", f"{template}/files/{'a' * 64}").json()["url"]
    with httpx.Client(verify=trusting(), trust_env=False) as client:
        assert client.put(url.replace("team=default", "team=other")).status_code == 403
        assert client.put(url.replace("a" * 64, "b" * 64)).status_code == 403
    with server.tls_socket() as sock:
        target = httpx.URL(url).raw_path
        sock.sendall(
            b"PUT %s HTTP/1.1\r\nHost: api\r\nContent-Length: %d\r\n\r\n" % (target, 2**33)
        )
        assert sock.recv(4096).startswith(b"HTTP/1.1 400")

    def trigger(key):
        headers = {"X-API-Key": server.api_key, "Idempotency-Key": key}
        body = {"fromTemplate": "base"}
        return server.request("POST", f"/v2{template}{build_path}", json=body, headers=headers)

    assert [trigger(key).status_code for key in ("one", "one", "two")] == [202, 202, 400]
