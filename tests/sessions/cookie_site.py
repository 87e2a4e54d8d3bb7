"""One balancer for all the tests of a file. Each test gives it new pools, and so starts afresh."""

from contextlib import asynccontextmanager
from itertools import count

import trustme

from tests.harness.ports import free_port
from tests.harness.rig import Rig
from tests.harness.waiting import until

SECURE_HOST = "secure.test"  # This is the only name in the certificate.


class Site:
    def __init__(self, rig, apps, balancer, secure_port):
        self.rig, self.apps, self.balancer, self.secure_port = rig, apps, balancer, secure_port
        self.pool, self._numbers = None, count(1)

    def new_pool(self):
        return f"pool{next(self._numbers)}"

    async def serve(self, backends=None, **sticky):
        """Send every request to a new pool with `by: cookie`."""
        self.pool = self.new_pool()
        backends = backends or [app.entry() for app in self.apps]
        await self.balancer.reload(
            sticky={},
            pools={self.pool: {"backends": backends, "sticky": {"by": "cookie", **sticky}}},
            routes=[{"path": "/", "pool": self.pool}],
        )
        for backend in backends:
            await self.balancer.until_backend(backend["name"], self.pool, usable=True)

    async def drain(self, backend):
        """After this only a cookie reaches the backend, so a user who loses theirs must move."""
        await self.balancer.change("PATCH", backend, {"draining": True}, pool=self.pool)

    async def warnings(self):
        return [w for w in (await self.balancer.status())["warnings"] if w["pool"] == self.pool]

    async def only_error(self):
        """Waits for the pool's one warning in the status, which the log must have once too."""
        (warning,) = await until(self.warnings)
        (logged,) = await self.balancer.until_logged("", level="error", pool=self.pool)
        assert logged["message"] == warning["message"]
        return warning["message"]


@asynccontextmanager
async def running_site(directory, engine):
    rig, secure_port = Rig(directory, engine), free_port()
    leaf = trustme.CA().issue_cert(SECURE_HOST)
    tls = {"cert": str(directory / "cert.pem"), "key": str(directory / "key.pem")}
    leaf.cert_chain_pems[0].write_to_path(tls["cert"])
    leaf.private_key_pem.write_to_path(tls["key"])
    try:
        apps = await rig.apps("ABCD")
        balancer = rig.prepare(apps, trusted_proxies=["127.0.0.1"])
        secure = {"address": f"127.0.0.1:{secure_port}", "tls": tls}
        balancer.config["listen"] = [balancer.config["listen"], secure]
        yield Site(rig, apps, await balancer.start(), secure_port)
    finally:
        await rig.close()
