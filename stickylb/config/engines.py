"""Which engine serves a file: what `engine` asks for, what the file needs, and what is installed.

`auto` chooses the native engine if it can serve the file, and otherwise aiohttp. So a file that
loads without the native engine also loads with it installed, even if the install is broken.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from stickylb.config import key_kinds, native
from stickylb.config.document import Node
from stickylb.settings import Settings, Value


class Engine(Value, frozen=True):
    program: str | None = None  # the native engine's; None for aiohttp
    passed_over: str | None = None  # why `auto` does not use a native engine that is installed
    is_broken: bool = False  # whether the reason is a broken install

    @property
    def name(self) -> Literal["aiohttp", "native"]:
        return "native" if self.program else "aiohttp"

    @property
    def warning(self) -> str | None:
        return self.passed_over and f"using the aiohttp engine, as {self.passed_over}"


def choose(settings: Settings, root: Node, running: Engine | None) -> Engine:
    """Choose the engine, and record any fault on its line. A native engine that is already
    `running` need not still be on disk."""
    engine = _for_a_start(settings, root, running.program if running else None)
    if running and running.program and not engine.program:
        for problem in _unservable(settings):  # a reload keeps the native workers
            root["engine"].fault(f"{problem}; use another key, or run `stickylb restart`")
    return engine


def _for_a_start(settings: Settings, root: Node, program: str | None) -> Engine:
    demands = list(_demands(settings, root))
    if settings.engine == "aiohttp":
        for at in demands:
            at.fault("the aiohttp engine has no HTTP/2; write `engine: native`, or remove this")
        return Engine()
    try:
        program = program or native.find()
    except native.Unusable as error:
        if settings.engine == "native":
            root["engine"].fault(str(error))
        elif demands:
            demands[0].fault(f"the aiohttp engine has no HTTP/2, and {error}")
        if isinstance(error, native.NotInstalled):
            return Engine()
        return Engine(passed_over=str(error), is_broken=True)

    for problem in _unservable(settings):
        if demands:
            demands[0].fault(f"needs the native engine, but {problem}; use another key")
        elif settings.engine == "native":
            root["engine"].fault(f"{problem}; use another key, or write `engine: aiohttp`")
        else:
            return Engine(passed_over=f"{problem}; use another key, or write `engine: aiohttp`")
    return Engine(program)


def _demands(settings: Settings, root: Node) -> Iterator[Node]:
    """The place of each `http2: true` in the file."""
    for index, listener in enumerate(settings.listeners):
        if listener.http2:
            yield root["listen"][index]["http2"]
    for name, pool in settings.pools.items():
        is_top_level = name not in root["pools"]
        at = (root if is_top_level else root["pools"][name])["backends"]
        # A pool keeps backends and DNS entries in separate lists, each in the order of the file.
        backends, discoveries = iter(pool.backends), iter(pool.discoveries)
        for index in range(len(pool.entries)):
            is_dns = "dns" in at[index] and at[index]["dns"].value
            if next(discoveries).http2 if is_dns else next(backends).http2:
                yield at[index]["http2"]


def _unservable(settings: Settings) -> Iterator[str]:
    """A sentence about each certificate that the native engine cannot present."""
    for files in settings.workers_certificates:
        with suppress(OSError):  # the error is reported when the certificate is loaded
            if refusal := key_kinds.native_refusal(Path(files.cert).read_bytes()):
                yield f"{files.cert} cannot be served: {refusal}"
