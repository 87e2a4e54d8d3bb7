"""Run as a script, it cleans up after the demo, however the demo ends.

It makes the temporary directory and leads the process group of all that the demo starts. Its
standard input is a pipe from the demo, which the kernel closes even on SIGKILL.
"""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress


def main() -> None:
    group, directory = os.getpid(), tempfile.mkdtemp(prefix="stickylb-demo-")
    with suppress(BrokenPipeError):
        os.write(1, os.fsencode(directory) + b"\n")
    sys.stdin.read()
    if os.fork():
        os.wait()  # the child kills this process with the rest of the group
    else:
        os.setsid()
        os.killpg(group, signal.SIGKILL)
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
