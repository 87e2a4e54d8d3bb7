"""From a file to `Settings`, or to all of its faults at once.

A value with a fault is dropped from the tree, and the rest is judged without it. A rule about
something absent first asks whether that place is `intact`, so that one mistake is one fault.
"""

import os
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path

from msgspec.structs import replace
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from stickylb.config import document, engines, listeners, models, policies, pools, schema
from stickylb.config.document import Node
from stickylb.config.engines import Engine
from stickylb.config.machine import Files, cpus
from stickylb.settings import Settings


def load(path: str | Path, environ: Mapping[str, str] = os.environ) -> Settings:
    """Raises ConfigError for a bad file. Opens no socket, resolves no name, writes nothing."""
    return _settings(document.read(path, environ), path, environ)


def load_to_serve(
    path: str | Path, running: Engine | None = None, environ: Mapping[str, str] = os.environ
) -> tuple[Settings, Engine]:
    """Also raises ConfigError if no engine on this machine can serve the file."""
    root = document.read(path, environ)
    settings = _settings(root, path, environ)
    engine = engines.choose(settings, root, running)
    if root.faults:
        raise root.error(path)
    return settings, engine


def _settings(root: Node, path: str | Path, environ: Mapping[str, str]) -> Settings:
    file = _validate(root)
    files = Files(os.path.dirname(os.path.abspath(path)), environ)
    plain = file.over(Settings(pools={}, state_dir=""))  # the keys that need no more work
    listen, admin, cluster = listeners.build(file, root, files, plain.trusted_proxies)
    named_pools = pools.build(file, root, files, listen, plain.routes)
    settings = replace(
        plain,
        pools=named_pools,
        listeners=listen,
        admin=admin,
        cluster=cluster,
        workers=file.workers or min(cpus(), schema.MAX_WORKERS),
        trusted_proxies=tuple(dict.fromkeys(plain.trusted_proxies)),
        state_dir=files.state_dir(file.state_dir, root["state_dir"]),
    )
    settings = policies.settle(settings, root, files)
    if root.faults:
        raise root.error(path)
    return settings


def _validate(root: Node) -> schema.File:
    """What is left of the file once each value that the schema refuses is reported and dropped."""
    while True:
        try:
            return models.read(schema.File, root.plain())
        except ValidationError as refusal:
            # Pydantic lists a missing key before the unknown one that was meant to be it.
            for error in sorted(refusal.errors(), key=lambda error: error["type"] == "missing"):
                _report(root, error).dropped = True


def _report(root: Node, error: ErrorDetails) -> Node:
    """Record the fault on its line, and return the node to drop."""
    *steps, last = error["loc"]
    parent: Node = reduce(getitem, steps, root)
    node = parent[last]
    if last == "[key]" and steps[-1:] == [error["input"]]:  # pydantic's mark for a bad key
        node = parent
    match error["type"]:
        case "missing":
            if node.intact:
                node.fault("is required; add it")
            return parent
        case "extra_forbidden" if node.value is None and steps[:1] in (["admin"], ["cluster"]):
            # This may be a secret, or a piece of one, that YAML took for a key.
            Node(parent.key, node.line, root.faults).fault(
                f"unknown key with no value (is a space or a quote missing?); {error['input']}"
            )
        case "extra_forbidden":
            node.fault(f"unknown key; {error['input']}")
        case "dict_type":
            node.fault("expected `name: value` pairs")
        case _:
            node.fault(error["msg"].removeprefix("Value error, "))
    return node
