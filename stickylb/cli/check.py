"""`stickylb check`: a file's faults, or each backend's share."""

from pathlib import Path

from stickylb.cli import files, tables, text
from stickylb.routing import moves, plan
from stickylb.settings import Pool


def check(path: Path) -> None:
    settings = files.read(path)
    text.say(f"{path} is valid")
    for name, pool in settings.pools.items():
        text.say()
        _show(name, pool)


def _show(name: str, pool: Pool) -> None:
    tables.pool_heading(name, pool.ring, pool.sticky)
    shares = moves.shares(plan.router(name, plan.as_written(pool)))
    rows = [
        (
            backend.name,
            backend.address,
            f"{backend.weight:g}",
            text.percent(shares.get(backend.name, 0)),
            tables.styled("draining" * backend.draining, "yellow"),
        )
        for backend in pool.backends
    ]
    if rows:
        tables.table(("BACKEND", "ADDRESS", "WEIGHT", "SHARE", ""), rows, ("WEIGHT", "SHARE"))
    for entry in pool.discoveries:
        tables.paragraph(f"dns {entry.dns} is not looked up, so its backends are not counted")
    if pool.backends and not pool.discoveries and all(each.draining for each in pool.backends):
        text.warn(f"every backend of pool {name} is draining, so all get clients all the same")
