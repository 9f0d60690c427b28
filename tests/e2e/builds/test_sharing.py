"""Templates that the operator publishes, and those that are missing."""

import json
import secrets

import pytest
from e2b import Sandbox, SandboxException, Template, TemplateException

from tests.support.builds import build, start
from tests.support.clients import operate
from tests.support.guest import sh


def new_team(server):
    name = f"team-{secrets.token_hex(3)}"
    operate(server, "teams", "create", name)
    return operate(server, "keys", "create", "--team", name).strip()


def test_a_published_template_serves_every_team_that_has_none_of_its_name(server):
    name, key = "e2b/openai-desktop", new_team(server)
    build(Template().from_base_image().set_envs({"WHOSE": "shared"}))
    operate(server, "publish", "built", name)
    try:
        Template.delete("built")
        with start(name, api_key=key) as theirs:
            assert sh(theirs, "echo $WHOSE; . /.e2b; echo $TEMPLATE_ID").split() == [
                *("shared", theirs.get_info().template_id)
            ]
            listed = json.loads(operate(server, "templates", "--json"))
            assert [each["public"] for each in listed if each["names"] == [name]] == [True]
            for change in (
                lambda: Template.delete(name, api_key=key),
                lambda: Template.assign_tags(name, ["mine"], api_key=key),
            ):
                with pytest.raises(TemplateException, match="only the operator can change it"):
                    change()

            operate(server, "publish", name, "agent")
            own = theirs.create_snapshot("agent")
            assert Template.get_info("agent", api_key=key).public is False
            assert sh(start("agent"), "echo $WHOSE") == "shared"
            Sandbox.delete_snapshot(own.snapshot_id, api_key=key)
            assert Template.get_info("agent", api_key=key).public is True

            theirs.pause()
            operate(server, "unpublish", name)
            server.restart()
            assert sh(theirs.connect(), "echo $WHOSE") == "shared"
            assert Template.exists("agent", api_key=key) and not Template.exists(name, api_key=key)
    finally:
        for each in (name, "agent"):
            path = f"/operator/shared-templates/{each.replace('/', '%2F')}"
            server.request("DELETE", path, headers={"X-API-Key": server.operator_key})


def test_a_bad_publish_or_unpublish_is_refused_with_the_reason(server, sandbox):
    sandbox.create_snapshot("saved")
    for arguments, complaint in {
        ("publish", "saved"): "is a snapshot",
        ("publish", "absent"): "'absent' not found",
        ("publish", "base", "a b"): "invalid template name",
        ("publish", "base", "--team", "nobody"): "nobody",
        ("unpublish", "base"): "no template is published",
    }.items():
        assert complaint in operate(server, *arguments, status=1)


def test_a_missing_template_is_a_gap_and_a_well_known_one_says_what_to_do(server):
    advice = {
        "codex": "examples/shared_agent.py.* e2b-compat publish YOUR-TEMPLATE codex",
        "e2b/openai-desktop": "e2b-compat publish YOUR-TEMPLATE e2b/openai-desktop",
        "desktop": "'desktop' is built only when the operator lists it in --templates",
        "never-built": "template 'never-built' not found$",
    }
    for name, words in advice.items():
        with pytest.raises(SandboxException, match=words):
            Sandbox.create(name)
    gaps = json.loads(operate(server, "gaps", "--json"))
    assert advice.keys() <= {each["what"] for each in gaps if each["kind"] == "missing template"}
