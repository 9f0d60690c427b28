"""All sandboxes, by id and in each owner's order of starting, so that a page needs no sort."""

import bisect
import collections
from collections.abc import Iterable, Iterator

from engine.sandboxes.sandbox import Sandbox

Place = tuple[float, str]


class SandboxIndex:
    def __init__(self, sandboxes: Iterable[Sandbox]) -> None:
        self.by_id: dict[str, Sandbox] = {}
        self.running = collections.defaultdict[str, set[Sandbox]](set)  # With a VM, by owner.
        self._places: dict[str, Place] = {}
        self._orders = collections.defaultdict[str, list[Place]](list)
        for sandbox in sorted(sandboxes, key=lambda each: each.record.started_at):
            self.put(sandbox)

    def put(self, sandbox: Sandbox) -> None:
        """Add it, or move it to where its record now belongs."""
        self._unplace(sandbox)
        place = self._places[sandbox.id] = sandbox.record.started_at, sandbox.id
        bisect.insort(self._orders[sandbox.record.owner], place)
        self.by_id[sandbox.id] = sandbox

    def remove(self, sandbox: Sandbox) -> None:
        self._unplace(sandbox)
        self.by_id.pop(sandbox.id, None)

    def owned_by(self, owner: str, after: Place | None, ascending: bool) -> Iterator[Sandbox]:
        """The caller does not wait while it iterates."""
        order = self._orders[owner]
        if ascending:
            indices = range(bisect.bisect_right(order, after) if after else 0, len(order))
        else:
            indices = range(bisect.bisect_left(order, after) if after else len(order))[::-1]
        return (self.by_id[order[index][1]] for index in indices)

    def _unplace(self, sandbox: Sandbox) -> None:
        if place := self._places.pop(sandbox.id, None):
            order = self._orders[sandbox.record.owner]
            del order[bisect.bisect_left(order, place)]
