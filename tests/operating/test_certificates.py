"""Certificates are read when the file is, and a worker gets them by value."""

import asyncio
import os
import shutil
import signal
import ssl
from pathlib import Path

from tests.harness.clients import fetch
from tests.harness.ports import free_port
from tests.harness.stage import GET
from tests.harness.waiting import until
from tests.harness.wire import Wire


async def test_a_reload_takes_renewed_certificates_and_keeps_connections(rig, authority):
    first, second, port = authority.issue("localhost"), authority.issue("old.test"), free_port()
    pairs = [{"cert": each.cert, "key": each.key} for each in (first, second)]
    plain = free_port()
    listen = [f"127.0.0.1:{plain}", {"address": f"127.0.0.1:{port}", "tls": pairs}]
    balancer = await rig.balancer([await rig.app("A")], listen=listen)
    old = Wire.to(port).secure(authority.client(), "old.test")

    renewed = authority.issue("new.test")
    shutil.copy(renewed.cert, second.cert)
    shutil.copy(renewed.key, second.key)
    await balancer.reload()

    def is_renewed():
        try:
            Wire.to(port).secure(authority.client(), "new.test").close()
        except ssl.SSLCertVerificationError:
            return False
        return True

    await until(is_renewed)
    assert (await asyncio.to_thread(old.send(GET).head)).startswith(b"HTTP/1.1 200 ")
    assert (await fetch(f"http://127.0.0.1:{plain}")).backend == "A"
    old.close()
    assert all(line.startswith("{") for line in balancer.log_text().splitlines())


async def test_a_new_worker_needs_no_file(rig, authority):
    app, served, ca = await rig.app("A"), authority.issue("localhost"), rig.directory / "ca.pem"
    await app.stop()
    await app.start(authority.server("127.0.0.1"))
    shutil.copy(authority.file, ca)
    port = free_port()
    listen = {"address": f"127.0.0.1:{port}", "tls": {"cert": served.cert, "key": served.key}}
    backend = app.entry(address=f"https://{app.address}", ca=str(ca))
    balancer = await rig.balancer([backend], listen=[listen])
    for file in served.cert, served.key, ca:
        Path(file).write_text("garbage")
    os.kill(balancer.workers()[0], signal.SIGKILL)
    await until(lambda: balancer.logged("a worker died"))

    def status_line():
        client = Wire.to(port).secure(authority.client()).send(GET)
        with client.socket:
            return client.through(b"\r\n")

    assert await asyncio.to_thread(status_line) == b"HTTP/1.1 200 OK\r\n"
