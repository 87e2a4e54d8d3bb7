"""The command line: finds the proxies, runs the scenarios, and prints Markdown."""

import json
import os
import platform
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from bench import engine, releases
from bench.report import Report, Run
from bench.rig import CHECKOUT, NATIVE, Fault, Proxy, Rig
from bench.scenarios import DEFAULT, ON_REQUEST, SCENARIOS, SPEED
from stickylb.config.native import Unusable

RIVALS = {
    "haproxy": ("HAProxy", "-v"),
    "nginx": ("nginx", "-v"),
    "traefik": ("Traefik", "version"),
    "caddy": ("Caddy", "version"),
}
CONTESTANTS = ("stickylb", "native", *RIVALS)  # the first is the aiohttp engine
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
POSITIVE = click.FloatRange(0.1)


def _version(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT)
    found = re.search(r"\d+\.\d+\.\d+", result.stdout + result.stderr)
    return found[0] if found else "unknown"


def _releases(names: tuple[str, ...]) -> list[Proxy]:
    try:
        commits = dict.fromkeys([releases.resolve(name) for name in names])
        homes = {commit: releases.install(commit) for commit in commits}
    except Fault as fault:
        raise click.UsageError(f"--release: {fault}") from None
    return [
        Proxy("stickylb", f"stickylb at {commit[:7]}", f"{home}/bin/python", commit, release=home)
        for commit, home in homes.items()
    ]


def _find(
    kinds: list[str],
    pythons: list[str],
    commits: tuple[str, ...],
    native: Path | None,
    scratch: Path,
) -> tuple[list[Proxy], list[str]]:
    """The proxies to measure, and a note for each that is missing."""
    proxies: list[Proxy] = []
    notes = []
    for python in pythons if "stickylb" in kinds else []:
        release = _version(python, "--version")
        name = f"stickylb on {release}"
        if any(proxy.name == name for proxy in proxies):
            name += f" #{len(proxies) + 1}"
        version = _version(python, "-c", "import stickylb; print(stickylb.__version__)")
        numbers = tuple(map(int, re.findall(r"\d+", release)))
        proxies.append(Proxy("stickylb", name, python, version, numbers, engine="aiohttp"))
    if "native" in kinds:
        try:
            proxies.append(engine.contestant(native, scratch / "packages"))
        except Unusable as error:
            notes.append(f"{NATIVE} is skipped: {error}.")
    proxies += _releases(commits)
    for kind, (name, argument) in RIVALS.items():
        if kind not in kinds:
            continue
        if program := shutil.which(kind):
            proxies.append(Proxy(kind, name, os.path.abspath(program), _version(program, argument)))
        else:
            notes.append(f"{name} is skipped: `{kind}` is not on PATH.")
    return proxies, notes


def _method(rig: Rig, skipped: list[str]) -> Report:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [
        ["What", "Version"],
        *([proxy.name, proxy.version] for proxy in rig.proxies),
        ["wrk", _version("wrk", "-v")],
        ["Linux", platform.release()],
        ["CPU", model[1] if model else platform.machine()],
    ]
    title = (
        f"Each proxy has core {rig.proxy_core} for all its processes; the load and the origin share"
        f" core {rig.load_core}. Interleaved rounds: {rig.rounds}, of {rig.seconds:g} s after a"
        " warm-up. A figure is the median (least to greatest), and a ratio is taken within each"
        " round. Memory is the PSS of the process tree. A core's % is the time that it was"
        " not idle; Stolen is the most that a hypervisor took of either."
    )
    if rig.keep_running:
        title += " In a race, each proxy is started once, and idles while the others have the load."
    return Report(title, [versions], skipped)


def _summary(reports: dict[str, Report]) -> Report:
    table = [["Scenario", "What", "Figure", "Target", "Result"]]
    for name, report in reports.items():
        table += [[name, *verdict] for verdict in report.verdicts]
        if report.flags() and not report.verdicts:
            table.append([name, "", "", "", "FLAGGED"])
    met = sum(row[-1] == "met" for row in table)
    return Report(f"The native engine meets {met} of these {len(table) - 1} targets.", [table])


def _stop(number: int, _frame: object) -> None:
    for stop in STOPS:  # a second Ctrl-C must not cut the cleaning up short
        signal.signal(stop, signal.SIG_IGN)
    sys.exit(128 + number)


@click.command(
    epilog=(
        f"Default scenarios: {', '.join(DEFAULT)}. Only when named: {', '.join(ON_REQUEST)}."
        f" `speed` stands for the first {len(SPEED)}, which judge the native engine's targets."
    ),
    context_settings={"show_default": True},
)
@click.argument(
    "names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(["speed", *SCENARIOS])
)
@click.option("--rounds", default=3, type=click.IntRange(1), help="Runs of each proxy.")
@click.option("--seconds", default=2.0, type=POSITIVE, help="Length of a run.")
@click.option("--soak-seconds", default=600.0, type=POSITIVE, help="Length of the soak.")
@click.option(
    "--keep-running",
    is_flag=True,
    help="In a race, start each proxy once and give them the load in turns, which is quicker.",
)
@click.option(
    "--only",
    default=",".join(CONTESTANTS),
    metavar="PROXY,...",
    help="What to measure. `stickylb` is the aiohttp engine, and `native` the other.",
)
@click.option(
    "--python",
    "pythons",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, executable=True),
    help="A further interpreter that has the dependencies, for a stickylb row. Repeatable.",
)
@click.option(
    "--native",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="A build of the native engine to measure, in place of the one that is installed.",
)
@click.option(
    "--release",
    "commits",
    multiple=True,
    metavar="COMMIT",
    help="A commit to install and measure beside the checkout. Repeatable.",
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write every run's figures here.",
)
def main(
    names: tuple[str, ...],
    rounds: int,
    seconds: float,
    soak_seconds: float,
    keep_running: bool,
    only: str,
    pythons: tuple[str, ...],
    native: Path | None,
    commits: tuple[str, ...],
    json_file: Path | None,
) -> None:
    """Measures stickylb beside other proxies, on Linux with two cores or more.

    Exits 1 if a run was flagged for errors. A missed target is only reported.
    """
    kinds = only.lower().split(",")
    if unknown := [kind for kind in kinds if kind not in CONTESTANTS]:
        raise click.UsageError(f"--only: {unknown[0]!r} is not one of {', '.join(CONTESTANTS)}")
    if commits and "stickylb" not in kinds:
        raise click.UsageError("--release needs stickylb in --only")
    if json_file and not json_file.parent.is_dir():
        raise click.UsageError(f"--json: there is no directory {json_file.parent}")
    if missing := [p for p in ("wrk", "nginx", "taskset", "setpriv") if not shutil.which(p)]:
        raise click.ClickException(f"not on PATH: {', '.join(missing)}")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.ClickException("needs two cores: one for the proxy, and one for the load")
    temporary = tempfile.TemporaryDirectory(prefix="stickylb-bench-")
    scratch = Path(click.get_current_context().with_resource(temporary))
    interpreters = [sys.executable, *map(os.path.abspath, pythons)]
    proxies, skipped = _find(kinds, interpreters, commits, native, scratch)
    if not proxies:
        raise click.ClickException(" ".join(skipped))

    proxy_core, load_core = cores[1], cores[0]
    roles = proxy_core, load_core, cores[-1] if len(cores) > 2 else load_core
    os.sched_setaffinity(0, {load_core})
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for stop in STOPS:
        signal.signal(stop, _stop)

    reports: dict[str, Report] = {}

    def publish(name: str, report: Report) -> None:
        reports[name] = report
        print(f"## {name}\n\n{report.markdown()}", flush=True)
        if json_file:
            json_file.write_text(json.dumps({k: asdict(v) for k, v in reports.items()}, indent=1))

    with Rig(proxies, rounds, seconds, soak_seconds, keep_running, *roles, scratch) as rig:
        rig.scratch.chmod(0o755)
        publish("method", _method(rig, skipped))
        chosen = [each for name in names for each in (SPEED if name == "speed" else [name])]
        for name in chosen or DEFAULT:
            print(name, file=sys.stderr)
            try:
                report = SCENARIOS[name](rig)
            except Fault as fault:
                report = Report("Did not run.", runs={name: [Run(faults=[str(fault)])]})
            report.notes += rig.left_out
            rig.left_out.clear()
            publish(name, report)
    if any(report.verdicts for report in reports.values()):
        publish("targets", _summary(reports))
    sys.exit(any(report.flags() for report in reports.values()))


if __name__ == "__main__":
    main(prog_name="python -m bench")
