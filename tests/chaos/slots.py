"""How many requests each backend had at once, from each balancer and in each pool.

A balancer that gives a request up frees its slot, though the backend may work on. So only those
count whose whole answer reached the client. Each of them had a slot from before it arrived until
after the time that its stamp says it took.
"""

from collections import defaultdict

from tests.chaos.history import MAX_REQUESTS


def peaks(history):
    """The most at once and when that first was, by balancer, pool and backend."""
    arrivals = {delivery[1:]: delivery.time for delivery in history.deliveries}
    changes = defaultdict(list)
    for request in history.requests:
        for stamp in () if request.error or not request.intact else request.stamps:
            said = tuple(map(stamp.get, ("backend", "client", "number", "count")))
            if "took" in stamp and (arrived := arrivals.get(said)) is not None:
                key = request.balancer, request.pool, stamp["backend"]
                changes[key] += (arrived, 1), (arrived + stamp["took"], -1)
    found = {}
    for key, steps in changes.items():
        at_once, found[key] = 0, (0, 0.0)
        for time, step in sorted(steps):
            at_once += step
            if at_once > found[key][0]:
                found[key] = at_once, time
    return found


def exceeded_caps(history):
    for (balancer, pool, backend), (most, time) in peaks(history).items():
        if history.capped and most > MAX_REQUESTS:
            yield f"{backend} had {most} from {balancer} in the pool {pool} at {time:.2f}"
