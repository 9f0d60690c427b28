"""`e2b-compat join`, which moves a stopped machine's data into an empty cluster."""

import logging
from pathlib import Path

import uvloop

import engine
from e2b_compat import client_file
from e2b_compat.client_file import ClientFile
from e2b_compat.cluster.configuration import cluster_config
from e2b_compat.cluster.shared import import_api
from e2b_compat.server import api_directory
from e2b_compat.server.configuration import engine_config
from e2b_compat.settings import Settings
from engine import cluster

_CONNECTIONS = 4
_SET_ASIDE = "before-join"
_UNUSED = ("sandboxes.*", "history.db*", "api/api.*", "api/webhooks.*", "api/console.*")
_log = logging.getLogger(__name__)


def join(settings: Settings) -> None:
    shared, config = cluster_config(settings), engine_config(settings)
    with engine.claim_directory(config.data_dir, even_of_node=True):
        uvloop.run(_join(shared, config))
        _set_aside_databases(config.data_dir)
    _log.info("Joined. Start the fronts, and `e2b-compat node` on %s", config.data_dir)


async def _join(shared: cluster.ClusterConfig, config: engine.EngineConfig) -> None:
    home = config.data_dir
    async with cluster.connect(shared, _CONNECTIONS, patient=False) as joined:
        if not engine.is_of_node(home):
            await joined.archive.check()
            async with cluster.joining(joined, config):
                await api_directory.prepare(home, engine.api_uid(home))
                client = ClientFile.read(home)
                published_key = client.api_key if client else ""
                await import_api(
                    joined.database, joined.keyring, home / api_directory.NAME, published_key
                )
        await cluster.finish_joining(joined, home)
    (home / client_file.NAME).unlink(missing_ok=True)  # It leads to a server that is no more.


def _set_aside_databases(home: Path) -> None:
    """Put them beyond the node's API process. Deleting a user's records is left to the user."""
    place = home / _SET_ASIDE
    if unused := [path for pattern in _UNUSED for path in home.glob(pattern)]:
        place.mkdir(mode=0o700, exist_ok=True)
        for path in unused:
            path.rename(place / path.name)
        _log.info("Nothing uses the old databases in %s; delete it once the cluster works", place)
