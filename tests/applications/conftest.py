import asyncio
from contextlib import suppress
from subprocess import PIPE

import pytest

from tests.harness.tools import tool


@pytest.fixture
def run(tmp_path):
    """Runs a program that must succeed, away from the user's settings. Gives stdout and stderr."""

    async def run(program, *arguments, stdin=b"", **environment):
        process = await asyncio.create_subprocess_exec(
            *(tool(program), *map(str, arguments)),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1", **environment},
        )
        try:
            out, err = await process.communicate(stdin)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        assert process.returncode == 0, err
        return out, err

    return run
