"""python -m tests.chaos [--seeds A-B] [--seconds N] [--engine NAME] [--overload-only].

It takes root on Linux.
"""

import argparse
import asyncio
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from math import inf
from pathlib import Path

from tests.chaos.checks import breaches, seconds_to_agree
from tests.chaos.cookies import explain_cookie_moves
from tests.chaos.history import BY_ADDRESS, BY_OUR_COOKIE, LEARNING, RENEWALS
from tests.chaos.moves import explain_moves
from tests.chaos.run import failure, run
from tests.chaos.schedule import schedule
from tests.harness.engines import MIXES
from tests.harness.namespaces import own_network


def seeds(text):
    first, _, last = text.partition("-")
    if found := range(int(first), int(last or first) + 1):
        return found
    raise ValueError(text)


def _summary(counts, moves, agreement):
    figures = ", ".join(f"{count} {name}" for name, count in counts.items())
    causes = ", ".join(f"{cause} {count}" for cause, count in sorted(moves.items()))
    agreed = "never agreed" if agreement == inf else f"agreed within {agreement:.1f} s"
    return f"{figures}; moves: {causes or 0}; {agreed}"


def _moves(history):
    kinds = {
        "address": explain_moves(history, [BY_ADDRESS]),
        "learned": explain_moves(history, LEARNING),
        "cookie": explain_cookie_moves(history),
    }
    return Counter(
        {f"{kind}/{cause}": n for kind, (moves, _) in kinds.items() for cause, n in moves.items()}
    )


def _sessions(history, pools):
    return len({each.client for each in history.requests if each.pool in pools and each.given})


def _logged(history, words):
    return sum(log.count(words) for log in history.logs.values())


async def _until_signalled(coroutine):
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    return await coroutine


def _attempt(seed, seconds, engine, overload_only):
    """The history, if the run came to its end, and whether it passed."""
    with own_network(refused=sys.exit) as network:
        directory = Path(tempfile.mkdtemp(prefix=f"stickylb-chaos-{seed}-"))
        try:
            running = run(seed, seconds, directory, network, engine, overload_only)
            history = asyncio.run(_until_signalled(running))
            faults, found = history.faults, breaches(history)
        except asyncio.CancelledError:
            shutil.rmtree(directory)
            sys.exit("interrupted")
        except Exception:
            history, faults = None, schedule(seed, seconds, overload_only)
            found = {"the run broke off, so its times are as planned": [traceback.format_exc()]}
    if found:
        print(failure(seed, seconds, engine, faults, found, overload_only))
        (directory / "history.pickle").write_bytes(pickle.dumps(history))
        print(f"  logs and records: {directory}")
    else:
        shutil.rmtree(directory)
    return history, not found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--seeds", type=seeds, default="1-20", help="N or A-B (default: 1-20)")
    parser.add_argument("--seconds", type=float, default=22, help="of faults (default: 22)")
    parser.add_argument("--engine", choices=MIXES, help="(default: the seeds take them in turn)")
    parser.add_argument(
        "--overload-only",
        action="store_true",
        help="only bursts, and backends that are slow, hang or reset",
    )
    options = parser.parse_args()
    if not 4 <= options.seconds <= 300:
        parser.error("--seconds must be from 4 to 300")
    totals, all_moves, slowest, failed = Counter(), Counter(), 0.0, []
    for seed in options.seeds:
        engine = options.engine or MIXES[seed % len(MIXES)]
        history, passed = _attempt(seed, options.seconds, engine, options.overload_only)
        failed += [] if passed else [seed]
        if history is not None:
            counts = {
                "faults": len(history.faults),
                "of them in place": len(history.faults_of(*RENEWALS)),
                "requests": len(history.requests),
                "POSTs": sum(request.kind == "post" for request in history.requests),
                "learned sessions": _sessions(history, LEARNING),
                "cookie sessions": _sessions(history, [BY_OUR_COOKIE]),
                "visible errors": sum(request.error is not None for request in history.requests),
                "of them refusals": sum(request.error == "503" for request in history.requests),
                "times called busy": _logged(history, "backend is busy"),
                "times called failing": _logged(history, "backend is failing"),
            }
            moves, agreement = _moves(history), seconds_to_agree(history) or inf
            print(f"seed {seed}, {engine}: {_summary(counts, moves, agreement)}", flush=True)
            totals.update(counts)
            all_moves, slowest = all_moves + moves, max(slowest, agreement)
    if len(options.seeds) > 1:
        print(f"{len(options.seeds)} seeds: {_summary(totals, all_moves, slowest)}")
    return f"failed seeds: {', '.join(map(str, failed))}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
