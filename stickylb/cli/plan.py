"""`stickylb plan`: reading the present state from a file or a cluster, and checking the change."""

import json
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import click

from stickylb.cli import files, plan_output, replies, text
from stickylb.cli.client import Client
from stickylb.cli.errors import Failure, Mistake
from stickylb.cluster import union
from stickylb.cluster.records import Field
from stickylb.routing import plan
from stickylb.routing.plan import Present
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Settings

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
    warnings = [*result.warnings, *(_not_counted(old, new, pool) if old else ())]
    if old and new_path and not without and new_path.samefile(source):
        warnings.append(f"{new_path} is compared with itself; give the old file as -c, or --admin")
    result = result._replace(warnings=list(dict.fromkeys(warnings)))
    if as_json:
        click.echo(json.dumps(plan_output.as_json(pool, result, others), indent=2))
    else:
        plan_output.show(pool, result, others)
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
        reason = status.unready or "it is starting or stopping"  # the first release gives none
        raise Failure(f"{status.node} is not ready: {reason}; ask again, or ask another balancer")
    return {name: _present(pool) for name, pool in status.pools.items()}


def _present(pool: replies.Pool) -> Present:
    backend_views = {
        each.name: BackendView(
            Backend(
                each.name,
                each.address,
                each.weight,
                each.draining,
                source=each.source,
                backup=each.backup,
            ),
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
    sticky = pool.sticky.placing(pool.sticky.placement)  # in the form that a file gives
    return Present(View(pool.ring, sticky, backend_views), overrides, held)


def _other_pools(pools: dict[str, Present], new: Settings, chosen: str) -> list[str]:
    return [
        name
        for name in sorted({*pools, *new.pools} - {chosen})
        if name not in pools or name not in new.pools or plan.changes(pools[name], new.pools[name])
    ]


def _not_counted(old: Settings, new: Settings | None, pool: str) -> Iterator[str]:
    yield from map(plan.not_looked_up, old.pools[pool].discoveries)
    if new and new.routes != old.routes:
        yield "`routes` changes, and requests that go to another pool are not counted"
    if new and new.trusted_proxies != old.trusted_proxies:
        yield "`trusted_proxies` changes, and clients that get another address are not counted"
