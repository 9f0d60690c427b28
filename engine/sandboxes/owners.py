"""Operations on all that one owner has. The owner must have been suspended in `Quotas` first."""

import asyncio
import contextlib

from engine.egress.vault import Vault
from engine.errors import InvalidRequest, NotFound
from engine.history.interfaces import Recording
from engine.records import OPERATOR, Cause
from engine.sandboxes.quotas import Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.transitions import Transitions
from engine.store.repository import SandboxQuery
from engine.store.tables import Tables
from engine.templates.builds.service import Builds
from engine.util.tasks import Tasks

_BATCH = 8


class Owners:
    def __init__(
        self,
        tables: Tables,
        transitions: Transitions,
        quotas: Quotas,
        builds: Builds,
        vault: Vault,
        recorder: Recording,
        tasks: Tasks,
    ) -> None:
        self._tables, self._transitions, self._quotas = tables, transitions, quotas
        self._builds, self._vault, self._recorder, self._tasks = builds, vault, recorder, tasks

    async def halt(self, owner: str) -> None:
        """Pause the owner's running sandboxes, and cancel its builds."""

        async def pause(sandbox: Sandbox) -> None:
            cause = Cause.asked(OPERATOR, "its team was suspended")
            async with sandbox.lock:
                if sandbox.machine:
                    await self._transitions.pause(
                        sandbox, memory=True, strict=False, even_if_damaged=True, cause=cause
                    )

        await self._stop_new_work(owner)
        unpaused = self._transitions.index.by_id.values()
        owned = [each for each in unpaused if each.record.owner == owner]
        await asyncio.gather(*(self._tasks.complete(pause(each)) for each in owned))

    async def erase(self, owner: str) -> None:
        """Delete everything of the owner's but the totals of its usage. This can be repeated."""

        async def kill(sandbox_id: str) -> None:
            if sandbox := await index.load(sandbox_id):
                async with index.exclusive(sandbox, even_if_suspended=True):
                    if not sandbox.gone:
                        cause = Cause.asked(OPERATOR, "its team was deleted")
                        await self._transitions.remove(sandbox, cause)

        index = self._transitions.index
        await self._stop_new_work(owner)
        while records := await index.page(owner, SandboxQuery(), None, _BATCH):
            await asyncio.gather(*(self._tasks.complete(kill(each.id)) for each in records))
        await self._builds.erase(owner)
        for secret in self._vault.owned_by(owner):
            with contextlib.suppress(NotFound):
                await self._vault.delete(owner, secret.id)
        for loss in self._tables.losses.owned_by(owner):
            await self._tasks.complete(self._tables.losses.delete(loss.id))
        await self._tasks.complete(self._recorder.purge(owner))

    async def _stop_new_work(self, owner: str) -> None:
        if not self._quotas.is_suspended(owner):
            raise InvalidRequest(f"the team {owner!r} is not suspended")
        self._builds.cancel_all(owner, "its team was suspended")
        await self._quotas.await_starts(owner)
