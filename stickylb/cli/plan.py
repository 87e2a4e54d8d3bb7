"""`stickylb plan`: gathering what is, and showing what would move."""

import json
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import click

from stickylb.cli import files, replies, tables, text
from stickylb.cli.client import Client
from stickylb.cli.errors import Failure, Mistake
from stickylb.cli.tables import styled
from stickylb.cluster import union
from stickylb.cluster.records import Field
from stickylb.routing import plan
from stickylb.routing.plan import Plan, Present, Sessions
from stickylb.routing.view import Standing, View
from stickylb.settings import Backend, Settings

_MOST_FLOWS = 20  # in the table; the JSON has them all
_Wanted = dict[Field, str | float | bool]


def show(
    new_path: Path | None,
    source: Path | str,
    pool: str,
    without: Collection[str],
    max_moved: float | None,
    as_json: bool,
) -> None:
    """`source` is the present file, or an admin listener's URL."""
    new = None if new_path is None else files.read(new_path)
    old = files.read(source) if isinstance(source, Path) else None
    pools = _written(old) if old else _live(str(source))
    present = files.choose_pool(pools, pool, source if old else "the cluster")
    wanted = files.choose_pool(new.pools, pool, new_path) if new else None
    if old and not present.view.backends:
        raise Mistake(f"pool {pool} has only `dns` entries, which are not looked up; use --admin")
    try:
        result = plan.plan(pool, present, wanted, without)
    except ValueError as error:
        raise Mistake(f"--without: {error}") from None

    others = _other_pools(pools, new, pool) if new else []
    unseen = _unseen(old, new, pool) if old else ()
    warnings = [*result.warnings, *unseen]
    if old and new_path and not without and new_path.samefile(source):
        warnings.append(f"{new_path} is compared with itself; give the old file as -c, or --admin")
    result = result._replace(warnings=list(dict.fromkeys(warnings)))
    if as_json:
        click.echo(json.dumps(_as_json(pool, result, others), indent=2))
    else:
        _print(pool, result, others)
    for warning in result.warnings:
        text.warn(warning)
    if max_moved is not None and result.moved > max_moved:
        raise Failure(f"{result.moved:.2%} of clients move; --max-moved is {max_moved * 100:g}%")


def _written(settings: Settings) -> dict[str, Present]:
    return {name: Present(plan.as_written(pool)) for name, pool in settings.pools.items()}


def _live(url: str) -> dict[str, Present]:
    with Client(url) as client:
        status = client.status()
    if not status.ready:
        raise Failure(f"{status.node} is starting or stopping; ask again, or ask another balancer")
    return {name: _present(pool) for name, pool in status.pools.items()}


def _present(pool: replies.Pool) -> Present:
    standings = {
        each.name: Standing(
            Backend(each.name, each.address, each.weight, each.draining, source=each.source),
            each.state,
            each.leaving,
        )
        for each in pool.backends
    }
    backends: list[replies.Backend | replies.Absent] = [*pool.backends, *pool.absent]
    overrides: dict[str, plan.Override] = {
        each.name: partial(union.overridden, each.name, wanted=cast(_Wanted, each.overrides))
        for each in backends
        if each.overrides
    }
    held = None if pool.sessions is None else {each.name: each.sessions for each in pool.backends}
    return Present(View(pool.ring, pool.sticky, standings), overrides, held)


def _other_pools(pools: dict[str, Present], new: Settings, chosen: str) -> list[str]:
    return [
        name
        for name in sorted({*pools, *new.pools} - {chosen})
        if name not in pools or name not in new.pools or plan.changes(pools[name], new.pools[name])
    ]


def _unseen(old: Settings, new: Settings | None, pool: str) -> Iterator[str]:
    for entry in old.pools[pool].discoveries:
        yield f"dns {entry.dns} is not looked up, so its backends are not counted"
    if new and new.routes != old.routes:
        yield "`routes` changes, and requests that go to another pool are not counted"
    if new and new.trusted_proxies != old.trusted_proxies:
        yield "`trusted_proxies` changes, and clients that get another address are not counted"


def _names(result: Plan) -> list[str]:
    return sorted({*result.moves.before, *result.moves.after})


def _flows(result: Plan) -> list[tuple[tuple[str, str], float]]:
    return sorted(result.moves.flows.items(), key=lambda flow: (-flow[1], flow[0]))


def _as_json(pool: str, result: Plan, others: list[str]) -> dict[str, object]:
    before, after, sessions = result.moves.before, result.moves.after, result.sessions
    return {
        "pool": pool,
        "moved_share": result.moved,
        "least_share": result.least,
        "exact": result.exact,
        "backends": [
            {"name": name, "before": before.get(name, 0.0), "after": after.get(name, 0.0)}
            for name in _names(result)
        ],
        "flows": [{"from": a, "to": b, "share": share} for (a, b), share in _flows(result)],
        "sessions": sessions
        and sessions._asdict()
        | {
            "moved": sessions.held and round(sessions.held * sessions.moved_share),
            "kept": sessions.held and round(sessions.held * sessions.kept_share),
        },
        "warnings": result.warnings,
        "other_pools_changed": others,
    }


def _print(pool: str, result: Plan, others: list[str]) -> None:
    moved, least = text.percent(result.moved), text.percent(result.least)
    headline = f"{moved} of clients move" if result.moved else "no client moves"
    if not result.exact:
        headline = f"about {headline} (an expectation, as their keys change)"
    tables.paragraph(styled(f"Pool {pool}: {headline}", "bold"))
    if result.moved:
        tables.paragraph(f"The least that any scheme could move is {least}.")
    if result.sessions and (result.moved or result.sessions.moved_share):
        for sentence in _about(result.sessions):
            tables.paragraph(sentence)

    text.say()
    shares = result.moves.before, result.moves.after
    rows = [
        (name, *(text.percent(side[name]) if name in side else "-" for side in shares))
        for name in _names(result)
    ]
    tables.table(("BACKEND", "BEFORE", "AFTER"), rows, ("BEFORE", "AFTER"))
    if flows := _flows(result):
        text.say()
        rows = [(*pair, text.percent(share)) for pair, share in flows[:_MOST_FLOWS]]
        tables.table(("FROM", "TO", "CLIENTS"), rows, ("CLIENTS",))
        if rest := flows[_MOST_FLOWS:]:
            share = text.percent(sum(share for _, share in rest))
            tables.paragraph(f"and {share} in {text.count(len(rest), 'smaller flow')}; see --json")
    if others:
        text.say()
        tables.paragraph(f"Other pools change too: {', '.join(others)}. Plan each with --pool.")


def _about(sessions: Sessions) -> Iterator[str]:
    def amount(share: float) -> str:
        return f"{round(sessions.held * share):,}" if sessions.held else text.percent(share)

    among = (
        f"Of {text.count(sessions.held, 'held session')}" if sessions.held else "Of live sessions"
    )
    if sessions.held == 0:
        yield "No session is held now."
    elif sessions.pinned_by is None:
        moving = amount(sessions.moved_share)
        yield f"{among}, about {moving} move: no hold or cookie outlasts this change."
    else:
        moving = amount(sessions.moved_share) if sessions.moved_share else "none"
        kept = f"; {sessions.pinned_by}s keep about {amount(sessions.kept_share)} from moving"
        yield f"{among}, {moving} move{kept if sessions.kept_share else ''}."
    for name in sessions.lingering:
        yield f"{name} leaves the file, and keeps its sessions until they are idle."
