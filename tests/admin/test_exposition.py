"""Lines kept from earlier scrapes say what prometheus_client would have said afresh."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from stickylb.admin.exposition import Exposition, Family

NAMES = st.sampled_from(["web-1", "web-2", "", "100%s", 'a" 0.0\n# b\\', "é\u2028\r{}"])
SCRAPES = st.lists(st.dictionaries(st.tuples(NAMES, NAMES), st.integers(0, 2**48)), min_size=1)
LABELS, BOUNDS = ("pool", "backend"), ("0.5", "+Inf")


def afresh(counts):
    counter = CounterMetricFamily("some_total", "Up to 100%.", labels=LABELS)
    histogram = HistogramMetricFamily("some_seconds", "Times.", labels=LABELS)
    for labels, count in counts.items():
        counter.add_metric(labels, count)
        histogram.add_metric(labels, [("0.5", count), ("+Inf", count + 1)], count / 7)
    return generate_latest(SimpleNamespace(collect=lambda: [counter, histogram]))


def families(counts):
    times = [number for n in counts.values() for number in (n, n + 1, n + 1, n / 7)]
    return [
        Family("some_total", "Up to 100%.", LABELS, list(counts), list(counts.values())),
        Family("some_seconds", "Times.", LABELS, list(counts), times, BOUNDS),
    ]


def lines(text):
    """With each number as a float, since 3 and 3.0 are the same to Prometheus."""
    parts = [line.rpartition(b" ") for line in text.split(b"\n")]
    return [(head, float(last) if head.startswith(b"some") else last) for head, _, last in parts]


@given(SCRAPES)
def test_series_come_go_and_change_between_scrapes(scrapes):
    exposition = Exposition()
    for counts in scrapes:
        assert lines(exposition.render(families(counts))) == lines(afresh(counts))
