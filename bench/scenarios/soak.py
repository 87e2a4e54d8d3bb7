"""A long mixed load with aborts and reloads, to show whether memory or descriptors leak."""

import asyncio
import itertools
import random
import statistics
import struct
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from socket import SO_LINGER, SOL_SOCKET

import aiohttp
import uvloop

from bench import usage
from bench.abilities import able
from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import SIZES, echo_origin, http_origin
from bench.report import Report, Run, outcome
from bench.rig import Fault, Rig
from bench.websocket import ECHOED, HANDSHAKE, SENT
from bench.wrk import Wrk

SAMPLES = 100
WARM_UP = 20  # samples in which pools and allocators fill
WINDOW = 20  # samples at each end of the rest, whose medians are compared
FLAT = {"memory_mb": ("Memory, MB", 0.05), "descriptors": ("Descriptors", 0.10)}  # growth allowed
STEADY = Wrk(connections=16, clients=20_000)
UPLOAD = bytes(256 << 10)


class Clients:
    """One method for each thing that clients do, well or badly."""

    def __init__(self, instance: Instance, session: aiohttp.ClientSession) -> None:
        self._address = instance.place.address
        self._session = session

    def habits(self) -> list[Callable[[], Awaitable[None]]]:
        return [
            *(self.download, self.upload, self.chunked_upload, self.websocket),
            *(self.abort_head, self.abort_download, self.abort_upload, self.abort_websocket),
        ]

    async def download(self) -> None:
        async with self._session.get("/large", headers=_someone()) as response:
            _expect(len(await response.read()) == SIZES["/large"])

    async def upload(self, chunked: bool | None = None) -> None:
        async with self._session.post(
            "/upload", data=UPLOAD, chunked=chunked, headers=_someone()
        ) as response:
            _expect((await response.read()).startswith(b"for "))

    async def chunked_upload(self) -> None:
        await self.upload(chunked=True)

    async def websocket(self) -> None:
        async with self._connection(HANDSHAKE, abort=False) as (reader, writer):
            _expect(b" 101 " in await reader.readuntil(b"\r\n\r\n"))
            for _ in range(20):
                writer.write(SENT)
                _expect(await reader.readexactly(len(ECHOED)) == ECHOED)

    async def abort_head(self) -> None:
        async with self._connection(b"GET /small HTTP/1.1\r\nHost: loc"):
            await asyncio.sleep(0.01)

    async def abort_download(self) -> None:
        async with self._connection(b"GET /huge HTTP/1.1\r\nHost: localhost\r\n\r\n") as (
            reader,
            _,
        ):
            _expect(b" 200 " in (await reader.readexactly(100_000))[:16])

    async def abort_upload(self) -> None:
        head = b"POST /upload HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
        async with self._connection(head + UPLOAD):
            await asyncio.sleep(0.01)

    async def abort_websocket(self) -> None:
        async with self._connection(HANDSHAKE) as (reader, writer):
            _expect(b" 101 " in await reader.readuntil(b"\r\n\r\n"))
            writer.write(SENT)

    @asynccontextmanager
    async def _connection(
        self, request: bytes, abort: bool = True
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        host, _, port = self._address.partition(":")
        reader, writer = await asyncio.open_connection(host, port)
        try:
            writer.write(request)
            yield reader, writer
        finally:
            if abort and not writer.is_closing() and random.random() < 0.5:  # RST, not FIN
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, linger)
            writer.transport.abort()


def _someone() -> dict[str, str]:
    return {"X-Forwarded-For": f"198.19.{random.randrange(256)}.{random.randrange(256)}"}


def _expect(condition: bool) -> None:
    if not condition:
        raise Fault("a wrong reply")


def soak(rig: Rig) -> Report:
    with echo_origin(rig) as echoes, http_origin(rig, 5, echoes[0]) as (spare, *backends):
        setup = Setup(backends, trust_forwarded=True)
        proxies = able(rig, rig.stickylbs, setup)
        entries = {p.name: Entry(p, setup, partial(_soak, spare)) for p in proxies}
        runs = interleave(rig, entries, rounds=1)
    report = Report(f"{rig.soak_seconds:g} s of mixed load with aborts and reloads.", runs=runs)
    trends = [["Proxy", "Figure", "First", "Last", "Slope a minute", "Target", "Result"]]
    for name, (run,) in runs.items():
        if not run.series:
            continue
        seconds = run.series["seconds"]
        course = [[f"{name}, at second", *(f"{second:.0f}" for second in seconds[9::10])]]
        for figure, (heading, allowed) in FLAT.items():
            course.append([heading, *(f"{value:.4g}" for value in run.series[figure][9::10])])
            values = run.series[figure][WARM_UP:]
            first, last = statistics.median(values[:WINDOW]), statistics.median(values[-WINDOW:])
            slope = statistics.linear_regression(seconds[WARM_UP:], values).slope * 60
            judged = [f"flat: within {allowed:.0%}", outcome(last <= first * (1 + allowed), [run])]
            trends.append([name, heading, f"{first:.1f}", f"{last:.1f}", f"{slope:+.2f}", *judged])
        report.tables.append(course)
        done = ", ".join(f"{count:,.0f} {habit}" for habit, count in run.figures.items())
        report.notes.append(f"{name} served: {done}.")
    report.tables.append(trends)
    report.notes.append(
        f"Of {SAMPLES} samples, the first {WARM_UP} are a warm-up. First and last are the medians"
        f" of {WINDOW} at each end of the rest."
    )
    return report


def _soak(spare: str, instance: Instance) -> Run:
    run = Run()
    steady = STEADY.during(instance, lambda: uvloop.run(_mix(instance, spare, run)))
    run.figures["small"] = steady.figures["requests"]
    run.faults += steady.faults
    return run


async def _mix(instance: Instance, spare: str, run: Run) -> None:
    done: Counter[str] = Counter()
    failed: Counter[str] = Counter()

    async def repeat(habit: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                async with asyncio.timeout(10):
                    await habit()
                done[habit.__name__] += 1
            except (OSError, EOFError, aiohttp.ClientError, Fault) as error:
                failed[f"{habit.__name__} ({type(error).__name__})"] += 1
            await asyncio.sleep(0.02)

    async def reload() -> None:
        plain = instance.setup
        for setup in itertools.cycle([replace(plain, backends=[*plain.backends, spare]), plain]):
            instance.reload(setup)
            for _ in range(8):
                await asyncio.sleep(2)
                if instance.has_its_backends():
                    done["reload"] += 1
                    break
            else:
                failed["reload (not applied)"] += 1

    async with (
        aiohttp.ClientSession(instance.url, raise_for_status=True) as session,
        asyncio.TaskGroup() as group,
    ):
        tasks = [group.create_task(repeat(habit)) for habit in Clients(instance, session).habits()]
        tasks.append(group.create_task(reload()))
        run.series = await _sample(instance, run)
        for task in tasks:
            task.cancel()
    run.figures.update(sorted(done.items()))
    run.faults += [f"{count} failures of {habit}" for habit, count in failed.items()]
    if not done["reload"]:
        run.faults.append("no reload was applied")


async def _sample(instance: Instance, run: Run) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {"seconds": [], "memory_mb": [], "descriptors": []}
    processes = usage.tree(instance.pid)
    start = time.monotonic()
    for _ in range(SAMPLES):
        await asyncio.sleep(instance.rig.soak_seconds / SAMPLES)
        series["seconds"].append(time.monotonic() - start)
        series["memory_mb"].append(usage.megabytes(instance.pid))
        series["descriptors"].append(usage.descriptors(instance.pid))
    if not set(processes) <= set(usage.tree(instance.pid)):
        run.faults.append("a process was replaced, which would hide a leak")
    return series
