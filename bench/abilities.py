"""Which proxies can take part in a scenario."""

import os
import subprocess

from bench import configs
from bench.configs import Place, Setup
from bench.rig import Fault, Proxy, Rig

INVALID = 2  # the status with which stickylb refuses a file


def able(rig: Rig, proxies: list[Proxy], setup: Setup) -> list[Proxy]:
    """Leaves out each release that lacks one of these settings, with a note for the report.

    The checkout always stays, since a file that it refuses is a fault that must show.
    """
    kept = []
    for proxy in proxies:
        if proxy.release and (refusal := _refusal(rig, proxy, setup)):
            rig.left_out.append(f"{proxy.name} is left out, as it refuses the settings: {refusal}")
        else:
            kept.append(proxy)
    return kept


def with_http2(rig: Rig) -> list[Proxy]:
    """The proxies that are set up here to speak HTTP/2, with a note for each of the others."""
    kept = []
    for proxy in rig.proxies:
        if proxy.is_native or proxy.kind in ("haproxy", "nginx"):
            kept.append(proxy)
        elif proxy.kind == "stickylb":
            rig.left_out.append(f"{proxy.name} is left out, as the aiohttp engine has no HTTP/2.")
        else:
            rig.left_out.append(f"{proxy.name} is left out, as the bench gives it no HTTP/2.")
    return kept


def _refusal(rig: Rig, proxy: Proxy, setup: Setup) -> str | None:
    address, admin = (f"127.0.0.1:{rig.free_port()}" for _ in range(2))
    place = Place(proxy, rig.directory(), address, admin)
    configs.stickylb(place, setup)
    result = subprocess.run(
        [proxy.program, "-m", "stickylb", "check", "-c", "lb.yaml"],
        cwd=place.directory,
        env=os.environ | proxy.env,
        capture_output=True,
        text=True,
    )
    if result.returncode not in (0, INVALID):
        raise Fault(f"{proxy.name} failed to check its file: {result.stderr[-400:]}")
    return " ".join(result.stderr.split()) if result.returncode else None
