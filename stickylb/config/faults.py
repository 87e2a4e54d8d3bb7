"""How a bad file is reported."""

from collections.abc import Collection
from difflib import get_close_matches


class ConfigError(Exception):
    """All that is wrong with a file. Each fault is one line: `FILE:LINE: KEY: what to mend`."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(self.faults)


def closest(word: str, known: Collection[str]) -> str | None:
    """Which of `known` the word is a misspelling of, if any."""
    return next(iter(get_close_matches(word.lower(), known, n=1, cutoff=0.7)), None)


def suggest(word: str, known: Collection[str]) -> str:
    """The mend for a word that should have been one of `known`."""
    meant = closest(word, known)
    return f"did you mean {meant}?" if meant else f"choose from {', '.join(known)}"
