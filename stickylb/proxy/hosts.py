"""The hosts in the index of routes that a request's host matches."""

from stickylb.http1.request import AUTHORITY

# What follows from a host is remembered, for so many that are no longer than this with their ports.
MOST_REMEMBERED = 8192
LONGEST = 260


def patterns(authority: str) -> list[str] | None:
    """None if it is not the name of a host."""
    if not (match := AUTHORITY.fullmatch(authority)) or match[1].endswith(".."):
        return None
    host = match[1].lower().removesuffix(".")
    labels = host[-LONGEST:].split(".")
    return ["", host, *("." + ".".join(labels[at:]) for at in range(1, len(labels)))]
