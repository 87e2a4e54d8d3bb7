"""Headings and tables: coloured and fitted on a terminal, and one plain line a row in a pipe."""

import sys
from collections.abc import Collection, Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stickylb.cli.text import duration, printable
from stickylb.settings import Placement, Sticky

Cell = str | Text
_UNLIMITED = 1_000_000  # columns


def styled(text: str, style: str) -> Text:
    return Text(printable(text), style)


def paragraph(*parts: Cell) -> None:
    _print(Text.assemble(*map(_text, parts)))


def pool_heading(name: str, ring: Placement, sticky: Sticky, *more: str) -> None:
    facts = ["not sticky" if sticky.by == "none" else f"sticky by {sticky.by}"]
    facts += ["learned from the backends"] * sticky.learn
    if sticky.hold and sticky.by not in ("cookie", "none"):
        facts.append(f"held for {duration(sticky.hold)}")
    if sticky.chooses and sticky.placement != "random":
        facts.append(f"placed by {sticky.placement}")
    if ring.layout == "nginx":
        facts.append("nginx's layout")
    paragraph(styled(f"Pool {name}", "bold"), ": ", ", ".join((*facts, *more)))


def table(
    heads: Sequence[str], rows: Iterable[Sequence[Cell]], right: Collection[str] = ()
) -> None:
    """The columns named in `right` hold figures. Nothing is ever cut off."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for head in heads:
        figures = head in right
        grid.add_column(
            head, justify="right" if figures else "left", no_wrap=figures, overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(_text, row))
    _print(grid)


def _text(cell: Cell) -> Text:
    return styled(cell, "") if isinstance(cell, str) else cell


def _print(content: Text | Table) -> None:
    terminal = sys.stdout.isatty()
    console = Console(force_terminal=terminal, width=None if terminal else _UNLIMITED)
    with console.capture() as capture:
        console.print(content)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))
