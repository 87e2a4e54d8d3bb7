"""Everything that one test starts, so that all of it is ended."""

import asyncio

from tests.harness.backends import App, AppProcess
from tests.harness.balancers import Balancer, agreed
from tests.harness.ports import free_port
from tests.harness.strained import Strained


class Rig:
    def __init__(self, directory, engine=None):
        """`engine` is for each balancer that names none. If it is "mixed", they take turns."""
        self.directory, self.engine = directory, engine
        self._balancers, self._apps = [], []

    async def app(self, name, host="127.0.0.1", port=None, process=False):
        app = await (AppProcess if process else App)(name, port or free_port(), host).start()
        self._apps.append(app)
        return app

    async def apps(self, names, process=False):
        """One for each name, such as each letter of "ABC"."""
        return await asyncio.gather(*(self.app(name, process=process) for name in names))

    async def strained(self, names, **limits):
        apps = [await Strained(name, free_port()).limit(**limits).start() for name in names]
        self._apps += apps
        return apps

    def prepare(self, backends=None, **config):
        """A balancer that is not started yet. `backends` may hold apps."""
        directory = self.directory / f"balancer-{len(self._balancers)}"
        directory.mkdir()
        if backends is not None:
            config["backends"] = [b.entry() if isinstance(b, App) else b for b in backends]
        if self.engine == "mixed":
            config.setdefault("engine", ("native", "aiohttp")[len(self._balancers) % 2])
        elif self.engine:
            config.setdefault("engine", self.engine)
        self._balancers.append(Balancer(directory, **config))
        return self._balancers[-1]

    async def balancer(self, backends=None, **config):
        return await self.prepare(backends, **config).start()

    def prepare_cluster(self, size, backends=None, cluster=None, **config):
        """Balancers lb-1, lb-2 and so on, each with all of them as its seeds."""
        peers = [f"127.0.0.1:{free_port()}" for _ in range(size)]
        return [
            self.prepare(
                backends,
                cluster={"node": f"lb-{i}", "listen": listen, "peers": peers, **(cluster or {})},
                **config,
            )
            for i, listen in enumerate(peers, 1)
        ]

    async def cluster(self, size, backends=None, **config):
        balancers = self.prepare_cluster(size, backends, **config)
        await asyncio.gather(*(balancer.start() for balancer in balancers))
        await agreed(balancers)
        return balancers

    async def close(self):
        """Also fails the test if a balancer logged a traceback."""
        for balancer in self._balancers:
            balancer.kill()
        await asyncio.gather(*(app.stop() for app in self._apps))
        for balancer in self._balancers:
            print(f"--- {balancer.directory.name}\n{balancer.log_text()[-20000:]}")
        strict = (each for each in self._balancers if not each.may_log_tracebacks)
        assert not [each for each in strict if "Traceback" in each.log_text()]
