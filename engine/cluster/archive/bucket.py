"""Objects in an S3 bucket."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta

from obstore.exceptions import PermissionDeniedError
from obstore.store import S3Store

from engine.cluster.archive.objects import BATCH, Listing, Objects, require_size

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class Bucket(Objects):
    """The endpoint, region and keys come from the standard `AWS_*` variables."""

    def __init__(self, name: str, prefix: str) -> None:
        super().__init__()
        is_plain = any(
            os.environ.get(each, "").startswith("http://") for each in ENDPOINT_VARIABLES
        )
        self._store = S3Store(
            name,
            prefix=prefix or None,
            client_options={"allow_http": is_plain, "connect_timeout": "4s", "timeout": "120s"},
            retry_config={
                "max_retries": 4,
                "retry_timeout": timedelta(seconds=30),
                "backoff": {
                    "init_backoff": timedelta(seconds=0.1),
                    "max_backoff": timedelta(seconds=1),
                    "base": 2,
                },
            },
        )

    async def _put(self, key: str, content: bytes) -> None:
        # The pieces of an abandoned multipart upload would be hidden from the sweep.
        await self._store.put_async(key, content, use_multipart=False)

    async def _get(self, key: str, most_bytes: int) -> bytes | None:
        try:
            found = await self._store.get_async(key)
        except FileNotFoundError:
            return None
        require_size(found.meta["size"], most_bytes)
        return bytes(await found.bytes_async())

    async def _delete(self, keys: Sequence[str]) -> None:
        await self._store.delete_async(keys)

    async def _list(self, prefix: str) -> AsyncIterator[Listing]:
        async for batch in self._store.list(prefix, chunk_size=BATCH):
            yield [(each["path"], each["last_modified"].timestamp()) for each in batch]

    async def _probe(self) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionDeniedError):  # Both are answers.
            await self._store.head_async("probe")
