"""A scenario's results, and their Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Table = list[list[str]]  # the first row is the heading


@dataclass
class Run:
    figures: dict[str, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # any of which keeps it out of the medians
    series: dict[str, list[float]] = field(default_factory=dict)  # figures sampled over time


Runs = dict[str, list[Run]]  # by the name of the row, one for each round


class Verdict(NamedTuple):
    """One target of the native engine, for the table that ends the output."""

    what: str
    figure: str
    target: str
    result: str


@dataclass
class Report:
    title: str
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: Runs = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)

    def flags(self) -> list[str]:
        return [
            f"**FLAGGED** and not counted: {name}, round {number}: {'; '.join(run.faults)}"
            for name, runs in self.runs.items()
            for number, run in enumerate(runs, 1)
            if run.faults
        ]

    def markdown(self) -> str:
        tables = [_markdown(table) for table in self.tables if len(table) > 1]
        notes = "\n".join(f"- {note}" for note in self.flags() + self.notes)
        return "\n\n".join(filter(None, [self.title, *tables, notes])) + "\n"


def _markdown(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def clean(runs: Iterable[Run], figure: str) -> list[float]:
    return [run.figures[figure] for run in runs if not run.faults and figure in run.figures]


def percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{n}_ms": ordered[len(ordered) * n // 100] * 1000 for n in (50, 99)}


def ratios(runs: Runs, ours: str, theirs: str, figure: str) -> list[float]:
    """One row's figure over another's, in each round in which neither was flagged."""
    return [
        a.figures[figure] / b.figures[figure]
        for a, b in zip(runs[ours], runs[theirs], strict=True)
        if not a.faults and not b.faults
    ]


def spread(values: Sequence[float], style: str) -> str:
    """The median, then the least to the greatest."""
    if not values:
        return "-"
    median = format(statistics.median(values), style)
    return f"{median} ({min(values):{style}} to {max(values):{style}})" if values[1:] else median


def medians(runs: Runs, columns: dict[str, tuple[str, str]]) -> Table:
    """A row for each name. `columns` gives each figure's heading and format."""
    return [["Proxy", *(heading for heading, _ in columns.values())]] + [
        [name, *(spread(clean(own, figure), style) for figure, (_, style) in columns.items())]
        for name, own in runs.items()
    ]


def outcome(met: bool, runs: Iterable[Run]) -> str:
    if any(run.faults for run in runs):
        return "FLAGGED"
    return "met" if met else "missed"
