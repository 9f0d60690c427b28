"""The metrics that Prometheus reads from `/metrics`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from e2b_compat.services.gaps import Gaps
from engine import END_REASONS, BuiltInStatus, Census, Engine, EngineApi, EngineError, Totals

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    """`of_processes` supplies the `process_*` metrics, if they are not this process's own."""

    def __init__(
        self,
        engine: EngineApi,
        gaps: Gaps,
        of_processes: Callable[[], Awaitable[bytes]] | None = None,
    ) -> None:
        self._engine, self._gaps, self._of_processes = engine, gaps, of_processes
        self._teams: dict[str, Census] = {}
        self._built_ins: list[BuiltInStatus] = []
        self._totals: dict[str, Totals] = {}
        self._free_mib = 0
        self._registry = prometheus_client.CollectorRegistry()
        if not of_processes:
            prometheus_client.ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._requests = prometheus_client.Histogram(
            "e2b_compat_request_seconds",
            "Time taken to answer the control plane's requests",
            ("method", "route", "status"),
            buckets=_BUCKETS_S,
            registry=self._registry,
        )

    def add(self, collector: Collector) -> None:
        self._registry.register(collector)

    def observe(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).observe(seconds)

    async def scrape(self, teams: list[str]) -> bytes:
        """Ask the engine for its figures, and render all the metrics."""
        await self._gather(teams)
        of_processes = await self._of_processes() if self._of_processes else b""
        return of_processes + prometheus_client.generate_latest(self._registry)

    async def _gather(self, teams: list[str]) -> None:
        self._teams = await self._engine.census(teams)
        self._built_ins = await self._engine.built_in_statuses()
        self._free_mib = await self._engine.free_mib()
        with contextlib.suppress(EngineError):  # A damaged history must not hide the rest.
            self._totals = await self._engine.totals(teams)

    def render(self) -> bytes:
        """Do what `scrape` does, for an engine in this process. This reads every sandbox."""
        engine = self._engine
        assert isinstance(engine, Engine), "the engine runs in another process"
        for team in engine.quotas.limits:
            owned = list(engine.sandboxes.owned_by(team))
            sizes = [each.record.shape.memory_mib for each in owned if not each.paused]
            stalled = sum(bool(each.stall) for each in owned)
            builds = engine.builds.count_unfinished(team)
            self._teams[team] = Census(
                len(sizes), len(owned) - len(sizes), stalled, sum(sizes), builds
            )
        self._built_ins = [
            BuiltInStatus(name, *readiness, engine.built_ins.pooled(name))
            for name, readiness in engine.built_ins.readiness().items()
        ]
        self._free_mib = engine.quotas.free_mib()
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"e2b_compat_{name}", text, labels=labels)

        sandboxes = gauge("sandboxes", "Sandboxes", "team", "state")
        stalled = gauge("stalled_sandboxes", "Running sandboxes that wait for disk space", "team")
        memory = gauge("sandbox_memory_bytes", "Memory given to running sandboxes", "team")
        builds = gauge("unfinished_builds", "Template builds that wait or run", "team")
        gaps = CounterMetricFamily(
            "e2b_compat_gaps", "Requests for what the server lacks", labels=("team", "kind")
        )
        for team, census in self._teams.items():
            sandboxes.add_metric([team, "running"], census.running)
            sandboxes.add_metric([team, "paused"], census.paused)
            stalled.add_metric([team], census.stalled)
            memory.add_metric([team], census.memory_mib * 2**20)
            builds.add_metric([team], census.unfinished_builds)
            for kind, count in self._gaps.by_kind(team).items():
                gaps.add_metric([team, kind], count)
        pooled = gauge("pooled_sandboxes", "Ready VMs of a built-in template", "template")
        for each in self._built_ins:
            pooled.add_metric([each.name], each.pooled)
        free = gauge("store_free_bytes", "Free space for disks and checkpoints")
        free.add_metric([], self._free_mib * 2**20)
        yield from (sandboxes, stalled, memory, builds, gaps, pooled, free)
        yield from self._history_counters()

    def _history_counters(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"e2b_compat_{name}", text, labels=("team", *labels))

        ends = counter("sandbox_ends", "Sandboxes that have ended", "reason")
        running = counter("sandbox_seconds", "Time for which sandboxes have run")
        vcpus = counter("sandbox_vcpu_seconds", "That time, multiplied by their vCPUs")
        memory = counter("sandbox_memory_byte_seconds", "That time, multiplied by their memory")
        for team, totals in self._totals.items():
            for reason in END_REASONS:  # Zeros too, or a rate would miss each first end.
                ends.add_metric([team, reason], totals.ends.get(reason, 0))
            running.add_metric([team], totals.use.sandbox_s)
            vcpus.add_metric([team], totals.use.vcpu_s)
            memory.add_metric([team], totals.use.mib_s * 2**20)
        yield from (ends, running, vcpus, memory)
