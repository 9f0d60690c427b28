"""Gaps, counted by all fronts together."""

import asyncio
import collections
from collections.abc import Mapping

from e2b_compat.cluster.shared.sql import PortableSql, escaped
from e2b_compat.services.gaps import Gap, Gaps
from e2b_compat.services.teams import Teams
from engine.cluster import Postgres, lock

_ADD = """INSERT INTO api_gaps SELECT name, $2, $3, $4, $5 FROM teams WHERE name = $1
    ON CONFLICT (team, kind, what, client) DO UPDATE SET count = api_gaps.count + $5"""


class SharedGaps(Gaps):
    """`by_team` has this front's own counts, which bound what it logs and what waits here."""

    def __init__(self, database: Postgres, teams: Teams) -> None:
        super().__init__()
        self._database, self._teams = database, teams
        self._unsaved = collections.defaultdict[str, collections.Counter[Gap]](collections.Counter)
        self._saving = asyncio.Lock()
        self._totals: dict[str, dict[str, int]] = {}

    def _count(self, team: str, gap: Gap) -> None:
        super()._count(team, gap)
        self._unsaved[team][gap] += 1

    async def of_team(self, team: str) -> Mapping[Gap, int]:
        await self._save(team)
        sql = "SELECT kind, what, client, count FROM api_gaps WHERE team = ? ORDER BY place"
        return {Gap(*gap): n for *gap, n in await PortableSql(self._database).read(sql, team)}

    def by_kind(self, team: str) -> Mapping[str, int]:
        """Return what `load_totals` found."""
        return self._totals.get(team, {})

    async def load_totals(self) -> None:
        await self.save()
        sql = "SELECT team, kind, sum(count)::bigint FROM api_gaps GROUP BY 1, 2"
        rows = await self._database.rows(sql)
        self._totals = {}
        for team, kind, count in rows:
            self._totals.setdefault(team, {})[kind] = count

    async def forget_deleted_teams(self) -> None:
        for team in self.by_team.keys() - self._teams.limits.keys():
            del self.by_team[team]

    async def save(self) -> None:
        for team in list(self._unsaved):
            await self._save(team)

    async def _save(self, team: str) -> None:
        async with self._saving:
            if not (batch := collections.Counter(self._unsaved.get(team))):
                return
            async with self._database.transaction() as connection:
                await lock(connection, f"gaps of {team}")
                sql = "SELECT kind, what, client FROM api_gaps WHERE team = $1"
                known, rows = {Gap(*row) for row in await connection.fetch(sql, team)}, []
                for gap, count in batch.items():
                    known.add(stored := Gap(*map(escaped, gap)).among(known))
                    rows.append((team, *stored, count))
                await connection.executemany(_ADD, rows)
            self._unsaved[team] -= batch
            if not self._unsaved[team]:
                del self._unsaved[team]
