"""What the top level, the pools and the routes say of their requests, judged together."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from stickylb.config.document import Node
from stickylb.config.machine import Files
from stickylb.settings import Headers, Pool, Route, Settings

_Level = TypeVar("_Level", Settings, Pool)


def settle(settings: Settings, root: Node, files: Files) -> Settings:
    """Check the headers and prefixes, and return the settings with the error pages read."""
    for headers, at in _headers(settings, root):
        _check_headers(headers, at["headers"])
    for number, route in enumerate(settings.routes):
        if root["routes"][number]["path"].intact:
            _check_prefix(route, root["routes"][number]["strip_prefix"])

    pages: dict[str, bytes] = {}

    def with_page(level: _Level, at: Node) -> _Level:
        if level.error_page is None:
            return level
        path = files.absolute(level.error_page)
        if path not in pages:
            pages[path] = files.page(level.error_page, at["error_page"])
        return replace(level, error_page=path)

    settings = with_page(settings, root)
    pools = {name: with_page(pool, root["pools"][name]) for name, pool in settings.pools.items()}
    return replace(settings, pools=pools, pages=pages)


def _headers(settings: Settings, root: Node) -> Iterator[tuple[Headers, Node]]:
    yield settings.headers, root
    yield from ((pool.headers, root["pools"][name]) for name, pool in settings.pools.items())
    yield from ((route.headers, root["routes"][i]) for i, route in enumerate(settings.routes))


def _check_headers(section: Headers, at: Node) -> None:
    for side, headers in ("request", section.request), ("response", section.response):
        seen: dict[str, str] = {}
        for name, value in headers.items():
            if (first := seen.setdefault(name.lower(), name)) != name:
                at[side][name].fault(f"also given as {first}; keep one")
            if (side, name.lower()) == ("request", "host") and not value:
                at[side][name].fault("every request needs a Host; give a value, or leave it out")


def _check_prefix(route: Route, at: Node) -> None:
    if isinstance(route.strip_prefix, str) and not f"{route.path}/".startswith(f"{route.prefix}/"):
        path = route.path or "/"
        at.fault(f"{route.prefix} is not the start of this route's path, {path}; change one")
