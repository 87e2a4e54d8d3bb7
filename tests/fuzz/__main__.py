"""python -m tests.fuzz [--seconds N] [TARGET...] runs the targets under atheris, in turn.

An input that fails is kept in the current directory as crash-TARGET-HASH.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["stickylb"]):
    from tests.fuzz.targets import TARGETS


def fuzz(name, corpus, seconds):
    target, seeds = TARGETS[name]
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix=crash-{name}-", "-timeout=20"]
    atheris.Setup([name, corpus, "-verbosity=0", "-print_final_stats=1", *options], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"no target is called {min(unknown)}; there is {', '.join(TARGETS)}")
    if arguments.corpus:
        fuzz(*arguments.targets, arguments.corpus, arguments.seconds)
    failed = []
    for name in arguments.targets or TARGETS:
        print(f"fuzzing {name}", flush=True)
        with TemporaryDirectory() as corpus:  # a process each, as libFuzzer ends its own
            options = [f"--seconds={arguments.seconds}", f"--corpus={corpus}"]
            if subprocess.call([sys.executable, "-m", "tests.fuzz", name, *options]):
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
