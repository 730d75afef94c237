"""`modelfs install`."""

import click

from modelfs.cli import output


@click.command()
@click.option("--uninstall", is_flag=True, help="Undo it, keeping the cache, config and token.")
@click.option("--no-start", is_flag=True, help="Enable the service, and do not start it now.")
def install(uninstall: bool, no_start: bool) -> None:
    """Set up the systemd service, /models and /engines."""
    from modelfs import service

    for step in service.uninstall() if uninstall else service.install(start=not no_start):
        output.say(step)
