"""The hosts in the index of routes that a request's host matches."""

from stickylb.http1.request import AUTHORITY

# The bounds of the caches that are keyed by host: how many hosts they keep, and the longest, with
# its port.
MOST_REMEMBERED = 8192
LONGEST = 260


def patterns(authority: str) -> list[str] | None:
    """The empty host, the name, and each suffix of it that begins with a dot. None if `authority`
    is not a valid host."""
    if not (match := AUTHORITY.fullmatch(authority)) or match[1].endswith(".."):
        return None
    host = match[1].lower().removesuffix(".")
    labels = host[-LONGEST:].split(".")
    return ["", host, *("." + ".".join(labels[at:]) for at in range(1, len(labels)))]
