"""The keys for overload that go together, and what pools inherit of them."""

import pytest

from stickylb.config import warnings
from stickylb.settings import Queue

POOL = "pools: {p: {backends: [b:80], %s}}\nroutes: [{path: /p, pool: p}]\nbackends: [a:80]\n"


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("100/s", (100, 1)),
        ("600 / M", (600, 60)),
        ("10r/s", (10, 1)),
        ("5/h", (5, 3600)),
        ("off", None),
    ],
)
def test_a_rate_is_read_as_people_write_it(load, text, rate):
    assert load(f"limits: {{client_rate: {text}}}").limits.client_rate == rate


def test_a_pool_inherits_the_queue_key_by_key(load):
    settings = load("queue: {size: 5, timeout: 2s}\n" + POOL % "queue: {size: '0'}")
    assert [each.queue for each in settings.pools.values()] == [Queue(5, 2), Queue(0, 2)]


def test_a_pool_goes_without_what_it_inherits_and_cannot_use(load):
    top = "sticky: {hold: 1m, max_load: 1.25}\nhealth: {path: /, expect: ok}\n"
    pool = load(top + POOL % "sticky: {hold: off}, health: {method: head}").pools["p"]
    assert (pool.sticky.max_load, pool.health.expect, pool.health.method) == (None, None, "HEAD")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sticky: {max_load: 1.25}", "needs sticky.hold"),
        ("sticky: {hold: 1m, max_load: 1}", "above 1"),
        ("sticky: {by: cookie, hold: 1m, max_load: 2}", "`by: cookie` has none"),
        ("health: {expect: ok}", "needs health.path"),
        ("health: {path: /, method: HEAD, expect: ok}", "a HEAD has no body"),
        ("health: {path: /, method: POST}", "unknown value"),
        ("limits: {client_rate: 100}", "such as 100/s"),
        ("backends: [{address: a:80, max_requests: 0}]", "or off"),
    ],
)
def test_a_fault_says_how_to_mend_it(faults, text, words):
    (fault,) = faults(text)
    assert words in str(fault)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("backends: [{address: a:80, backup: yes}]", "every backend is a backup"),
        ("backends: [unix:/a]\nhealth: {port: 81}", "a unix socket has no port"),
        ("limits: {connections: 10, client_connections: 10}", "can still take every connection"),
        (
            "listen: {address: 81, tcp: default}\nbackends: [{address: a:80, max_requests: 1}]",
            "does not count TCP connections",
        ),
    ],
)
def test_a_setting_with_no_effect_is_doubted(load, text, words):
    (warning,) = warnings.about(load(text))
    assert words in warning
