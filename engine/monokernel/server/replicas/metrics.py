"""The sum of the replicas' Prometheus figures, whose counters never fall when one dies."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from ..api.core.metrics import Metrics
from .worker import Report

_CUMULATIVE = ("counter", "histogram")
# The endings of the names whose values don't add up.
_LEAST = ("_created", "_start_time_seconds", "_max_fds")
_MOST = ("monokernel_ready", "_info")


class Totals:
    def __init__(self) -> None:
        self.front = Metrics()  # Its own process, and the requests that no replica counted.
        self._latest: dict[int, Report] = {}
        self._replaced: set[str] = set()  # Processes.
        self._of_replaced: list[Metric] = []

    def update(self, index: int, report: Report) -> None:
        """Reports come both by themselves and when asked for, so they may cross."""
        last = self._latest.get(index, report)
        if report.process in self._replaced or (report.process == last.process and report.taken < last.taken):
            return
        if report.process != last.process:
            self._replaced.add(last.process)
            self._of_replaced = _add([*self._of_replaced, *_parse(last.metrics, gauges=False)])
        self._latest[index] = report

    def render(self, ready: Collection[int]) -> bytes:
        families = [
            *_parse(self.front.render(None)),
            *(each for index, report in self._latest.items() for each in _parse(report.metrics, index in ready)),
            *self._of_replaced,
            GaugeMetricFamily("monokernel_replicas_ready", "Replicas that take requests.", len(ready)),
            CounterMetricFamily("monokernel_replicas_replaced", "Replacements started.", len(self._replaced)),
        ]
        return generate_latest(_Collected(_add(families)))


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _parse(text: bytes, gauges: bool = True) -> Iterator[Metric]:
    for family in text_string_to_metric_families(text.decode()):
        blank = family.name.endswith("_info") and not family.samples[0].labels  # Of a process that has no engine.
        if family.type in _CUMULATIVE or (gauges and not blank):
            yield family


def _add(families: Iterable[Metric]) -> list[Metric]:
    sums: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        sums.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            values.setdefault((family.name, sample.name, tuple(sample.labels.items())), []).append(sample.value)
    for (family_name, name, labels), each in values.items():
        value = min(each) if name.endswith(_LEAST) else max(each) if name.endswith(_MOST) else sum(each)
        sums[family_name].add_sample(name, dict(labels), value)
    return list(sums.values())
