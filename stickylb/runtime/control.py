"""The control process: signals, and the order in which things start and stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from stickylb import __version__, logs
from stickylb.admin.server import AdminServer
from stickylb.config.faults import ConfigError
from stickylb.control.balancer import Balancer
from stickylb.control.sockets import CannotStart
from stickylb.settings import Settings

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(path: Path, settings: Settings) -> NoReturn:
    logs.configure(settings.log.level, settings.log.format)
    # While a thread builds a large ring, the loop waits this long after each system call.
    sys.setswitchinterval(0.001)
    uvloop.run(_main(path, settings))
    raise AssertionError("unreachable")


async def _main(path: Path, settings: Settings) -> None:
    status = 1
    try:
        await _serve(path, settings)
        status = 0
    except CannotStart as error:
        logs.log("error", str(error))
    except Exception:
        logging.getLogger("stickylb").exception("stopping on an internal error")
    # Not by way of the loop's shutdown, which would wait for a stuck DNS lookup.
    logging.shutdown()
    os._exit(status)


async def _serve(path: Path, settings: Settings) -> None:
    loop, stop, hang_up = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    balancer = Balancer(path, settings)
    admin = AdminServer(balancer.operations)

    def on_stop(number: signal.Signals) -> None:
        if stop.is_set() and number == signal.SIGINT:  # a second Ctrl-C
            balancer.kill_workers()
        elif not stop.is_set():
            logs.log("info", "stopping", reason=number.name)
        stop.set()

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, on_stop, number)
    loop.add_signal_handler(signal.SIGHUP, hang_up.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    await admin.start()
    living = asyncio.create_task(_live(balancer, hang_up))
    ends: list[asyncio.Future[Any]] = [living, balancer.failure, asyncio.create_task(stop.wait())]
    done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    living.cancel()
    _notify("STOPPING=1")
    await balancer.stop()
    for end in done:
        end.result()
    logs.log("info", "stopped")


async def _live(balancer: Balancer, hang_up: asyncio.Event) -> None:
    settings = balancer.operations.settings
    logs.log("info", "starting", version=__version__, pid=os.getpid(), workers=settings.workers)
    await balancer.start()
    gc.freeze()
    listen = ", ".join(map(str, settings.listeners))
    logs.log("info", "ready", listen=listen, admin=str(settings.admin.listen))
    while True:
        _notify("READY=1")
        await hang_up.wait()
        hang_up.clear()
        _notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        with suppress(ConfigError):  # it has been logged
            await balancer.operations.reload()


def _notify(state: str) -> None:
    """Tell systemd, if it is listening: see sd_notify(3)."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
            sock.setblocking(False)
            sock.sendto(state.encode(), "\0" + path[1:] if path[0] == "@" else path)
