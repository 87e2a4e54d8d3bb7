"""Reading the file again: what a reload changes, and what it cannot."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from stickylb import endpoints, logs
from stickylb.config import warnings
from stickylb.config.engines import Engine
from stickylb.config.faults import ConfigError
from stickylb.config.loading import load_to_serve
from stickylb.control import sockets
from stickylb.control.applying import Apply
from stickylb.control.compiler.certificates import Loaded, load_checked
from stickylb.control.driver import Driver
from stickylb.control.history import Event, History
from stickylb.control.holds import HoldKeeper
from stickylb.control.publisher import Publisher
from stickylb.control.renewal import Renewal
from stickylb.control.resolver import Resolver
from stickylb.control.sockets import CannotStart, Ports
from stickylb.control.state import CannotSave, State
from stickylb.control.supervisor import TOO_MANY_FORMER, Supervisor
from stickylb.control.tasks import Tasks
from stickylb.ipc import snapshot
from stickylb.settings import Certificate, Listener, Settings

SETTLED_WITHIN = 20.0  # for a large ring, or for new workers; the command waits 30 s


_Pairs = list[tuple[Certificate, snapshot.Certificate]]


class Reloaded(NamedTuple):
    needs_restart: list[str]  # keys
    unapplied: str | None  # why some worker does not serve by the file yet


class File(NamedTuple):
    """What a file says, with the certificates that it names and the engine that it gets."""

    settings: Settings
    certificates: Loaded
    engine: Engine

    @classmethod
    def read(cls, path: Path, running: Engine | None = None) -> "File":
        settings, engine = load_to_serve(path, running)
        return cls(settings, load_checked(settings), engine)

    def encode(self) -> bytes:
        """Encode the file for a restart, which then runs exactly what its trial read, even if the
        file is edited meanwhile."""
        return msgpack.encode((self.settings, list(self.certificates.items()), self.engine))

    @classmethod
    def decode(cls, data: bytes) -> "File":
        settings, certificates, engine = msgpack.decode(data, type=tuple[Settings, _Pairs, Engine])
        return cls(settings, dict(certificates), engine)


class Reloader:
    def __init__(
        self,
        path: Path,
        file: File,
        ports: Ports,
        state: State,
        resolver: Resolver,
        driver: Driver,
        publisher: Publisher,
        supervisor: Supervisor,
        holds: HoldKeeper,
        renewal: Renewal,
        history: History,
        tasks: Tasks,
        apply: Apply,
    ) -> None:
        self._path, self._ports, self._state = path, ports, state
        self._resolver, self._driver, self._publisher = resolver, driver, publisher
        self._supervisor, self._holds, self._history = supervisor, holds, history
        self._tasks, self._apply = tasks, apply
        self.turn = asyncio.Lock()
        self.settings, self.renewal = file.settings, renewal  # those in force
        self.engine = file.engine  # which only a restart changes
        self.engine_warning = file.engine.warning
        renewal.configure(file.certificates, self._signed_natively(file.settings))
        renewal.on_change.append(self._renewed)
        self.needs_restart: list[str] = []  # the keys that differed in the last good file
        self.results: Counter[str] = Counter(success=0, failure=0)
        self.callbacks: list[Callable[[], None]] = []
        self._configure_workers()

    async def reload(self) -> Reloaded:
        """Apply the file. Raises ConfigError for a bad one, which changes nothing."""
        async with self.turn:
            workers = self.settings.workers
            try:
                file = await asyncio.to_thread(File.read, self._path, self.engine)
                fixed = await self._take(file)
            except ConfigError as error:
                self.results["failure"] += 1
                fields: dict[str, object] = {"reason": "; ".join(error.faults)}
                self._history.note(Event("error", "reload failed; nothing has changed", fields))
                raise
            finally:
                self._resolver.want("reload", {})
            unapplied = await self._settle(restaffing=workers != self.settings.workers)
            self.results["success"] += 1
            self.log_doubts()
            self._history.note(Event("info", "reloaded", {"file": str(self._path)}))
            if unapplied:
                message = "the file is not in force in every worker yet"
                self._history.note(Event("error", message, {"reason": unapplied}))
            if fixed:
                message = "some keys keep their old values until a restart"
                self._history.note(Event("warning", message, {"keys": ", ".join(fixed)}))
            return Reloaded(fixed, unapplied)

    def log_doubts(self) -> None:
        for doubt in filter(None, (self.engine_warning, *warnings.about(self.settings))):
            self._history.note(Event("warning", doubt, {"file": str(self._path)}))

    async def _take(self, file: File) -> list[str]:
        settings, fixed = keep_fixed(self.settings, file.settings, self._holds.store.occupied())
        fixed += ["engine"] * (file.engine.name != self.engine.name)
        if settings.workers < self.settings.workers and not self._supervisor.has_room_for_former:
            raise ConfigError([f"{self._path}: workers: {TOO_MANY_FORMER}"])
        self._resolver.want("reload", Driver.hosts(settings))
        await self._resolver.tried()
        try:
            self._ports.open(sockets.wanted_by(settings))
        except CannotStart as error:
            raise ConfigError([f"{self._path}: {error}"]) from None
        # The admin listener may stay as it was, and then so must its certificates.
        admins = settings.admin.listen.certificates
        kept = {files: each for files, each in self.renewal.loaded.items() if files in admins}
        self.renewal.configure(kept | dict(file.certificates), self._signed_natively(settings))
        self.engine_warning = file.engine.warning
        self.settings, self.needs_restart = settings, fixed
        self._configure(settings)
        try:
            await asyncio.to_thread(self._state.follow, settings)
        except CannotSave as error:
            logs.log("error", "the state keeps the first listener's old name", reason=str(error))
        return fixed

    def _signed_natively(self, settings: Settings) -> list[Certificate]:
        return settings.workers_certificates if self.engine.name == "native" else []

    def _configure_workers(self) -> None:
        settings = self.settings
        pids = [worker.process.pid for worker in self._supervisor.workers]
        sockets.raise_descriptor_limit(settings, pids)
        self._ports.spread(settings.workers)
        entries = (entry for pool in settings.pools.values() for entry in pool.entries)
        self.renewal.watch_authorities(entry.ca for entry in entries if entry.ca)
        self._supervisor.configure(settings.workers, settings.timeouts.handover)
        self._publisher.configure(settings, self.renewal.loaded, self.renewal.ticket_secret)

    def _renewed(self) -> None:
        self._driver.configure()  # our listing carries the certificates of each `ca`
        self._publisher.configure(self.settings, self.renewal.loaded, self.renewal.ticket_secret)
        self._publisher.refresh()
        for callback in self.callbacks:
            callback()

    def _configure(self, settings: Settings) -> None:
        logs.configure(settings.log.level, settings.log.format)
        endpoints.forget_authorities()
        self._configure_workers()
        self._driver.configure(settings)
        self._holds.configure(settings)
        self._resolver.want("file", Driver.hosts(settings))
        for callback in self.callbacks:
            callback()

    async def _settle(self, restaffing: bool) -> str | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLED_WITHIN):
                if restaffing:
                    await self._supervisor.staffed()
                while not await self._apply():
                    if not self._publisher.is_building:
                        raise TimeoutError
                return None
        if reason := self._tasks.failing().get("publisher"):
            return f"no snapshot can be made: {reason}"
        return self._supervisor.trouble or "a worker is slow to apply it"


def keep_fixed(
    old: Settings, new: Settings, occupied: Mapping[str, int]
) -> tuple[Settings, list[str]]:
    """`new` with the running values of the keys that need a restart, and the keys that differ.

    `occupied` gives the capacity of each table that has holds.
    """
    keys: list[str] = []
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
        # A file with another cluster port may have no secret, but the port that we keep needs one.
        secrets = cluster.secrets if cluster.listen == old.cluster.listen else old.cluster.secrets
        cluster = replace(cluster, secrets=secrets, **fixed)

    pools = dict(new.pools)
    for name in sorted(name for name in pools if pools[name].sticky.hold):
        wanted = pools[name].sticky
        running = old.pools[name].sticky if name in old.pools else wanted
        kept = running.capacity if running.hold else wanted.capacity
        # Holds outlive `hold`, so a table can have a size that the running file does not give.
        if wanted.capacity != kept or occupied.get(name, kept) != kept:
            keys.append(f"sticky.capacity of pool {name}")
            pools[name] = replace(pools[name], sticky=replace(wanted, capacity=kept))

    keys += ["state_dir"] * (old.state_dir != new.state_dir)
    keys += ["log.format"] * (old.log.format != new.log.format)
    settings = replace(
        new,
        admin=admin,
        cluster=cluster,
        pools=pools,
        state_dir=old.state_dir,
        log=replace(new.log, format=old.log.format),
    )
    return settings, keys


def _kind(listener: Listener) -> tuple[str, int, bool, bool]:
    return listener.host, listener.port, bool(listener.certificates), listener.proxy_protocol
