"""The cluster's nodes, as they describe themselves in the database."""

from typing import Literal

import msgspec

from engine.api import BuiltInStatus
from engine.cluster.postgres import Postgres

Wish = Literal["open", "cordoned", "draining"]
REPORT_INTERVAL_S = 1
SILENT_AFTER_S = 3


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    """Other releases read this, so give new fields defaults."""

    state: str = "starting"  # Or a `Wish`, `drained` or `restarting`.
    platform: str = ""  # Saved memory resumes only where this is the same.
    fingerprint: str = ""  # Booted templates are shared where this is the same.
    load: float = 0
    sandboxes: int = 0
    free_memory_mib: int = 0
    free_disk_mib: int = 0
    pending_uploads: int = 0
    templates: list[str] = []  # The last that it has started, as `template_key` names them.
    built_ins: list[BuiltInStatus] = []
    stalls: dict[str, tuple[str, str]] = {}  # The owner and the reason, by sandbox.
    written_mib: dict[str, int] = {}  # By running sandboxes, for each owner with a limit.
    passthrough: list[str] = []
    knows_egress_proxies: bool = False  # An earlier release would ignore a sandbox's proxy.


class Member(msgspec.Struct, frozen=True):
    id: str
    name: str
    address: str
    port: int
    wish: str
    lease: int | None
    silent_s: float
    report: Report

    @property
    def is_heard(self) -> bool:
        return self.lease is not None and self.silent_s < SILENT_AFTER_S

    @property
    def is_away(self) -> bool:
        """Whether the node has said that it does not serve now, but is about to."""
        return self.report.state in ("starting", "restarting")

    @property
    def takes_new(self) -> bool:
        return self.lease is not None and self.wish == self.report.state == "open"

    @property
    def state(self) -> str:
        """Return the state as the operator is shown it."""
        if self.lease is None:
            return "gone"
        return self.report.state if self.is_heard or self.report.state == "restarting" else "silent"


_decode = msgspec.json.Decoder(Report).decode


async def read_members(database: Postgres) -> list[Member]:
    rows = await database.rows(
        """SELECT nodes.id, name, address, port, wish, leases.id,
            extract(epoch FROM now() - seen_at)::float8, report
            FROM nodes LEFT JOIN leases ON node = nodes.id ORDER BY name, nodes.id"""
    )
    return [
        Member(key, name, address, port, wish, lease, silent_s, _decode(report))
        for key, name, address, port, wish, lease, silent_s, report in rows
    ]


def template_key(owner: str, template: str) -> str:
    return f"{owner} {template[:200]}"
