"""Puts a front's services together, and runs their background work."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from e2b_compat.cluster.shared.couriers import Couriers
from e2b_compat.cluster.shared.creates import SharedCreates
from e2b_compat.cluster.shared.credentials import PublishedKey, SharedCredentials
from e2b_compat.cluster.shared.gaps import SharedGaps
from e2b_compat.cluster.shared.locks import Locks
from e2b_compat.cluster.shared.metrics import SharedMetrics
from e2b_compat.cluster.shared.mirror import Mirror
from e2b_compat.cluster.shared.schema import TOKEN_KEY, migrate_api
from e2b_compat.cluster.shared.sql import PortableSql
from e2b_compat.cluster.shared.teams import SharedTeams
from e2b_compat.cluster.shared.webhook_store import SharedWebhookStore
from e2b_compat.cluster.shared.webhooks import SharedWebhooks
from e2b_compat.services.bundle import Services
from e2b_compat.services.failed_creates import FailedCreates
from e2b_compat.services.history_settings import HistorySettings
from e2b_compat.services.sign_ins import SignIns
from engine import EngineApi, EngineError, Tasks
from engine.cluster import Keyring, Postgres

_TICK_S = 1
_log = logging.getLogger(__name__)
_Work = Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def open_services(
    database: Postgres,
    keyring: Keyring,
    api: EngineApi,
    domain: str,
    history: HistorySettings,
    publish: Callable[[str, str], Awaitable[None]],
) -> AsyncIterator[Services]:
    """`publish` writes an API key and the operator's key into this front's client file."""
    await migrate_api(database)
    token_key, sql, tasks = await keyring.get(TOKEN_KEY), PortableSql(database), Tasks()
    mirror, locks, creates = Mirror(database, tasks), Locks(database), SharedCreates(database)
    credentials = SharedCredentials(sql, token_key, tasks, mirror)
    published = PublishedKey(keyring, credentials, mirror, locks, publish)
    teams = SharedTeams(database, mirror, locks)
    gaps = SharedGaps(database, teams)
    store = SharedWebhookStore(database, token_key)
    webhooks = SharedWebhooks(api, store, tasks, history.days)
    couriers = Couriers(database, api, store, tasks)
    mirror.loaders += credentials.load, teams.load, webhooks.load, gaps.forget_deleted_teams
    metrics = SharedMetrics(api, gaps, teams, mirror)
    failed_creates = FailedCreates(sql, tasks)
    services = Services(
        *(api, credentials, sql, domain, teams, gaps, metrics, published.follow, tasks),
        history=history,
        webhooks=webhooks,
        refresh=mirror.refresh,
        shared_creates=creates,
        sign_ins=SignIns(sql),
        failed_creates=failed_creates,
    )

    def repeat(what: str, *steps: _Work, ticks: float = 1) -> None:
        tasks.keep(functools.partial(_repeat, what, steps, ticks * _TICK_S))

    try:
        repeat("renew this front's claims", locks.renew, creates.renew, creates.settle)
        await published.follow()  # This loads the mirror too.
        await webhooks.start()
        # The port proxy looks keys up without a refresh of its own.
        repeat("follow keys and teams", mirror.refresh, published.follow, credentials.save_uses)
        repeat("run webhooks' couriers", couriers.tend)
        repeat("count gaps", gaps.save, ticks=0.2)
        repeat("expire idempotency keys", creates.expire, ticks=60)
        for name, limits in teams.limits.items():
            if limits.suspended:  # A crash may have cut the suspension short.
                tasks.spawn(api.halt(name))
        yield services
    finally:
        await tasks.drain()
        await tasks.stop_loops()
        last_steps = creates.settle, couriers.hand_over, gaps.save, credentials.save_uses
        await asyncio.gather(
            *map(_try, (*last_steps, failed_creates.try_to_save, services.notes.flush))
        )
        await tasks.drain()


async def _repeat(what: str, steps: tuple[_Work, ...], interval_s: float) -> None:
    failing = False
    while True:
        try:
            for step in steps:
                await step()
        except EngineError as error:
            if not failing:
                _log.warning("Cannot %s for now: %s", what, error)
            failing = True
        else:
            failing = False
        await asyncio.sleep(interval_s)


async def _try(step: _Work) -> None:
    with contextlib.suppress(EngineError):
        await step()
