"""The directory `api/`, which is the only one that the API process can see."""

import os
from pathlib import Path

import engine
from e2b_compat.settings import UsageError

NAME, DATABASE, TOKEN_KEY = "api", "api.db", "token.key"
WEBHOOKS, CONSOLE = "webhooks.db", "console.db"
# Gives the API process the path. It is not HOME, which libraries read while it is still root.
VARIABLE = "API_DIRECTORY"
# Format 1 had these at the top of the data directory.
_MOVED = (DATABASE, f"{DATABASE}-wal", f"{DATABASE}-shm", "api.ballast", TOKEN_KEY)


async def prepare(data_dir: Path, uid: int) -> None:
    """Make the directory and give it to `uid`. No API process may be running.

    A crash at any point loses nothing, since nothing opens these files until all have moved.
    """
    home = data_dir / NAME
    home.mkdir(mode=0o700, exist_ok=True)
    old = [name for name in _MOVED if (data_dir / name).exists()]
    if both := [name for name in old if os.path.lexists(home / name)]:
        raise UsageError(
            f"{both[0]} is both in {data_dir} and in {home}, as when an old backup is copied over "
            f"newer data; to use the backup, move {home} away"
        )
    engine.raise_format(data_dir)
    for name in old:
        (data_dir / name).rename(home / name)
        engine.sync(home)
        engine.sync(data_dir)
        await engine.failpoint("migration.moved")
    # The uid depends on the path, so it differs in a restored copy. Links are never followed,
    # since the API process may have left any here.
    for path in (home, *home.iterdir()):
        os.chown(path, uid, uid, follow_symlinks=False)
    home.chmod(0o700)
