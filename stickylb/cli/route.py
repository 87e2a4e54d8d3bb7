"""`stickylb route`: where clients go, and why."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click
import msgspec

from stickylb.cli import text
from stickylb.cli.client import Client
from stickylb.cli.errors import Mistake
from stickylb.cli.replies import Route

if TYPE_CHECKING:
    from stickylb.routing.explain import Meaning

_LONGEST_KEY = 2000  # bytes; percent-encoded, it still fits in a request line


def by_file(
    keys: Iterable[str], path: Path, pool: str, meaning: "Meaning | None", as_json: bool
) -> None:
    from stickylb.cli import files
    from stickylb.routing import plan
    from stickylb.routing.explain import explain

    written = files.choose_pool(files.read(path).pools, pool, path)
    for entry in written.discoveries:
        text.warn(f"{plan.not_looked_up(entry)}; use --admin")
    router = plan.router(pool, plan.as_written(written))

    def answer(key: str) -> Route:
        try:
            return Route(*explain(router, key, meaning))
        except ValueError as error:
            raise Mistake(str(error)) from None

    _answer_all(keys, answer, as_json)


def by_balancer(
    keys: Iterable[str], url: str, pool: str, meaning: "Meaning | None", as_json: bool
) -> None:
    def answer(key: str) -> Route:
        query = {"key": key, "pool": pool} | ({"as": meaning} if meaning else {})
        return client.ask(Route, "GET", f"/api/route?{urlencode(query)}")

    with Client(url) as client:
        _answer_all(keys, answer, as_json)


def _answer_all(keys: Iterable[str], answer: Callable[[str], Route], as_json: bool) -> None:
    status = 0
    for key in _with_stdin(keys):
        try:
            route = answer(_checked(key))
        except Mistake as mistake:
            mistake.show()
            status = mistake.exit_code
            continue
        if as_json:
            click.echo(json.dumps(msgspec.structs.asdict(route)))
        else:
            text.say(f"{key} -> {route.backend or 'none'}: {route.reason}")
    raise SystemExit(status)


def _with_stdin(keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        if key == "-":
            lines = click.open_file("-", encoding="utf-8-sig", errors="surrogateescape")
            yield from filter(None, map(str.strip, lines))
        else:
            yield key


def _checked(key: str) -> str:
    try:
        if len(key.encode()) > _LONGEST_KEY:
            raise Mistake(f"{key[:40]!r}... is longer than {_LONGEST_KEY} bytes")
    except UnicodeEncodeError:
        raise Mistake(f"{key[:40]!r} is not UTF-8") from None
    return key
