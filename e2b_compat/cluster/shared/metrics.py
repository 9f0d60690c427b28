"""A front's metrics, which it serves even while the database is down."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from e2b_compat.cluster.shared.gaps import SharedGaps
from e2b_compat.cluster.shared.mirror import Mirror
from e2b_compat.services.metrics import Metrics
from e2b_compat.services.teams import Teams
from engine import EngineApi, EngineError


class SharedMetrics(Metrics):
    def __init__(self, engine: EngineApi, gaps: SharedGaps, teams: Teams, mirror: Mirror) -> None:
        self._shared_gaps, self._all_teams, self._mirror = gaps, teams, mirror
        self._database_up = self._gathered = False
        super().__init__(engine, gaps)

    async def _gather(self, teams: list[str]) -> None:
        database_up = gathered = False
        try:
            await self._mirror.refresh()
            database_up = True
            await self._shared_gaps.load_totals()
            await super()._gather(list(self._all_teams.limits))  # `teams` is older than this.
            gathered = True
        except EngineError:
            pass  # The cluster's figures are left out, since old ones would hide the outage.
        self._database_up, self._gathered = database_up, gathered

    def collect(self) -> Iterator[Metric]:
        text = "Whether the cluster's database answers this front"
        yield GaugeMetricFamily("e2b_compat_database_up", text, self._database_up)
        if self._gathered:
            yield from super().collect()
