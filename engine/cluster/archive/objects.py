"""An object store on which no call waits long for a server that is gone."""

import abc
import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import TypeVar

from obstore.exceptions import BaseError

from engine.errors import Unavailable

BATCH = 1000
Listing = list[tuple[str, float]]  # Keys, and when each was written.

_PATIENCE_S = 2
_PROBE_S = 5
_LONGEST_S = 150
_T = TypeVar("_T")


class Objects(abc.ABC):
    """A call raises `Unavailable` in an outage.

    No one time limit suits both a slow transfer and a dead server. So a call may take long, but
    only while the store answers a small request beside it.
    """

    def __init__(self) -> None:
        self.silences = 0  # How often the store has stopped answering.

    async def put(self, key: str, content: bytes) -> None:
        """Write an object durably, whole or not at all."""
        await self._watch(self._put(key, content))

    async def get(self, key: str, most_bytes: int) -> bytes | None:
        """Return an object, or None if it is missing. Raise ValueError if it is too large."""
        return await self._watch(self._get(key, most_bytes))

    async def delete(self, keys: Sequence[str]) -> None:
        if keys:
            await self._watch(self._delete(keys))

    async def each_batch(self, prefix: str) -> AsyncIterator[Listing]:
        batches = self._list(prefix)
        while batch := await self._watch(anext(batches, None)):
            yield batch

    async def _watch(self, call: Awaitable[_T]) -> _T:
        work = asyncio.ensure_future(call)
        probing = asyncio.create_task(self._keep_probing())
        try:
            async with asyncio.timeout(_LONGEST_S):
                await asyncio.wait([work, probing], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                self.silences += 1
                raise TimeoutError
            return work.result()
        except TimeoutError:
            raise outage("it does not answer") from None
        except (OSError, BaseError) as error:
            raise outage(str(error).partition("\n")[0][:400]) from error
        finally:
            work.cancel()
            probing.cancel()

    async def _keep_probing(self) -> None:
        """Return once the store has not answered in time."""
        with contextlib.suppress(OSError, BaseError):
            while True:
                await asyncio.sleep(_PATIENCE_S)
                async with asyncio.timeout(_PROBE_S):
                    await self._probe()

    @abc.abstractmethod
    async def _put(self, key: str, content: bytes) -> None: ...

    @abc.abstractmethod
    async def _get(self, key: str, most_bytes: int) -> bytes | None: ...

    @abc.abstractmethod
    async def _delete(self, keys: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def _list(self, prefix: str) -> AsyncIterator[Listing]: ...

    @abc.abstractmethod
    async def _probe(self) -> None: ...


def outage(why: str) -> Unavailable:
    return Unavailable(f"the cluster's object store is unavailable: {why}")


def require_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ValueError("is too large")
