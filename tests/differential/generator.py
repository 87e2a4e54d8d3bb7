"""Every message that is sent: each quirk alone, and then seeded mutations and combinations."""

import random

from tests.differential import request_quirks, response_quirks
from tests.differential.messages import chunk_line, headers, request, response, trailers

# LF is left out because it could end a head early, which would change what the message means.
BYTES = b'\x00\x01\x08\t\x0b\x0c\r\x1f "#%(,/:;=?@[\\{\x7f\x80\x85\xa0\xff'

# Each gives a text, and a way to make a quirk of it once a byte has been put in.
_SHARED_SPOTS = {
    "a name": (b"X-Ab", lambda text: headers(text + b": c")),
    "a value": (b"ab", lambda text: headers(b"X-A: " + text)),
    "an extension": (b"a=b", lambda text: chunk_line(b"b;" + text + b"\r\n")),
    "a trailer's value": (b"ab", lambda text: trailers(b"X-Trailer: " + text)),
}
REQUEST_SPOTS = _SHARED_SPOTS | {
    "the method": (b"POST", lambda text: {"method": text}),
    "the path": (b"ab", lambda text: {"target": b"/" + text}),
    "the query": (b"a=b", lambda text: {"target": b"/a?" + text}),
    "Host": (b"app", lambda text: {"host": (b"Host: " + text + b".test",)}),
}
RESPONSE_SPOTS = _SHARED_SPOTS | {"the reason": (b"OK", lambda text: {"reason": text})}


def mutations(rng, spots, each):
    for spot, (text, make) in spots.items():
        for byte in rng.sample(BYTES, each):
            at = rng.randrange(len(text) + 1)
            yield {f"{byte:#04x} in {spot}": make(text[:at] + bytes([byte]) + text[at:])}


def combinations(rng, firsts, others, count):
    """Each is one of `firsts`, with up to three of `others` that replace other parts."""
    by_parts = {}
    for name, quirk in others.items():
        by_parts.setdefault(tuple(sorted(quirk)), []).append(name)
    for first in rng.sample(list(firsts), count):
        chosen = {first: firsts[first]}
        for _ in range(rng.randint(1, 3)):
            taken = {part for quirk in chosen.values() for part in quirk}
            # Choosing the parts first keeps the many quirks of headers from crowding out the rest.
            free = [names for parts, names in by_parts.items() if taken.isdisjoint(parts)]
            name = rng.choice(rng.choice(free))
            chosen[name] = others[name]
        yield chosen


def _messages(make, quirks, spots):
    def message(chosen):
        parts = {part: value for quirk in chosen.values() for part, value in quirk.items()}
        ambiguous = any(name in quirks.AMBIGUOUS for name in chosen)
        return make(tuple(chosen), ambiguous=ambiguous, **parts)

    tables = quirks.SLOPPY, quirks.ODD, quirks.AMBIGUOUS
    sets = [
        *({name: quirk} for table in tables for name, quirk in table.items()),
        *mutations(random.Random(1), spots, each=8),
        *combinations(random.Random(2), quirks.SLOPPY, quirks.SLOPPY, count=60),
        # A parser's path for sloppy messages must be as wary as its path for clean ones.
        *combinations(random.Random(3), quirks.AMBIGUOUS, quirks.SLOPPY, count=25),
    ]
    return [message(chosen) for chosen in sets]


def messages():
    return [
        *_messages(request, request_quirks, REQUEST_SPOTS),
        *_messages(response, response_quirks, RESPONSE_SPOTS),
    ]
