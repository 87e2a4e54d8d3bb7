"""Seeded mutations of messages, through the same checks that the fuzzer makes."""

import random

import pytest

from stickylb.http1 import request
from stickylb.http1.syntax import Malformed, find_blank_line
from stickylb.proxy.http.heads import HeadParser
from tests.fuzz import framing
from tests.harness.stage import GET, post

PIECES = [
    *(b"\r\n", b"\n", b"\r", b" ", b"\t", b"\0", b":", b",", b";", b"0", b"1", b"%", b"\xff", b""),
    *(b"\r\nContent-Length: 1", b"\r\nTransfer-Encoding: chunked", b"\r\nConnection: close"),
    *(b"\r\nConnection: keep-alive", b"\r\nUpgrade: a", b"\r\nHost: g", b"\r\nX: 1", b"\r\nTE:"),
]


def mutations(samples, count=5000):
    rng = random.Random(1)
    for _ in range(count):
        data = rng.choice(samples)
        for _ in range(rng.randint(1, 3)):
            line_ends = [at for at, byte in enumerate(data) if byte == 13]
            at = (
                rng.choice(line_ends)
                if line_ends and rng.random() < 0.5
                else rng.randrange(len(data))
            )
            data = data[:at] + rng.choice(PIECES) + data[at + rng.choice([0, 0, 1]) :] or b"a"
        yield data


@pytest.mark.parametrize(
    ("check", "samples"),
    [
        (framing.requests, framing.REQUESTS),
        (framing.responses, framing.RESPONSES),
        (framing.chunked, framing.CHUNKS),
    ],
    ids=["requests", "responses", "chunks"],
)
def test_what_is_sent_on_is_clean_and_means_the_same(check, samples):
    for data in mutations(samples):
        check(data)


async def test_aiohttp_reads_a_head_as_we_would_whatever_came_before():
    shared, accepted = HeadParser(), 0

    def outcome(read, head):
        try:
            parsed, fields = read(head)
        except Malformed:
            return None
        return parsed, list(fields)

    def ours(head):
        return request.interpret(head, *request.split_head(head))

    for data in mutations([GET, post(0), post(12), post(None), *framing.REQUESTS], count=20_000):
        if blank := find_blank_line(data := data.lstrip(b"\r\n")):
            head = data[: blank.end()]
            expected = outcome(ours, head)
            assert outcome(shared.parse, head) == expected, head
            accepted += expected is not None
    assert accepted > 1000
