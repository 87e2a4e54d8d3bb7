"""The commands in this process, which saves starting Python for each."""

import asyncio

from click.testing import CliRunner

from stickylb.cli.main import main
from tests.harness.balancers import Finished


def cli(*arguments, stdin=None, **environment):
    result = CliRunner().invoke(
        main,
        list(map(str, arguments)),
        input=stdin,
        env={"STICKYLB_TOKEN": None, **environment},
        catch_exceptions=False,
        prog_name="stickylb",
    )
    return Finished(result.exit_code, result.stdout, result.stderr)


async def at(balancer, *arguments, **options):
    """On a thread, as the backends need the test's loop. One at a time: it swaps sys.stdout."""
    return await asyncio.to_thread(cli, *arguments, "--admin", balancer.admin, **options)


def rows(output):
    return [line.split() for line in output.splitlines()]
