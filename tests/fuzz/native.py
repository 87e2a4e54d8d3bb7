"""python -m tests.fuzz.native [--seconds N] [TARGET...] runs the targets in native/fuzz, in turn.

It needs cargo-fuzz and Rust's nightly toolchain. An input that fails is kept in the current
directory as crash-native-TARGET-HASH.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.contract.samples import samples
from tests.differential.generator import messages
from tests.fuzz import clients, framing

ROOT = Path(__file__).parents[2]
# The code is safe Rust, so a sanitizer would only slow it. The assertions include overflow checks.
BUILD = ["--sanitizer=none", "--debug-assertions", "--codegen-units=16"]
FRAME_HEADER = 16


def seeds():
    """The inputs that each target starts from."""
    requests, responses = (
        [each.sent for each in messages() if each.kind == kind] for kind in ("request", "response")
    )
    bodies = [each.partition(b"chunked\r\n\r\n")[2] for each in requests]
    frames = samples()["frames"]
    return {
        "requests": framing.REQUESTS + requests,
        "responses": framing.RESPONSES + responses,
        "chunks": framing.CHUNKS + bodies,
        "proxy_header": clients.PROXY_HEADERS,
        "contract": [bytes.fromhex(each["hex"])[FRAME_HEADER:] for each in frames],
        "paths": [b"a/..;b/%2561%2Fc\\d. ", "/\uff41\u0131\u00df\u2025/%EF%BC%8F".encode()],
        "clients": [*clients.FORWARDED, b'for="[::1]:1";by="a,\\"b", For=10.0.0.1'],
    }


def passes(name, inputs, seconds):
    print(f"fuzzing {name}", flush=True)
    options = [f"-max_total_time={seconds}", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
    kept = f"-artifact_prefix={Path.cwd()}/crash-native-{name}-"
    with TemporaryDirectory() as corpus:
        for number, seed in enumerate(inputs):
            Path(corpus, str(number)).write_bytes(seed)
        command = ["cargo", "+nightly", "fuzz", "run", *BUILD, name, corpus, "--", *options, kept]
        return subprocess.call(command, cwd=ROOT / "native") == 0


def main():
    targets = seeds()
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.native")
    parser.add_argument("targets", nargs="*", help=", ".join(targets))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - targets.keys():
        parser.error(f"no target is called {min(unknown)}; there is {', '.join(targets)}")
    # The targets are built with the same versions of its dependencies as the engine is.
    shutil.copy(ROOT / "native/Cargo.lock", ROOT / "native/fuzz")
    names = arguments.targets or targets
    failed = [name for name in names if not passes(name, targets[name], arguments.seconds)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
