"""What Prometheus is told."""

import collections
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from e2b_compat.services.gaps import Gaps
from engine import Engine

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, engine: Engine, gaps: Gaps) -> None:
        self._engine, self._gaps = engine, gaps
        self._registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._requests = prometheus_client.Histogram(
            "e2b_compat_request_seconds",
            "Time taken to answer the control plane's requests",
            ("method", "route", "status"),
            buckets=_BUCKETS_S,
            registry=self._registry,
        )

    def observe(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).observe(seconds)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"e2b_compat_{name}", text, labels=labels)

        engine = self._engine
        sandboxes = gauge("sandboxes", "Sandboxes", "team", "state")
        stalled = gauge("stalled_sandboxes", "Running sandboxes that wait for disk space", "team")
        memory = gauge("sandbox_memory_bytes", "Memory given to running sandboxes", "team")
        builds = gauge("unfinished_builds", "Template builds that wait or run", "team")
        gaps = CounterMetricFamily(
            "e2b_compat_gaps", "Requests for what the server lacks", labels=("team", "kind")
        )
        for team in engine.quotas.limits:
            owned = list(engine.sandboxes.owned_by(team))
            running = [each.record.shape.memory_mib for each in owned if not each.paused]
            sandboxes.add_metric([team, "running"], len(running))
            sandboxes.add_metric([team, "paused"], len(owned) - len(running))
            stalled.add_metric([team], sum(bool(each.stall) for each in owned))
            memory.add_metric([team], sum(running) * 2**20)
            builds.add_metric([team], engine.builds.count_unfinished(team))
            kinds = collections.Counter[str]()
            for gap, count in self._gaps.by_team[team].items():
                kinds[gap.kind] += count
            for kind, count in kinds.items():
                gaps.add_metric([team, kind], count)
        pooled = gauge("pooled_sandboxes", "Ready VMs of a built-in template", "template")
        for name in engine.built_ins.readiness():
            pooled.add_metric([name], engine.built_ins.pooled(name))
        free = gauge("store_free_bytes", "Free space for disks and checkpoints")
        free.add_metric([], engine.quotas.free_mib() * 2**20)
        yield from (sandboxes, stalled, memory, builds, gaps, pooled, free)
