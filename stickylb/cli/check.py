"""`stickylb check`: a file's faults, or each backend's share."""

from collections.abc import Sequence
from pathlib import Path

from stickylb.cli import files, tables, text
from stickylb.config import reach, warnings
from stickylb.control.compiler import certificates
from stickylb.routing import moves, plan
from stickylb.routing.covering import Match, covering, match_of
from stickylb.settings import Listener, Pool, Route
from stickylb.validity import Validity


def check(path: Path) -> None:
    settings, engine = files.read_to_serve(path)
    text.say(f"{path} is valid")
    for name, pool in settings.pools.items():
        text.say()
        _show(name, pool, [each for each in settings.listeners if each.tcp == name])
    _warn_of_hidden(settings.routes)
    for doubt in filter(None, (engine.warning, *warnings.about(settings))):
        text.warn(doubt)
    for pair, loaded in certificates.load(settings).items():
        if (validity := Validity.of(loaded.chain)) and (warning := validity.warning(pair.cert)):
            text.warn(warning)


def _show(name: str, pool: Pool, tcp: Sequence[Listener]) -> None:
    tables.pool_heading(name, pool.ring, pool.sticky, *_about_tcp(pool, tcp))
    shares = moves.shares(plan.router(name, plan.as_written(pool)))
    rows = [
        (
            backend.name,
            backend.address,
            f"{backend.weight:g}",
            text.percent(shares.get(backend.name, 0)),
            tables.styled("draining", "yellow")
            if backend.draining
            else " ".join(key for key in ("send_proxy", "http2") if getattr(backend, key)),
        )
        for backend in pool.backends
    ]
    if rows:
        tables.table(("BACKEND", "ADDRESS", "WEIGHT", "SHARE", ""), rows, ("WEIGHT", "SHARE"))
    for entry in pool.discoveries:
        tables.paragraph(plan.not_looked_up(entry))
    if pool.backends and not pool.discoveries and all(each.draining for each in pool.backends):
        text.warn(f"every backend of pool {name} is draining, so all get clients all the same")


def _about_tcp(pool: Pool, listeners: Sequence[Listener]) -> list[str]:
    if not listeners:
        return []
    where = " and ".join(f"{each}{' (TLS)' * bool(each.certificates)}" for each in listeners)
    # The heading has just named a key, which these connections cannot carry.
    how = "" if pool.sticky.by in reach.TCP_STICKY_BY else " by the client's address"
    return [f"TCP from {where}{how}"]


def _warn_of_hidden(routes: Sequence[Route]) -> None:
    firsts: dict[Match, int] = {}
    for index, route in enumerate(routes):
        firsts.setdefault(match_of(route), index)
        first = min(firsts.get(wider, index) for wider in covering(route))
        if first < index:
            text.warn(f"routes[{index}] never serves, as routes[{first}] matches first; move it up")
