"""Puts a front's engine together."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import NamedTuple, cast

from engine.api import EngineApi
from engine.cluster.certificates import ClusterAuthorities
from engine.cluster.connecting import Cluster, own_address
from engine.cluster.front.dispatch import Dispatcher
from engine.cluster.front.engine import ClusterEngine
from engine.cluster.front.links import Links
from engine.cluster.front.locating import Locator
from engine.cluster.front.nodes import Nodes
from engine.cluster.front.roster import Roster
from engine.cluster.front.upkeep import Upkeep
from engine.cluster.history import SharedHistory
from engine.cluster.repository import PostgresRepository
from engine.config import HistoryConfig
from engine.util.tasks import Tasks


class Front(NamedTuple):
    api: EngineApi  # Without the calls for traffic, for which there is `locator.route`.
    locator: Locator
    nodes: Nodes


@contextlib.asynccontextmanager
async def open_front(
    cluster: Cluster, history_config: HistoryConfig, port: int
) -> AsyncIterator[Front]:
    tasks, roster = Tasks(), Roster(cluster.database)
    repository = PostgresRepository(cluster.database)
    history = await SharedHistory.open(cluster.database, repository, history_config, tasks)
    links = Links(await ClusterAuthorities.load(cluster.keyring))
    dispatcher = Dispatcher(roster, links)
    locator = Locator(repository, dispatcher, tasks)
    upkeep = Upkeep(cluster, locator, keeps_history=history.recorder.enabled)
    address = await asyncio.to_thread(own_address, cluster.config)
    await roster.refresh()
    registering = functools.partial(upkeep.keep_registered, address, port)
    for loop in (
        roster.keep_fresh,
        history.keep_up,
        upkeep.keep_watch,
        upkeep.keep_tidy,
        registering,
    ):
        tasks.keep(loop)
    try:
        api = cast(EngineApi, ClusterEngine(repository, dispatcher, locator, history))
        yield Front(api, locator, Nodes(cluster.database, roster))
    finally:
        await tasks.stop_loops()
        links.close()
        await tasks.drain()
