"""Objects in a directory that every machine has mounted.

obstore's own `LocalStore` does not sync what it writes, and makes its directory again if that goes.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from engine.cluster.archive.objects import BATCH, Listing, Objects, require_size
from engine.store import files

_T = TypeVar("_T")


class Directory(Objects):
    """Its subdirectories get its owner and mode, so that a front can delete what a node wrote."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = root
        self._threads = ThreadPoolExecutor(32, "objects")  # A hung mount holds up only these.

    async def _put(self, key: str, content: bytes) -> None:
        def write() -> None:
            for directory in reversed(Path(key).parents[:-1]):
                self._make(self._root / directory)
            files.write_durably(self._root / key, content, mode=0o644)

        await self._run(write)

    async def _get(self, key: str, most_bytes: int) -> bytes | None:
        def read() -> bytes | None:
            try:
                require_size((self._root / key).stat().st_size, most_bytes)
                return (self._root / key).read_bytes()
            except FileNotFoundError:
                self._root.stat()
                return None

        return await self._run(read)

    async def _delete(self, keys: Sequence[str]) -> None:
        def unlink() -> None:
            for key in keys:
                (self._root / key).unlink(missing_ok=True)

        await self._run(unlink)

    async def _list(self, prefix: str) -> AsyncIterator[Listing]:
        await self._probe()
        found = self._walk(self._root / prefix)
        while batch := await self._run(lambda: list(itertools.islice(found, BATCH))):
            yield batch

    async def _probe(self) -> None:
        await self._run(self._root.stat)

    async def _run(self, call: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def _make(self, directory: Path) -> None:
        if directory.is_dir():
            return
        model = self._root.stat()
        directory.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(PermissionError):
            directory.chmod(model.st_mode)
            os.chown(directory, model.st_uid, model.st_gid)
        files.sync(directory.parent)

    def _walk(self, directory: Path) -> Iterator[tuple[str, float]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._walk(Path(entry))
                    continue
                with contextlib.suppress(FileNotFoundError):  # Another sweep was first.
                    yield str(Path(entry).relative_to(self._root)), entry.stat().st_mtime
