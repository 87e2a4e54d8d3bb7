"""The two engines do the same with generated messages.

They send the same bytes to the same backend and to the client, and they log and tell control the
same. For more messages, give more seeds:

    STICKYLB_SEEDS=1-100 pytest tests/differential/test_engines.py
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, repeat

import pytest

from stickylb.holds.hold import RETURNED, Hold
from stickylb.holds.visits import Seen
from stickylb.routing.layout import learned_key, text_key
from stickylb.routing.router import token
from stickylb.settings import (
    Computed,
    Cookie,
    Headers,
    Limits,
    Listener,
    Placement,
    Route,
    Sticky,
    Timeouts,
)
from tests.differential import samples
from tests.differential.player import Outcome, Player
from tests.harness import native
from tests.harness.stage import Stage
from tests.harness.workers import ENGINES, Worker

_FIRST, _, _LAST = os.environ.get("STICKYLB_SEEDS", "0").partition("-")
SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)
# Only one engine has HTTP/2, so neither is to accept it here.
HTTP1 = Listener("127.0.0.1", 0, http2=False)
UNHURRIED = Timeouts(connect=60, request_head=60)
SOURCES = "client", "scheme", "host", "port", "request_id", "backend", "forwarded"
COMPUTED = {f"X-{source.title().replace('_', '-')}": Computed(source) for source in SOURCES}
OFFICE = ("127.20.0.0/16",)
ROUTES = (
    Route("default", path="/admin/health", allow=()),
    Route("default", path="/admin", allow=OFFICE),
    Route("default", host="inner.test", allow=OFFICE),
    Route("other", path="/app/secrets", strip_prefix="/app", allow=OFFICE),
    Route("other", path="/app", strip_prefix=True),
    Route("default", path="/v2", strip_prefix=True, headers=Headers({"Host": "backend.test"})),
    Route("other", host="*.wild.test", path="/file", allow=OFFICE),
    Route("other", host="*.wild.test"),
)


class Pair:
    """A worker of each engine, with the same settings."""

    def __init__(self, players):
        self.players = players

    def start(self, pools=("default",), backends=1, layout="stickylb", listener=HTTP1, **settings):
        for player in self.players:
            player.stage.placement = Placement(vnodes=50, layout=layout)
            player.stage.start(
                pools={name: player.origins(backends) for name in pools},
                listeners=(listener,),
                timeouts=UNHURRIED,
                trusted_proxies=samples.TRUSTED,
                **settings,
            )
        return self

    def hold(self, keys):
        """Each is held in turn on A, on B, and on a backend that has gone."""
        for player in self.players:
            for at, key in enumerate(keys):
                hold = Hold(key, token("default", "ABZ"[at % 3]), 1e12, 0, 0, RETURNED)
                player.stage.tables["default"].add(hold)

    def agreed(self, exchanges):
        """The outcomes, which must be the same from both."""
        pythons, natives = self._both(lambda player: player.outcomes(exchanges))
        trials = zip(exchanges, pythons, natives, strict=True)
        faults = [
            _describe(exchange, one, other) for exchange, one, other in trials if one != other
        ]
        if faults:
            pytest.fail("\n".join([f"{len(faults)} of {len(exchanges)} differ:", *faults]), False)
        return pythons

    def agreed_visits(self):
        pythons, natives = self._both(Player.visits)
        assert pythons == natives
        return pythons

    def _both(self, work):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(work, self.players))


def _describe(exchange, python, native):
    lines = [repr(exchange)]
    for part, one, other in zip(Outcome._fields, python, native, strict=True):
        if part == "log":
            one, other = _fields_apart(one, other), _fields_apart(other, one)
        if one != other:
            lines += [f"    {part}, aiohttp: {one!r}", f"    {part}, native:  {other!r}"]
    return "\n".join(lines)


def _fields_apart(log, others):
    lines = zip(log, chain(others, repeat({})), strict=False)
    return [dict(line.items() - other.items()) for line, other in lines]


def logged(outcomes, field):
    """Each test checks by this that its messages have reached what they are meant for."""
    return {line.get(field) for outcome in outcomes for line in outcome.log}


@pytest.fixture(scope="module")
def spare_workers():
    native.program()
    spare = {engine: [] for engine in ENGINES}
    yield spare
    for workers in spare.values():
        for worker in workers:
            worker.close()


@pytest.fixture
def pair(spare_workers):
    """Workers that a test has left in any disorder serve no other."""
    with ExitStack() as stack:
        workers = [
            spare.pop() if spare else Worker(ENGINES[engine])
            for engine, spare in spare_workers.items()
        ]
        for worker in workers:
            stack.enter_context(closing(worker))
        players = [Player(Stage(worker)) for worker in workers]
        yield Pair(players)
        for player in players:
            player.close()
        stack.pop_all()
    for spare, worker in zip(spare_workers.values(), workers, strict=True):
        spare.append(worker)


@pytest.fixture(params=SEEDS)
def rng(request):
    return random.Random(request.node.name)


@pytest.mark.parametrize(
    ("sample", "count", "statuses"),
    [
        (samples.request_framing, 300, {200, 400}),
        (samples.response_framing, 300, {200, 502}),
        (samples.chunked_body, 150, {200, 400}),
        (samples.kept_connection, 100, {200, 204, 304}),
        (samples.large_head, 60, {200, 431, 502}),
    ],
    ids=["requests", "responses", "chunks", "keep-alive", "limits"],
)
def test_messages_are_framed_alike(pair, sample, count, statuses, rng):
    outcomes = pair.start(limits=Limits(head=1024)).agreed([sample(rng) for _ in range(count)])
    assert logged(outcomes, "status") >= statuses


@pytest.mark.parametrize("named_in", ["x-forwarded-for", "forwarded", "cf-connecting-ip"])
def test_the_same_claims_are_believed(pair, named_in, rng):
    edits = rng.choice([{}, {"X-Set": "ours"}, {"X-Forwarded-For": None, "X-Forwarded-Host": "a"}])
    pair.start(
        backends=4,
        client_ip_header=named_in,
        request_id=True,
        headers=Headers(COMPUTED | edits, COMPUTED | {"X-Set": "ours", "Server": None}),
        sticky=Sticky(rng.choice(["ip", "header:x-user", "header:x-forwarded-user"])),
    )
    outcomes = pair.agreed([samples.claims(rng) for _ in range(80)])
    assert logged(outcomes, "client") > {samples.PROXY, samples.STRANGER}


def test_proxy_headers_are_read_alike(pair, rng):
    listener = Listener("127.0.0.1", 0, proxy_protocol=True, http2=False)
    pair.start(backends=4, listener=listener, headers=Headers(COMPUTED))
    outcomes = pair.agreed([samples.proxy_header(rng) for _ in range(150)])
    assert len(logged(outcomes, "client")) > 10
    assert not all(outcome.to_client for outcome in outcomes)


@pytest.mark.parametrize("layout", ["stickylb", "nginx"])
@pytest.mark.parametrize(
    "by", ["ip", "header:id", "cookie:id", "query:id", "arg:id", "path:/rooms/{key}"]
)
def test_a_key_leads_to_the_same_backend_and_the_same_visit(pair, by, layout, rng):
    prefixes = {
        "ipv4_prefix": rng.choice([32, 25, 24]),
        "ipv6_prefix": rng.choice([128, 112, 64, 33]),
    }
    pair.start(backends=6, layout=layout, sticky=Sticky(by, hold=600, **prefixes))
    pair.hold([text_key(key, layout).session for key in samples.HELD_KEYS])
    outcomes = pair.agreed([samples.keyed(rng) for _ in range(40)])
    assert len(logged(outcomes, "backend")) > 1
    assert pair.agreed_visits()


@pytest.mark.parametrize("by", ["cookie:id", "header:mcp-session-id"])
def test_the_same_keys_are_learned_and_ended(pair, by, rng):
    pair.start(backends=4, sticky=Sticky(by, hold=600, learn=True).placing("ip"))
    # Each exchange has a key of its own, so that each visit shows which exchange it came from.
    keys = [f"key-{number}" for number in range(100)]
    pair.hold([learned_key(key) for key in keys[:90]])
    outcomes = pair.agreed([samples.learned(rng, key.encode()) for key in keys])
    assert logged(outcomes, "chosen_by") >= {"hold", "ring"}
    assert Seen.ISSUED in {seen for _, _, seen in pair.agreed_visits()}


@pytest.mark.parametrize(
    "cookie",
    [
        Cookie(place="ip", secure=False),
        Cookie("lb", "ip", max_age=86400, domain="app.test", same_site="strict", secure=True),
        Cookie(place="ip", max_age=86400, path="/app", same_site="none", http_only=False),
        Cookie("lb", "ip"),
    ],
    ids=["lax", "strict", "none", "auto"],
)
def test_our_cookie_is_read_set_and_withheld_alike(pair, cookie, rng):
    pair.start(backends=4, sticky=Sticky("cookie", cookie))
    name, tokens = (
        cookie.name_in("default").encode(),
        [b"%016x" % token("default", x) for x in "ABZ"],
    )
    outcomes = pair.agreed([samples.own_cookie(rng, name, tokens) for _ in range(100)])
    assert logged(outcomes, "chosen_by") >= {"cookie", "ring"}
    assert {b"; SameSite=" in outcome.to_client for outcome in outcomes} == {True, False}


def test_requests_are_routed_guarded_and_stripped_alike(pair, rng):
    pair.start(pools=("default", "other"), routes=ROUTES)
    outcomes = pair.agreed([samples.routed(rng) for _ in range(400)])
    assert logged(outcomes, "status") >= {302, 403}
    assert logged(outcomes, "pool") >= {"default", "other"}
    assert len(logged(outcomes, "guard")) > 3
