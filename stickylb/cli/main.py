"""The `stickylb` command."""

import signal
from pathlib import Path

import click

from stickylb import __version__
from stickylb.config.faults import ConfigError
from stickylb.config.loading import load


@click.group()
@click.version_option(__version__, prog_name="stickylb")
def main() -> None:
    """A sticky-session HTTP load balancer whose instances agree on where each client goes."""


@main.command()
@click.option("-c", "--config", type=click.Path(path_type=Path), default="lb.yaml")
def run(config: Path) -> None:
    """Serve. SIGHUP reloads; SIGTERM and SIGINT finish what is in flight."""
    # Held until there is something to handle them, so that an early SIGHUP does not kill us.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        settings = load(config)
    except ConfigError as error:
        click.echo(error, err=True)
        raise SystemExit(2) from None
    from stickylb.runtime import control

    control.run(config, settings)
