"""Custom templates."""

import tempfile
from pathlib import Path

from e2b_compat.check.trial import Trial, expect, output, raising, sdk


def build(trial: Trial) -> None:
    # `delete_snapshot` deletes templates too.
    templates, delete = sdk("Template"), sdk("Sandbox.delete_snapshot")
    context = Path(trial.enter_context(tempfile.TemporaryDirectory()))
    (context / "copied").write_text("text")
    template = (
        templates(file_context_path=str(context))
        .from_base_image()
        .set_envs({"WORD": "built"})
        .set_user("root")
        .set_workdir("/srv")
        .copy("copied", ".")
        .copy_items([{"src": "copied", "dest": "spare"}])
        .make_dir("directory")
        .rename("copied", "directory/file")
        .make_symlink("directory/file", "link")
        .remove("spare")
        .run_cmd("echo $WORD > made")
        .set_start_cmd("touch /tmp/started; sleep 3600", sdk("wait_for_file")("/tmp/started"))
    )
    trial.callback(delete, trial.name)
    templates.build(template, alias=trial.name, memory_mb=512)
    found = output(trial.sandbox(trial.name), "pwd; ls; cat made link /tmp/started")
    expect("the sandbox", found.split(), ["/srv", "directory", "link", "made", "built", "text"])


def failed_build(trial: Trial) -> None:
    templates = sdk("Template")
    trial.callback(sdk("Sandbox.delete_snapshot"), trial.name)
    with raising(sdk("BuildException"), "a failing step"):
        templates.build(templates().from_base_image().run_cmd("false"), alias=trial.name)


def tags(trial: Trial) -> None:
    templates, name = sdk("Template"), trial.name
    get_tags = sdk("Template.get_tags")
    trial.callback(sdk("Sandbox.delete_snapshot"), name)
    built = templates.build(templates().from_template("base"), f"{name}:v1", memory_mb=512)
    expect("exists", (templates.exists(name), templates.alias_exists(name)), (True, True))
    templates.assign_tags(f"{name}:v1", ["stable", "spare"])
    templates.remove_tags(name, "spare")
    expect("the tags", {each.tag for each in get_tags(built.template_id)}, {"stable", "v1"})
    expect("a sandbox by tag", trial.sandbox(f"{name}:stable").is_running())
