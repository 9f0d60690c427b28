"""How much each owner's checkpoints hold. Its cost follows what changes, not what is stored."""

import array
import asyncio
import collections
import contextlib
from collections.abc import Collection, Iterable

from engine.errors import CheckpointUnusable
from engine.records import BUILT_IN, SHARED, SandboxRecord, Template
from engine.store.checkpoints import CheckpointStore
from engine.store.seals import WINDOW, window_entries
from engine.store.tables import Tables


class _Account:
    """One owner's. Windows are known by their hash, which takes a fraction of the memory."""

    def __init__(self) -> None:
        self.names: collections.Counter[str] = collections.Counter()  # By how many records.
        self.unsettled: set[str] = set()
        self.counted: dict[str, array.array[int]] = {}
        self.windows: collections.Counter[int] = collections.Counter()
        self.settling = asyncio.Lock()


class Ledger:
    """Blocks that an owner's checkpoints share count once, and everyone's templates' never."""

    def __init__(self, tables: Tables, store: CheckpointStore) -> None:
        self._store = store
        self._accounts = collections.defaultdict[str, _Account](_Account)
        tables.sandboxes.follow(self._on_change)
        tables.templates.follow(self._on_change)

    async def saved_bytes(self, owner: str) -> int:
        """Reads the manifests of the checkpoints that are new since the last call."""
        await self._settle(BUILT_IN, ())
        await self._settle(owner, self._accounts[BUILT_IN].windows)
        return len(self._accounts[owner].windows) * WINDOW

    def _on_change(
        self, old: SandboxRecord | Template | None, new: SandboxRecord | Template | None
    ) -> None:
        for record, step in ((new, 1), (old, -1)):
            if record is None:
                continue
            account = self._accounts[BUILT_IN if record.owner == SHARED else record.owner]
            for name in _checkpoints(record):
                account.names[name] += step
                if not account.names[name]:
                    del account.names[name]
                if (name in account.names) == (name in account.counted):
                    account.unsettled.discard(name)
                else:
                    account.unsettled.add(name)

    async def _settle(self, owner: str, shared: Collection[int]) -> None:
        account = self._accounts[owner]
        async with account.settling:
            for name in list(account.unsettled):
                if name in account.names and name not in account.counted:
                    own = await self._own_windows(owner, name, shared)
                    if name in account.names:
                        account.counted[name] = own
                        account.windows.update(own)
                elif name not in account.names:
                    for window in account.counted.pop(name, ()):
                        account.windows[window] -= 1
                        if not account.windows[window]:
                            del account.windows[window]
                account.unsettled.discard(name)

    async def _own_windows(
        self, owner: str, name: str, shared: Collection[int]
    ) -> "array.array[int]":
        def read() -> "array.array[int]":
            windows: set[int] = set()
            with contextlib.suppress(CheckpointUnusable):  # As when it has just been deleted.
                for seal in self._store.manifest(name).files.values():
                    windows.update(map(hash, window_entries(seal)))
            return array.array("q", (each for each in windows if each not in shared))

        if owner != BUILT_IN and name in self._accounts[BUILT_IN].names:
            return array.array("q")
        return await asyncio.to_thread(read)


def _checkpoints(record: SandboxRecord | Template) -> Iterable[str]:
    return record.checkpoint_ids if isinstance(record, Template) else [record.checkpoint_id]
