"""Records for tests that need no VM."""

from engine.records import Build, Environment, Layer, Options, SandboxRecord, Shape, State, Template

SHAPE = Shape(1, 128)


def sandbox_record(name, owner="a", *, metadata=(), **fields):
    """Return a paused sandbox's record, unless `fields` say otherwise."""
    usual = {
        "template_id": "base",
        "template_name": None,
        "options": Options(timeout_s=1, metadata=dict(metadata)),
        "environment": Environment(),
        "shape": SHAPE,
        "disk_mib": 1,
        "state": State.PAUSED,
        "checkpoint_id": "saved",
        "started_at": 0.0,
        "deadline": None,
    }
    return SandboxRecord(id=name, owner=owner, **(usual | fields))


def build_record(checkpoint_id, source_sandbox=None):
    return Build(
        id=checkpoint_id,
        checkpoint_id=checkpoint_id,
        shape=SHAPE,
        disk_mib=1,
        environment=Environment(),
        created_at=1.0,
        tagged_at=1.0,
        source_sandbox=source_sandbox,
    )


def template_record(name, owner, *checkpoint_ids):
    builds = {f"v{number}": build_record(each) for number, each in enumerate(checkpoint_ids)}
    return Template(id=name, owner=owner, name=name, created_at=0.0, builds=builds)


def layer_record(name, checkpoint_id):
    return Layer(
        id=name, owner="a", checkpoint_id=checkpoint_id, added_bytes=0, used_at=0.0, depth=1
    )
