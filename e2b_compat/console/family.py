"""The tree of a sandbox's snapshots and forks.

It runs from the sandbox's oldest known ancestor down to all of its own descendants. Other relatives
appear without their children.
"""

import contextlib
from typing import Any, TypeVar

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.history import summary_view
from e2b_compat.control.paging import MAX_PAGE
from e2b_compat.control.views import snapshot_view
from e2b_compat.http.bodies import JsonResponse, timestamp
from engine import FORK_OF, EventQuery, NotFound, SandboxHistory, SandboxQuery, Tagged

MOST_NODES, MOST_ANCESTORS = 200, 10
Node = dict[str, Any]
_T = TypeVar("_T")


async def tree(call: Call) -> Response:
    family = _Family(call)
    root = await family.tree(await call.engine.history(call.team, call.sandbox_id))
    return JsonResponse({"root": root, "complete": family.is_complete})


class _Family:
    def __init__(self, call: Call) -> None:
        self._engine, self._team = call.engine, call.team
        self._room, self.is_complete = MOST_NODES, True

    async def tree(self, history: SandboxHistory) -> Node:
        """The sandbox's own branch is made first, so that relatives cannot use up its room."""
        node = await self._branch(history)
        for _ in range(MOST_ANCESTORS):
            if (parent := await self._parent(history)) is None:
                break
            node, history = await self._branch(parent, (history, node)), parent
        return node

    async def _branch(
        self, history: SandboxHistory, made: tuple[SandboxHistory, Node] | None = None
    ) -> Node:
        """Describe a sandbox with its descendants, or if one child is `made`, with its children."""

        async def children(ids: list[str], *, forks: bool, with_made: bool) -> list[Node]:
            nodes = [made[1]] if made and with_made else []
            for sandbox_id in ids:
                if (made and sandbox_id == made[0].sandbox.id) or not self._take_room():
                    continue
                # A fork has its parent's template too, but is no child of that snapshot.
                if (child := await self._history(sandbox_id)) and (
                    forks or not _forked_from(child)
                ):
                    nodes.append(_leaf(child) if made else await self._branch(child))
            return nodes

        sandbox_id, is_fork = history.sandbox.id, bool(made and _forked_from(made[0]))
        nodes = await children(await self._forks(sandbox_id), forks=True, with_made=is_fork)
        for snapshot in await self._snapshots(sandbox_id):
            is_source = bool(made and not is_fork and made[0].sandbox.build_id == snapshot.build.id)
            if is_source or self._take_room():
                view = snapshot_view(snapshot) | {"createdAt": timestamp(snapshot.build.created_at)}
                ids = await self._started_from(snapshot)
                started = await children(ids, forks=False, with_made=is_source)
                nodes.append(view | {"children": started})
        return _leaf(history) | {"children": sorted(nodes, key=lambda it: it["createdAt"] or "")}

    async def _parent(self, history: SandboxHistory) -> SandboxHistory | None:
        if parent_id := _forked_from(history):
            return await self._history(parent_id)
        with contextlib.suppress(NotFound):
            template = await self._engine.template(self._team, history.sandbox.template_id)
            for build in template.builds.values():
                if build.id == history.sandbox.build_id and build.source_sandbox:
                    return await self._history(build.source_sandbox)
        return None

    async def _forks(self, sandbox_id: str) -> list[str]:
        with contextlib.suppress(NotFound):  # It has ended just now, and no history is kept.
            query = EventQuery(sandbox_id, ("checkpointed",))
            records = await self._engine.lifecycle_events(self._team, query, MAX_PAGE)
            return [
                each for record in self._noting_cut(records) for each in record.event.cause.forks
            ]
        return []

    async def _snapshots(self, sandbox_id: str) -> list[Tagged]:
        found = await self._engine.snapshots(self._team, sandbox_id, "", None, MAX_PAGE)
        return self._noting_cut(found)

    async def _started_from(self, snapshot: Tagged) -> list[str]:
        """Return the live sandboxes that were made from a snapshot, and their forks."""
        query = SandboxQuery(template_id=snapshot.template.id)
        found = self._noting_cut(await self._engine.page(self._team, query, None, MAX_PAGE))
        return [each.record.id for each in found if each.record.build_id == snapshot.build.id]

    async def _history(self, sandbox_id: str) -> SandboxHistory | None:
        """A fork that failed to start has none, and neither has a sandbox that ended long ago."""
        with contextlib.suppress(NotFound):
            return await self._engine.history(self._team, sandbox_id)
        return None

    def _take_room(self) -> bool:
        self._room -= 1
        self.is_complete &= self._room >= 0
        return self._room >= 0

    def _noting_cut(self, page: list[_T]) -> list[_T]:
        self.is_complete &= len(page) < MAX_PAGE
        return page


def _forked_from(history: SandboxHistory) -> str | None:
    detail = history.created.cause.detail if history.created else ""
    return detail.removeprefix(FORK_OF) if detail.startswith(FORK_OF) else None


def _leaf(history: SandboxHistory) -> Node:
    view = summary_view(history) | {"forked": bool(_forked_from(history)), "children": []}
    del view["metadata"]
    return view
