"""`stickylb`, with one method of control that fails on demand.

    python -m tests.harness.faulty MODULE:CLASS.METHOD DIRECTORY run ...

It fails while DIRECTORY has a file `broken`. While it has `mended`, a call makes the file
`called`.
"""

import inspect
import pkgutil
import sys
from pathlib import Path

from stickylb.cli.main import main


def inject(target, directory):
    owner, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    real = getattr(owner, name)

    def before():
        if (directory / "broken").exists():
            raise RuntimeError("injected")
        if (directory / "mended").exists():
            (directory / "called").touch()

    def plain(*arguments, **options):
        before()
        return real(*arguments, **options)

    async def awaited(*arguments, **options):
        before()
        return await real(*arguments, **options)

    setattr(owner, name, awaited if inspect.iscoroutinefunction(real) else plain)


if __name__ == "__main__":
    inject(sys.argv[1], Path(sys.argv[2]))
    main(sys.argv[3:], prog_name="stickylb")
