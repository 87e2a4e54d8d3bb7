"""Certificates: a worker gets them by value, and control keeps them current."""

import asyncio
import os
import shutil
import signal
import ssl
import subprocess
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest

from stickylb.settings import Certificate
from tests.cli.running import at
from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, fetch, placement
from tests.harness.ports import free_port
from tests.harness.stage import GET
from tests.harness.tools import tool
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
    await balancer.until_logged("a worker died")

    def status_line():
        client = Wire.to(port).secure(authority.client()).send(GET)
        with client.socket:
            return client.through(b"\r\n")

    assert await asyncio.to_thread(status_line) == b"HTTP/1.1 200 OK\r\n"


def files(pair):
    return {"cert": pair.cert, "key": pair.key}


def secure_listener(pair):
    return {"address": f"127.0.0.1:{free_port()}", "tls": files(pair)}


def port_of(listener):
    return int(listener["address"].partition(":")[2])


def served_name(listener, authority):
    context = authority.client()
    context.check_hostname = False
    with Wire.to(port_of(listener)).secure(context).socket as sock:
        return sock.getpeercert()["subjectAltName"][0][1]


async def test_a_pair_is_taken_with_no_reload_once_it_is_whole_and_matches(rig, authority):
    pair, renewed = authority.issue("old.test"), authority.issue("new.test")
    listen = secure_listener(pair)
    balancer = await rig.balancer([await rig.app("A")], listen=[listen], workers=2)
    old = Wire.to(port_of(listen)).secure(authority.client(), "old.test")
    chain = (
        b"# ----- a comment\n" + Path(renewed.cert).read_bytes() + Path(authority.file).read_bytes()
    )

    async def is_refused_for(words):
        (certificate,) = (await balancer.status())["certificates"]
        return words in (certificate["problem"] or "").lower()

    for change, words in (
        (lambda: Path(pair.cert).write_bytes(chain), "does not match"),
        (Path(pair.key).unlink, "no such file"),
        (
            lambda: (Path(pair.cert).write_bytes(chain[:-99]), shutil.copy(renewed.key, pair.key)),
            "cut",
        ),
    ):
        change()
        await until(partial(is_refused_for, words))
        assert served_name(listen, authority) == "old.test"
    assert "is not in use" in (await at(balancer, "status")).out
    await balancer.until_logged("cannot be used", level="warning", file=pair.cert)

    Path(pair.cert).write_bytes(chain)
    await until(lambda: {served_name(listen, authority) for _ in range(20)} == {"new.test"})
    (certificate,) = (await balancer.status())["certificates"]
    assert (certificate["names"], certificate["problem"]) == (["new.test"], None)
    assert (await asyncio.to_thread(old.send(GET).head)).startswith(b"HTTP/1.1 200 ")
    old.close()
    assert len(await balancer.until_logged("renewed a certificate")) == 1
    assert await balancer.metric("reloads_total") == 0


async def test_a_good_pair_does_not_give_way_to_one_that_clients_would_reject(rig, authority):
    pair, expired = authority.issue("old.test"), datetime(2021, 6, 1, tzinfo=UTC)
    with open(pair.cert, "ab") as file:
        file.write(Path(authority.file).read_bytes())
    balancer = await rig.balancer([await rig.app("A")], listen=[listen := secure_listener(pair)])
    new = authority.issue("new.test", not_after=expired)
    shutil.copy(new.key, pair.key)
    shutil.copy(new.cert, pair.cert)
    await until(lambda: any("no chain" in x["reason"] for x in balancer.logged("cannot be used")))
    with open(pair.cert, "ab") as file:
        file.write(Path(authority.file).read_bytes())
    await balancer.until_logged("cannot be used", reason="the certificate is expired")
    assert served_name(listen, authority) == "old.test"


async def test_the_admin_listener_follows_a_link_that_is_swapped(rig, authority):
    live = rig.directory / "live"

    def publish(name):
        (directory := rig.directory / name).mkdir()
        pair = authority.issue(name)
        shutil.copy(pair.cert, directory / "cert")
        shutil.copy(pair.key, directory / "key")
        (link := rig.directory / "link").symlink_to(directory)
        link.replace(live)

    publish("old.test")
    listen = secure_listener(Certificate(f"{live}/cert", f"{live}/key"))
    await rig.balancer([await rig.app("A")], admin={"listen": listen})
    publish("new.test")
    await until(lambda: served_name(listen, authority) == "new.test")


async def test_an_expired_certificate_is_served_but_not_in_silence(rig, authority):
    ended = datetime(2021, 6, 1, tzinfo=UTC)
    pair, renewed = authority.issue("a.test", not_after=ended), authority.issue("a.test")
    balancer = await rig.balancer([await rig.app("A")], listen=[secure_listener(pair)])
    lines = await balancer.until_logged("expired on 2021-06-01", level="error", file=pair.cert)
    assert len(lines) == 1
    assert "expired on 2021-06-01" in (await at(balancer, "status")).out
    expiry = partial(balancer.metric, "certificate_expiry_timestamp_seconds", file=pair.cert)
    assert await expiry() == ended.timestamp()

    shutil.copy(renewed.key, pair.key)
    shutil.copy(renewed.cert, pair.cert)
    await balancer.until_logged("renewed a certificate")
    assert await expiry() > datetime.now(UTC).timestamp()
    warning = await balancer.metric("certificate_warning_timestamp_seconds", file=pair.cert)
    assert await expiry() - warning == 14 * 86_400
    assert [each["state"] for each in (await balancer.status())["certificates"]] == ["valid"]


async def test_requests_and_probes_present_each_balancers_own_client_certificate(rig, authority):
    apps, pairs = await rig.apps("AB"), [authority.issue("lb"), authority.issue("lb")]
    for app in apps:
        await app.stop()
        await app.start(authority.demanding("127.0.0.1"))
    entry = apps[0].entry(address=f"https://{apps[0].address}", ca=authority.file)
    cluster = rig.prepare_cluster(2, health=QUICK_HEALTH)
    for balancer, pair in zip(cluster, pairs, strict=True):
        balancer.config["backends"] = [entry | files(pair)]
    await asyncio.gather(*(balancer.start() for balancer in cluster))
    await cluster[0].change("PUT", "B", {"address": f"https://{apps[1].address}"})
    await agreed(cluster)
    for balancer in cluster:
        await balancer.until_backend("B", usable=True)
        assert set((await placement(balancer.url, addresses(20))).values()) == {"A", "B"}
        assert (await balancer.status())["drift"] == []
        assert not await balancer.metric("detours_total")


async def test_a_renewed_client_certificate_is_taken_with_no_reload(rig, authority):
    app, renewed = await rig.app("A"), authority.issue("lb")
    pair = authority.issue("lb", not_after=datetime(2021, 6, 1, tzinfo=UTC))
    await app.stop()
    await app.start(authority.demanding("127.0.0.1"))
    entry = app.entry(address=f"https://{app.address}", ca=authority.file, **files(pair))
    balancer = await rig.balancer([entry], health=QUICK_HEALTH)
    await balancer.until_backend("A", state="down")
    assert (await fetch(balancer.url)).status == 502
    shutil.copy(renewed.key, pair.key)
    shutil.copy(renewed.cert, pair.cert)
    await balancer.until_backend("A", usable=True)
    assert (await fetch(balancer.url)).backend == "A"


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
async def test_any_worker_resumes_a_session_that_another_began(rig, authority, version):
    pairs, context = [authority.issue(name) for name in ("a.test", "b.test")], authority.client()
    context.minimum_version = context.maximum_version = ssl.TLSVersion[version]
    listen = secure_listener(pairs[0]) | {"tls": list(map(files, pairs))}
    balancer = await rig.balancer([await rig.app("A")], listen=[listen], workers=3)

    def visit(session=None):
        wire = Wire.to(port_of(listen))
        wire.socket = context.wrap_socket(wire.socket, server_hostname="b.test", session=session)
        with wire.socket:
            wire.send(GET).head()
            return wire.socket.session, wire.socket.session_reused

    session, _ = await asyncio.to_thread(visit)
    for worker in balancer.workers():  # so that none is left which could merely remember it
        os.kill(worker, signal.SIGKILL)
    await until(lambda: len(balancer.logged("a worker died")) == 3)
    assert all([(await asyncio.to_thread(visit, session))[1] for _ in range(20)])


async def test_a_serial_number_of_zero_puts_no_stray_line_in_the_log(rig, tmp_path):
    pair = Certificate(str(tmp_path / "cert.pem"), str(tmp_path / "key.pem"))
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -set_serial 0".split()  # noqa: SIM905
    subprocess.run([tool("openssl"), *words, "-out", pair.cert, "-keyout", pair.key], check=True)
    balancer = await rig.balancer(await rig.apps("A"), listen=[secure_listener(pair)])
    assert [line for line in balancer.log_text().splitlines() if not line.startswith("{")] == []
