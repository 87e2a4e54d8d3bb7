"""Judging requests with our cookie. Each names its own home, so each is judged by itself.

The causes are those of moves.py, but a cookie needs no hold, so a partition that it begins in
excuses nothing. It does need its balancer to know the backend, which gives two more causes:

  forgotten  its home was out of the files, and its balancer then started with no peer to ask.
  unheard    its home had just joined, and its balancer was starting or cut off.
"""

from collections import Counter, defaultdict

from stickylb.routing.router import token
from tests.chaos.history import BACKENDS, BY_OUR_COOKIE
from tests.chaos.moves import Causes, passes

NAMED = {f"{token(BY_OUR_COOKIE, name):016x}": name for name in BACKENDS}


def _delivered(history):
    """Each request in the pool, with its deliveries."""
    deliveries = defaultdict(list)
    for each in history.deliveries:
        deliveries[each.client, each.number].append(each)
    for request in history.requests:
        if request.pool == BY_OUR_COOKIE:
            yield request, deliveries[request.client, request.number]


def wrong_cookies(history):
    for request, deliveries in _delivered(history):
        if request.given and NAMED.get(request.given) not in {d.backend for d in deliveries}:
            yield f"{request} was given a cookie for {NAMED.get(request.given, request.given)}"


def missing_cookies(history):
    for request, deliveries in _delivered(history):
        if deliveries and not (request.key or request.given or request.error):
            yield f"{request} was answered without one"


def explain_cookie_moves(history):
    """A count by cause of the requests that went elsewhere, and a sentence for each without one."""
    causes, moves, unexplained = Causes(history), Counter(), []
    for request, deliveries in _delivered(history):
        home = NAMED.get(request.key)
        if home and (strays := [each for each in deliveries if each.backend != home]):
            stray = min(strays)
            cause = _cause(history, causes, home, request, stray.time)
            replaced = request.given not in (None, request.key)
            if replaced and passes(cause) and request.kind != "websocket":
                cause = None
            moves[cause or "none"] += 1
            if cause is None:
                reached = f"reached {stray.backend} at {stray.time:.2f}"
                fate = f"named {home}{', and was replaced' * replaced}"
                unexplained.append(f"{request} {reached}, but its cookie {fate}")
    return moves, unexplained


def _cause(history, causes, home, request, delivered):
    start, blackout = request.began, history.blackout
    if any(causes.of_forgetting(home, request.balancer, start, delivered)):
        return "forgotten"
    if blackout and blackout.start < start and any(b > start for _, b in causes.unlisted(home)):
        return "forgotten"
    if causes.has_not_heard_of(home, request.balancer, start, delivered):
        return "unheard"
    return causes.of_leaving(home, request, delivered)
