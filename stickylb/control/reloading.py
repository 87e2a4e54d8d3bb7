"""Reading the file again: what a reload changes, and what it cannot."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from stickylb import endpoints, logs
from stickylb.config import warnings
from stickylb.config.faults import ConfigError
from stickylb.config.loading import load
from stickylb.control import sockets
from stickylb.control.applying import Apply
from stickylb.control.compiler import certificates
from stickylb.control.driver import Driver
from stickylb.control.history import Event, History
from stickylb.control.holds import HoldKeeper
from stickylb.control.publisher import Publisher
from stickylb.control.resolver import Resolver
from stickylb.control.supervisor import Supervisor
from stickylb.settings import Listener, Settings


class Reloader:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        resolver: Resolver,
        driver: Driver,
        publisher: Publisher,
        supervisor: Supervisor,
        holds: HoldKeeper,
        history: History,
        apply: Apply,
    ) -> None:
        self._path, self._resolver, self._driver = path, resolver, driver
        self._publisher, self._supervisor, self._holds = publisher, supervisor, holds
        self._history, self._apply = history, apply
        self._turn = asyncio.Lock()
        self.settings, self.certificates = settings, certificates.load(settings)  # those in force
        self.results: Counter[str] = Counter(success=0, failure=0)
        self.callbacks: list[Callable[[], None]] = []

    async def reload(self) -> list[str]:
        """Apply the file, and return the keys that need a restart. A bad file changes nothing."""
        async with self._turn:
            loaded = await self._load()
            settings, fixed = keep_fixed(self.settings, loaded, self._holds.store.occupied())
            self._resolver.want("reload", Driver.hosts(settings))
            await self._resolver.tried()
            self._configure(settings)
            await self._apply()
            self.results["success"] += 1
            self.log_doubts()
            self._history.note(Event("info", "reloaded", {"file": str(self._path)}))
            if fixed:
                message = "some keys keep their old values until a restart"
                self._history.note(Event("warning", message, {"keys": ", ".join(fixed)}))
            return fixed

    def log_doubts(self) -> None:
        for doubt in warnings.about(self.settings):
            self._history.note(Event("warning", doubt, {"file": str(self._path)}))

    async def _load(self) -> Settings:
        try:
            return await asyncio.to_thread(load, self._path)
        except ConfigError as error:
            self.results["failure"] += 1
            fields: dict[str, object] = {"reason": "; ".join(error.faults)}
            self._history.note(Event("error", "reload failed; nothing has changed", fields))
            raise

    def _configure(self, settings: Settings) -> None:
        self.settings, self.certificates = settings, certificates.load(settings)
        logs.configure(settings.log.level, settings.log.format)
        endpoints.forget_authorities()
        pids = [worker.process.pid for worker in self._supervisor.workers]
        sockets.raise_descriptor_limit(settings, pids)
        self._publisher.configure(settings, self.certificates)
        self._driver.configure(settings)
        self._holds.configure(settings)
        self._resolver.want("file", Driver.hosts(settings))
        for callback in self.callbacks:
            callback()


def keep_fixed(
    old: Settings, new: Settings, occupied: Mapping[str, int]
) -> tuple[Settings, list[str]]:
    """`new` with the running values of the keys that need a restart, and the keys that differ.

    `occupied` gives the capacity of each table that has holds.
    """
    renewed = {_kind(listener): listener for listener in new.listeners}
    listeners = tuple(renewed.get(_kind(listener), listener) for listener in old.listeners)
    keys = ["listen"] * (renewed.keys() != set(map(_kind, old.listeners)))

    admin = new.admin
    if _kind(old.admin.listen) != _kind(admin.listen):
        keys.append("admin.listen")
        admin = replace(admin, listen=old.admin.listen)

    cluster = new.cluster
    if old.cluster is None or cluster is None:
        keys += ["cluster"] * (cluster != old.cluster)
        cluster = old.cluster
    else:
        fixed = {k: getattr(old.cluster, k) for k in ("name", "node", "listen", "advertise")}
        keys += [f"cluster.{key}" for key, value in fixed.items() if getattr(cluster, key) != value]
        # A file for another port may have no secret, where the port that we keep needs one.
        secrets = cluster.secrets if cluster.listen == old.cluster.listen else old.cluster.secrets
        cluster = replace(cluster, secrets=secrets, **fixed)

    # A TCP listener that stays until the restart needs its pool for as long.
    needed = {each.tcp for each in listeners}
    pools = {name: pool for name, pool in old.pools.items() if name in needed - new.pools.keys()}
    pools = new.pools | pools
    for name in sorted(name for name in pools if pools[name].sticky.hold):
        wanted = pools[name].sticky
        running = old.pools[name].sticky if name in old.pools else wanted
        kept = running.capacity if running.hold else wanted.capacity
        # Holds outlive `hold`, so a table can have a size that the running file does not give.
        if wanted.capacity != kept or occupied.get(name, kept) != kept:
            keys.append(f"sticky.capacity of pool {name}")
            pools[name] = replace(pools[name], sticky=replace(wanted, capacity=kept))

    keys += [key for key in ("workers", "state_dir") if getattr(old, key) != getattr(new, key)]
    keys += ["log.format"] * (old.log.format != new.log.format)
    settings = replace(
        new,
        listeners=listeners,
        admin=admin,
        cluster=cluster,
        pools=pools,
        workers=old.workers,
        state_dir=old.state_dir,
        log=replace(new.log, format=old.log.format),
    )
    return settings, keys


def _kind(listener: Listener) -> tuple[str, int, bool, bool, bool, bool]:
    kind = bool(listener.certificates), listener.proxy_protocol, listener.redirect
    return listener.host, listener.port, *kind, listener.tcp is None
