"""Lines and figures for people to read."""

import click


def printable(text: str) -> str:
    """With control characters spelled out, so that a peer's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    """A result."""
    click.echo(printable(line))


def note(line: str) -> None:
    """Progress, or an aside."""
    click.echo(printable(line), err=True)


def warn(line: str) -> None:
    click.echo(click.style("Warning: ", fg="yellow") + printable(line), err=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def duration(seconds: float) -> str:
    """A duration, spelled as in a configuration file."""
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{number}{unit}" for number, unit in parts if number)
