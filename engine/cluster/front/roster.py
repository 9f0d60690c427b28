"""A front's copy of the table of nodes, and its choice among them."""

import asyncio
import collections
import hashlib
import logging
import random
from collections.abc import Collection
from typing import NamedTuple

from engine.cluster.members import REPORT_INTERVAL_S, Member, read_members
from engine.cluster.postgres import Postgres
from engine.errors import EngineError
from engine.util.coalescing import Coalesced

_SAMPLED = 3
_LATE_S = 15  # A node that has been silent for less than this is tried when there is no other.
_CACHED_BONUS = 0.1  # A node that has the template may be this much fuller than one that has not.
_FIRST_LOAD = 0.01
_log = logging.getLogger(__name__)


class Need(NamedTuple):
    """What a call needs of a node. Without `room`, any node that serves will do."""

    room: bool = True
    memory_mib: int = 0
    template: str = ""  # As `template_key` names it.
    home: str | None = None  # The node that has the checkpoint.
    platform: str = ""
    affinity: str = ""  # Calls with the same affinity go to the same node, while it is open.


class Roster:
    """While the database is down, the last copy stays in use."""

    def __init__(self, database: Postgres) -> None:
        self._database = database
        self.refresh = Coalesced(self._refresh)
        self.in_contact = True
        self._take([])

    async def keep_fresh(self) -> None:
        while True:
            try:
                await self.refresh()
            except EngineError as error:
                if self.in_contact:
                    _log.error("Only running sandboxes are served: %s", error)
                self.in_contact = False
            await asyncio.sleep(REPORT_INTERVAL_S)

    def serving(self) -> list[Member]:
        """Return the nodes that hold a lease, heard or not."""
        return list(self.by_lease.values())

    def choose(self, need: Need, tried: Collection[str]) -> Member | None:
        for members in self._open if need.room else self._ready:
            if tried or need.platform:
                members = [each for each in members if _suits(each, need, tried)]
            if members:
                chosen = self._best(members, need, tried)
                self._placed[chosen.id] += need.room
                return chosen
        return None

    def _best(self, members: list[Member], need: Need, tried: Collection[str]) -> Member:
        def load(member: Member) -> float:
            report = member.report
            each = report.load / report.sandboxes if report.sandboxes else _FIRST_LOAD
            bonus = _CACHED_BONUS if need.template in report.templates else 0
            return report.load + each * self._placed[member.id] - bonus

        if need.affinity:
            return max(members, key=lambda each: _score(need.affinity, each.id))
        home = self.by_id.get(need.home or "")
        if home and home in members and home.report.free_memory_mib >= need.memory_mib:
            return home
        sample = random.sample(members, min(_SAMPLED, len(members)))
        if holders := self._by_template.get(need.template):
            sample += [each for each in [random.choice(holders)] if _suits(each, need, tried)]
        return min(sample, key=load)

    async def _refresh(self) -> None:
        self._take(await read_members(self._database))
        if not self.in_contact:
            _log.info("The cluster's database answers again")
        self.in_contact = True

    def _take(self, members: list[Member]) -> None:
        self.by_id = {each.id: each for each in members}
        self.by_lease = {each.lease: each for each in members if each.lease is not None}
        ready = [each for each in self.serving() if not each.is_away and each.silent_s < _LATE_S]
        heard = [each for each in ready if each.is_heard]
        self._ready = heard, ready
        self._open = [[each for each in some if each.takes_new] for some in self._ready]
        self._by_template = collections.defaultdict[str, list[Member]](list)
        for member in self._open[0]:
            for template in member.report.templates:
                self._by_template[template].append(member)
        self._placed = collections.Counter[str]()  # Since the reports that give the loads.


def _suits(member: Member, need: Need, tried: Collection[str]) -> bool:
    return member.id not in tried and need.platform in ("", member.report.platform)


def _score(affinity: str, node_id: str) -> bytes:
    return hashlib.sha256(f"{affinity} {node_id}".encode()).digest()
