"""Prometheus's standard `process_*` metrics, for all of a server's processes together."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric, ProcessCollector
from prometheus_client.registry import Collector

from rankwatch.server.metrics import Counters


class ProcessesCollector(Collector):
    """Sums each metric, so the libraries that processes share count once for each."""

    def __init__(self, total: Counters) -> None:
        self._total = total

    def collect(self) -> Iterator[Metric]:
        found: dict[str, list[Metric]] = {}
        for pid in list(map(str, self._total.pids)) or ["self"]:
            for metric in ProcessCollector(pid=partial(str, pid), registry=None).collect():
                found.setdefault(metric.name, []).append(metric)
        for name, metrics in found.items():
            values = [each.samples[0].value for each in metrics]
            if name == "process_cpu_seconds":
                values.append(self._total.ended_cpu_s)
            value = min(values) if name == "process_start_time_seconds" else sum(values)
            metrics[0].samples = [metrics[0].samples[0]._replace(value=value)]
            yield metrics[0]
