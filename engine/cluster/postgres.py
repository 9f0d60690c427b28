"""Connections to PostgreSQL, on which no call waits long for a server that is gone."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeAlias

import asyncpg

from engine.errors import HostError, StoreFull, Unavailable

TIMEOUT_S = 5
Connection: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"

# A client that is cut off in a transaction must not keep its locks.
_SETTINGS = {"application_name": "e2b-compat", "idle_in_transaction_session_timeout": "15s"}
_MIGRATING_S = 600
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidTransactionStateError,  # A standby, or a transaction that was idle too long.
    asyncpg.TransactionRollbackError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


class Postgres:
    """A call raises `Unavailable` in an outage, and `HostError` if the server refuses it.

    A write that ends in `Unavailable` may still have taken effect.
    """

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    @classmethod
    async def open(cls, url: str, connections: int = 8) -> "Postgres":
        """Make a pool. It connects only when it is used."""

        async def keep_as_it_is(_connection: object) -> None:
            """No call changes its session, so the pool's usual reset would waste a round trip."""

        return cls(
            await asyncpg.create_pool(
                url,
                min_size=0,
                max_size=connections,
                reset=keep_as_it_is,
                server_settings=_SETTINGS,
            )
        )

    async def close(self) -> None:
        self._pool.terminate()

    @contextlib.asynccontextmanager
    async def connection(self, timeout_s: float = TIMEOUT_S) -> AsyncIterator[Connection]:
        """Lend a connection for a block, all of which must end within `timeout_s`."""
        connection = None
        try:
            async with asyncio.timeout(timeout_s), self._pool.acquire() as connection:
                try:
                    yield connection
                except asyncio.CancelledError:
                    # The pool would wait for the server to confirm the cancellation.
                    with contextlib.suppress(asyncpg.InterfaceError):
                        connection.terminate()
                    raise
        except asyncpg.DiskFullError as error:
            raise StoreFull("the database's disk is full") from error
        except asyncpg.ClientConfigurationError as error:
            raise HostError(f"the database's URL is wrong: {error}") from error
        except _OUTAGES as error:
            if connection is not None:  # The others are probably broken too.
                await self._pool.expire_connections()
            why = f"no answer in {timeout_s:g} s" if isinstance(error, TimeoutError) else error
            raise Unavailable(f"the cluster's database is unavailable: {why}") from error
        except asyncpg.PostgresError as error:
            raise HostError(f"cannot use the cluster's database: {error}") from error

    @contextlib.asynccontextmanager
    async def transaction(self, timeout_s: float = TIMEOUT_S) -> AsyncIterator[Connection]:
        async with self.connection(timeout_s) as connection:
            await connection.execute("BEGIN")
            try:
                yield connection
            except Exception as error:
                if not isinstance(error, _OUTAGES):
                    await connection.execute("ROLLBACK")
                else:
                    with contextlib.suppress(asyncpg.InterfaceError):
                        connection.terminate()
                raise
            await connection.execute("COMMIT")

    async def rows(self, sql: str, *values: object) -> list[asyncpg.Record]:
        async with self.connection() as connection:
            return await connection.fetch(sql, *values)

    async def row(self, sql: str, *values: object) -> asyncpg.Record | None:
        async with self.connection() as connection:
            return await connection.fetchrow(sql, *values)

    async def value(self, sql: str, *values: object) -> Any:
        async with self.connection() as connection:
            return await connection.fetchval(sql, *values)

    async def migrate(self, name: str, migrations: Sequence[str]) -> None:
        """Apply the scripts that the part `name` has not had. The list may only grow.

        A migration only adds, so a schema that is newer than this release is used as it is.
        """
        await self.value("SELECT 1")  # An outage is reported in the usual time.
        async with self.transaction(_MIGRATING_S) as connection:
            await lock(connection, "migrations")
            await connection.execute(
                "CREATE TABLE IF NOT EXISTS schemas (name text PRIMARY KEY, version int NOT NULL)"
            )
            applied = await connection.fetchval("SELECT version FROM schemas WHERE name = $1", name)
            for version, script in enumerate(migrations[applied or 0 :], (applied or 0) + 1):
                await connection.execute(script)
                await connection.execute(
                    """INSERT INTO schemas VALUES ($1, $2)
                        ON CONFLICT (name) DO UPDATE SET version = $2""",
                    name,
                    version,
                )


async def lock(connection: Connection, name: str) -> None:
    """Wait for a lock that the whole cluster shares, and hold it until the transaction ends."""
    await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", name)
