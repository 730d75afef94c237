"""`modelfs reload`."""

from pathlib import Path

import click

from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.control import client
from modelfs.control.messages import Reload, Reloaded


@click.command()
@click.option("--token-file", metavar="FILE", help="Replaces the service's token credential.")
@json_option
def reload(token_file: str | None, as_json: bool) -> None:
    """Have the daemon read its config file again. A bad file changes nothing."""
    token = None
    if token_file is not None:
        file = Path(token_file)
        token = file.read_text(errors="replace") if file.exists() else ""
    done = client.find(None).call(Reload(token), Reloaded)
    lines = [f"changed: {', '.join(done.applied) or 'nothing'}"]
    if done.waiting:
        lines.append(f"at the next restart: {', '.join(done.waiting)}")
    output.result(as_json, done, lines)
