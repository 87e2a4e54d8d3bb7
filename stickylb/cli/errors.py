"""How a command fails: a message on stderr, and an exit status."""

from typing import IO, Any

import click

from stickylb.cli.text import printable


class Failure(click.ClickException):
    """A failure at run time."""

    def format_message(self) -> str:
        return printable(self.message)


class Mistake(Failure):
    """A mistake in what the user typed or wrote."""

    exit_code = 2


class BadFile(Mistake):
    """Each fault stands on a line of its own, as FILE:LINE, which editors can follow."""

    def __init__(self, faults: list[str], outcome: str = "") -> None:
        super().__init__(outcome)
        self._faults = faults

    def after(self, outcome: str) -> "BadFile":
        return BadFile(self._faults, outcome)

    def show(self, file: IO[Any] | None = None) -> None:
        for fault in self._faults:
            click.echo(printable(fault), file, err=True)
        if self.message:
            super().show(file)
