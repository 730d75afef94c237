"""`modelfs engine`."""

import re
import time
from collections.abc import Iterator

import click
from msgspec.structs import replace

from modelfs.cli import manage, output, progress
from modelfs.cli.options import (
    complete_recipe,
    complete_target,
    json_option,
    parse_target,
    target_argument,
)
from modelfs.control import client, messages
from modelfs.control.messages import Engine, Log
from modelfs.errors import BadInput, printable
from modelfs.targets import SHORT_HASH, Target
from modelfs.units import format_size

_POLL = 0.2  # seconds
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@click.group()
def engine() -> None:
    """Engines: models converted or compiled on first read.

    A TARGET is an engine's path, its hash, or the hash's first 12 or more digits.
    """


@engine.command()
@click.argument("recipe", shell_complete=complete_recipe)
@click.argument("model", callback=parse_target, shell_complete=complete_target)
@click.option(
    "-o", "--option", "options", multiple=True, metavar="KEY=VALUE", help="Set one. Repeatable."
)
@json_option
def add(recipe: str, model: Target, options: tuple[str, ...], as_json: bool) -> None:
    """Print an engine's path, and build nothing."""
    request = messages.AddEngine(recipe, model.path, dict(map(_option, options)))
    daemon = client.find(model.mount)
    _print_path(daemon, daemon.call(request, Engine), as_json)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise BadInput(f"{text!r} is not an option", "write -o key=value")
    return key, value


@engine.command()
@target_argument
@click.option("--force", is_flag=True, help="Build again what is already built.")
@json_option
def build(target: Target, force: bool, as_json: bool) -> None:
    """Build an engine now, wait for it, and print its path."""
    daemon = client.find(target.mount)
    with progress.display() as on_progress:
        built = daemon.call(messages.BuildEngine(target.path, force), Engine, on_progress)
    _print_path(daemon, built, as_json)


def _print_path(daemon: client.Client, found: Engine, as_json: bool) -> None:
    output.path(as_json, _placed(daemon, found), daemon.folder() / found.path)


def _placed(daemon: client.Client, found: Engine) -> Engine:
    return replace(found, path=str(daemon.folder() / found.path))


@engine.command()
@json_option
def ls(as_json: bool) -> None:
    """List the engines that this host knows, built or not."""
    daemon = client.find()
    engines = daemon.call(messages.ListEngines(), list[Engine])
    engines.sort(key=lambda found: -(found.last_used or 0))
    header = ("ENGINE", "RECIPE", "MODEL", "SIZE", "BUILD", "USED", "STATE", "OPTIONS")
    lines = output.table([header, *map(_row, engines)], right=(3, 4))
    output.result(as_json, [_placed(daemon, found) for found in engines if as_json], lines)


def _row(found: Engine) -> tuple[str, ...]:
    states = [found.state, "pinned" if found.pinned else "", "private" if found.private else ""]
    return (
        found.hash[:SHORT_HASH],
        found.recipe,
        output.revision(found.repo, found.commit),
        format_size(found.size) if found.size else "-",
        "-" if found.seconds is None else output.span(found.seconds),
        output.ago(found.last_used),
        ", ".join(filter(None, states)),
        " ".join(f"{key}={value}" for key, value in found.options.items() if value != ""),
    )


@engine.command()
@target_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the build ends.")
@json_option
def log(target: Target, follow: bool, as_json: bool) -> None:
    """Print what the builder wrote in the last build."""
    pieces = _pieces(client.find(target.mount), target, follow)
    if as_json:
        whole = list(pieces)
        output.result(as_json, replace(whole[-1], text="".join(p.text for p in whole)), ())
        return
    for piece in pieces:
        lines = re.split(r"\r\n?|\n", _COLOUR.sub("", piece.text).expandtabs())
        click.echo("\n".join(map(printable, lines)), nl=False)


def _pieces(daemon: client.Client, target: Target, follow: bool) -> Iterator[Log]:
    start = 0
    while True:
        yield (piece := daemon.call(messages.EngineLog(target.path, start), Log))
        if not (follow and piece.active):
            return
        start = piece.end
        time.sleep(_POLL)


@engine.command()
@target_argument
@json_option
def forget(target: Target, as_json: bool) -> None:
    """Remove an engine, and what would build it again."""
    removal = client.find(target.mount).call(messages.ForgetEngine(target.path), messages.Removed)
    manage.report_removal(removal, "forgot", as_json)
