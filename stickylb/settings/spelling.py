"""What a misspelt word was meant to be."""

from collections.abc import Collection


def closest(word: str, known: Collection[str]) -> str | None:
    """Which of `known` the word is a misspelling of, if any."""
    from difflib import get_close_matches  # here, because every worker loads this module

    return next(iter(get_close_matches(word.lower(), known, n=1, cutoff=0.7)), None)


def suggest(word: str, known: Collection[str]) -> str:
    """The advice for a word that should have been one of `known`."""
    meant = closest(word, known)
    return f"did you mean {meant}?" if meant else f"choose from {', '.join(known)}"
