"""Opens what all of a cluster's processes share."""

import asyncio
import contextlib
import logging
import socket
import urllib.parse
from collections.abc import AsyncIterator
from typing import NamedTuple

from engine.cluster.archive import Archive, open_objects
from engine.cluster.config import ClusterConfig
from engine.cluster.keyring import Keyring
from engine.cluster.postgres import Postgres
from engine.cluster.schema import migrate_records
from engine.errors import HostError, Unavailable

_RETRY_S = 1
_log = logging.getLogger(__name__)


class Cluster(NamedTuple):
    config: ClusterConfig
    database: Postgres
    keyring: Keyring
    archive: Archive


@contextlib.asynccontextmanager
async def connect(
    config: ClusterConfig, connections: int, *, patient: bool = True
) -> AsyncIterator[Cluster]:
    """Bring the database's tables up to date. If `patient`, wait for it to answer."""
    database_address(config.database)
    objects = open_objects(config.object_store)
    database = await Postgres.open(config.database, connections)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        said = ""
        while True:
            try:
                keyring = await Keyring.open(database, config.key)
                await migrate_records(database)
                archive = await Archive.open(database, objects)
                break
            except Unavailable as error:
                if not patient:
                    raise
                if said != (said := str(error)):
                    _log.warning("Waiting, as %s", said)
                await asyncio.sleep(_RETRY_S)
        yield Cluster(config, database, keyring, archive)


async def require_joined(cluster: Cluster) -> None:
    if await cluster.database.value("SELECT joining FROM versions"):
        raise HostError("a machine's data is half moved into this cluster; run `join` on it again")


def database_address(url: str) -> tuple[str, int]:
    """Return the host and port in a database's URL. No error quotes it, as it holds a password."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("postgres", "postgresql") and parts.hostname:
            return parts.hostname, parts.port or 5432
    raise HostError(
        "the database must be a URL such as postgresql://USER:PASSWORD@HOST:PORT/NAME, with "
        "any special characters of the password percent-encoded"
    )


def own_address(config: ClusterConfig) -> str:
    """Return the address from which this machine reaches the database. This call blocks."""
    host, port = database_address(config.database)
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as sock:
            sock.connect(address)  # It sends nothing.
            return str(sock.getsockname()[0])
    except OSError as error:
        raise Unavailable(f"cannot find the way to {host}: {error.strerror}") from None
