"""Teams, and their limits."""

import re
import time

from engine import AlreadyExists, Database, InvalidRequest, Limits, NotFound


class Teams:
    """`limits` is the engine's own table, which has an entry for every team."""

    def __init__(self, database: Database, limits: dict[str, Limits]) -> None:
        self._database, self.limits = database, limits

    async def load(self) -> None:
        rows = await self._database.read("SELECT name, max_sandboxes, max_disk_mib FROM teams")
        self.limits.update({name: Limits(*limits) for name, *limits in rows})

    def require(self, name: str) -> str:
        if name not in self.limits:
            raise NotFound(f"there is no team {name[:100]!r}")
        return name

    async def create(self, name: str, limits: Limits) -> None:
        if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", name):
            raise InvalidRequest(
                f"invalid team name {name[:100]!r}: use up to 64 lower-case letters, digits, "
                "dashes and underscores"
            )
        if name in self.limits:
            raise AlreadyExists(f"the team {name!r} exists")
        row = (name, *limits, time.time())
        await self._database.write(("INSERT OR IGNORE INTO teams VALUES (?, ?, ?, ?)", row))
        self.limits[name] = limits

    async def set_limits(self, name: str, limits: Limits) -> None:
        sql = "UPDATE teams SET max_sandboxes = ?, max_disk_mib = ? WHERE name = ?"
        await self._database.write((sql, (*limits, self.require(name))))
        self.limits[name] = limits
