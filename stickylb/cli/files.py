"""A configuration file, as the commands read it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from stickylb.cli.errors import BadFile, Mistake
from stickylb.config.engines import Engine
from stickylb.config.faults import ConfigError
from stickylb.config.loading import load, load_to_serve
from stickylb.settings import Settings
from stickylb.settings.spelling import suggest

_T = TypeVar("_T")


def read(path: Path) -> Settings:
    try:
        return load(path)
    except ConfigError as error:
        raise BadFile(error.faults) from None


def read_to_serve(path: Path) -> tuple[Settings, Engine]:
    try:
        return load_to_serve(path)
    except ConfigError as error:
        raise BadFile(error.faults) from None


def choose_pool(pools: Mapping[str, _T], name: str, where: object) -> _T:
    if name not in pools:
        raise Mistake(f"--pool: {where} has no pool {name!r}; {suggest(name, pools)}")
    return pools[name]
