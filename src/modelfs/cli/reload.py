"""`modelfs reload`."""

from pathlib import Path

import click

from modelfs import text_files
from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.config import SYSTEM_FILE
from modelfs.control import client
from modelfs.control.messages import Reload, Reloaded

TOKEN_FILE = SYSTEM_FILE.with_name("token")


@click.command()
@click.option("--token-file", metavar="FILE", help="Replaces the service's token credential.")
@json_option
def reload(token_file: str | None, as_json: bool) -> None:
    """Have the daemon read its config file again. A bad file changes nothing."""
    token = None if token_file is None else read_token(Path(token_file))
    done = client.find(None).call(Reload(token), Reloaded)
    lines = [f"changed: {', '.join(done.applied) or 'nothing'}"]
    if done.waiting:
        lines.append(f"at the next restart: {', '.join(done.waiting)}")
    output.result(as_json, done, lines)


def read_token(file: Path) -> str:
    """The unit names its token file whether or not there is one. Any other must exist."""
    if file == TOKEN_FILE and _is_absent(file):
        return ""
    return text_files.read(file, "a token")[1]


def _is_absent(file: Path) -> bool:
    """`exists` also denies a file that may not be looked at."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
