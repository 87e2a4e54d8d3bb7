"""The guarantees. Each check reads a history, and gives a sentence for each breach."""

import re
from collections import defaultdict

from tests.chaos.cookies import explain_cookie_moves, missing_cookies, wrong_cookies
from tests.chaos.harms import unexplained_deaths, unexplained_failures
from tests.chaos.history import BALANCERS, BY_ADDRESS, LEARNING
from tests.chaos.moves import explain_moves
from tests.chaos.slots import exceeded_caps

AGREE_WITHIN = 10.0
_ALL_ALIVE = dict.fromkeys(BALANCERS, "alive")
_POSTS = "post", "work"


def own_responses(history):
    """An answer carries the counter that a backend wrote down for that very request."""
    recorded = {delivery[1:] for delivery in history.deliveries}
    for request in history.requests:
        for stamp in request.stamps:
            said = tuple(map(stamp.get, ("backend", "client", "number", "count")))
            if said[1:3] != (request.client, request.number) or said not in recorded:
                yield f"{request} was answered with {stamp}"


def single_posts(history):
    deliveries = defaultdict(list)
    for each in history.deliveries:
        deliveries[each.client, each.number].append(f"{each.backend} at {each.time:.2f}")
    for request in history.requests:
        if request.kind in _POSTS and len(to := deliveries[request.client, request.number]) > 1:
            yield f"{request} reached {' and '.join(to)}"


def whole_bodies(history):
    for request in history.requests:
        if request.error is None and not request.intact:
            yield f"{request} ended as if whole, and fails its checksum"


def explained_moves(history):
    return explain_moves(history, [BY_ADDRESS])[1]


def kept_learned_sessions(history):
    return explain_moves(history, LEARNING)[1]


def honoured_cookies(history):
    return explain_cookie_moves(history)[1]


def secret_keys(history):
    keys = [each.given for each in history.requests if each.pool in LEARNING and each.given]
    logs = {f"the log of {name}": log.encode() for name, log in history.logs.items()}
    for place, content in (logs | history.files).items():
        yield from (f"{place} has {key}" for key in keys if key.encode() in content)


def given_keys(history):
    """Otherwise a balancer that drops keys would have no learned session to lose."""
    for request in history.requests:
        if request.pool in LEARNING and not (request.key or request.given or request.error):
            yield f"{request} was answered without one"


def timed_refusals(history):
    for request in history.requests:
        if request.error in ("429", "503") and not re.fullmatch(
            r"[1-9]\d*", request.retry_after or ""
        ):
            yield f"{request} got {request.error} with Retry-After: {request.retry_after}"


def freed_slots(history):
    return history.leftovers


def disagreement(survey):
    """None if there is none."""
    if len(set(survey.digests.values())) > 1:
        return f"routing digests differ: {survey.digests}"
    if survey.members != dict.fromkeys(BALANCERS, _ALL_ALIVE):
        return f"not all members are alive to all: {survey.members}"
    split = {client: to for client, to in survey.routes.items() if len(set(to.values())) > 1}
    return f"clients go to different backends: {split}" if split else None


def seconds_to_agree(history):
    """From the end of the last fault. None if they never did."""
    calm = max((fault.end for fault in history.faults), default=0.0)
    return next((s.time - calm for s in history.surveys if not disagreement(s)), None)


def agreement(history):
    seconds = seconds_to_agree(history)
    if seconds is None:
        yield disagreement(history.surveys[-1])
    elif seconds > AGREE_WITHIN:
        yield f"it took {seconds:.1f} s"


def service(history):
    """Otherwise a balancer that answers nobody would pass."""
    return [f"{request} failed: {request.error}" for request in history.last_round if request.error]


def clean_logs(history):
    for name, log in history.logs.items():
        if "Traceback" in log:
            yield f"{name}: {log[log.index('Traceback') :].splitlines()[0][:1000]}"


CHECKS = {
    "a client got another's response": own_responses,
    "a POST was delivered twice": single_posts,
    "a body was silently cut": whole_bodies,
    "a session moved without a cause": explained_moves,
    "a learned session was lost without a cause": kept_learned_sessions,
    "our cookie was passed over or replaced without a cause": honoured_cookies,
    "our cookie named a backend that had not served its client": wrong_cookies,
    "a newcomer got no cookie": missing_cookies,
    "a newcomer got no key": given_keys,
    "a learned key was written down": secret_keys,
    "a request failed without a cause": unexplained_failures,
    "a refusal did not say when to try again": timed_refusals,
    "a backend had more than max_requests from one balancer": exceeded_caps,
    "a request was still counted after its end": freed_slots,
    "a balancer was called dead without a cause": unexplained_deaths,
    "the balancers did not agree in time": agreement,
    "a request failed after the faults": service,
    "a log has a traceback": clean_logs,
}


def breaches(history):
    """By guarantee, for those that were broken."""
    return {title: found for title, check in CHECKS.items() if (found := list(check(history)))}
