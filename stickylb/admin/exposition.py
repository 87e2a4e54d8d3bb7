"""Prometheus text, with each series' lines made only once.

prometheus_client takes over 10 µs for a line, and 1,000 backends have 35,000 lines. So it renders
a series when that first appears, and later scrapes put their own numbers into those lines.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

Labels = tuple[str, ...]


class Family(NamedTuple):
    """A histogram if it has bounds, a counter if its name ends in `_total`, or else a gauge."""

    name: str
    text: str
    labels: Labels
    series: Sequence[Labels]
    # One for each series. A histogram has its cumulative buckets, its count and then its sum.
    numbers: Sequence[float]
    bounds: Sequence[str] = ()


class _Blanks(Collector):
    """Some series of a family, with every number 0."""

    def __init__(self, family: Family, series: Iterable[Labels]) -> None:
        name, text, labels = family.name, family.text, family.labels
        self._metric: Metric
        if family.bounds:
            self._metric = histogram = HistogramMetricFamily(name, text, labels=labels)
            for values in series:
                histogram.add_metric(values, [(bound, 0) for bound in family.bounds], 0)
        else:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            self._metric = plain = kind(name, text, labels=labels)
            for values in series:
                plain.add_metric(values, 0)

    def collect(self) -> list[Metric]:
        return [self._metric]


class _Form(NamedTuple):
    series: Sequence[Labels]
    lines: Mapping[Labels, str]  # with %s for each number
    whole: str


def _form(family: Family, known: Mapping[Labels, str]) -> _Form:
    new = [values for values in family.series if values not in known]
    text = generate_latest(_Blanks(family, new)).decode().replace("%", "%%")
    help_, type_, *blanks, _ = text.split("\n")
    holes = [line.rpartition(" ")[0] + " %s\n" for line in blanks]
    each = len(family.bounds) + 2 if family.bounds else 1
    made = {values: "".join(holes[i * each : (i + 1) * each]) for i, values in enumerate(new)}
    lines = {values: known.get(values) or made[values] for values in family.series}
    return _Form(family.series, lines, f"{help_}\n{type_}\n" + "".join(lines.values()))


class Exposition:
    """Caches the lines of the last scrape only. One thread may use it at a time."""

    def __init__(self) -> None:
        self._forms: dict[str, _Form] = {}

    def render(self, families: Iterable[Family]) -> bytes:
        parts = []
        for family in families:
            form = self._forms.get(family.name)
            if form is None or form.series != family.series:
                form = self._forms[family.name] = _form(family, form.lines if form else {})
            parts.append((form.whole % tuple(family.numbers)).encode())
        return b"".join(parts)
