"""`modelfs unpin`, `rm` and `refresh`."""

import click

from modelfs.cli import output
from modelfs.cli.options import json_option, target_argument
from modelfs.control import client
from modelfs.control.messages import Model, Refresh, Refreshed, Remove, Removed, Unpin
from modelfs.errors import Busy
from modelfs.targets import Target
from modelfs.units import format_size


@click.command()
@target_argument
@json_option
def unpin(target: Target, as_json: bool) -> None:
    """Let a model or an engine be evicted again.

    Without a revision, this unpins every revision.
    """
    models = client.find(target.mount).call(Unpin(target.path), list[Model])
    lines = [f"unpinned {output.revision(model.repo, model.commit)}" for model in models]
    output.result(as_json, models, lines or ["nothing was pinned"])


@click.command()
@target_argument
@json_option
def rm(target: Target, as_json: bool) -> None:
    """Remove a model or an engine from the cache.

    Without a revision, this removes every revision. What is open or pinned is kept.
    """
    removal = client.find(target.mount).call(Remove(target.path), Removed)
    report_removal(removal, "removed", as_json)


def report_removal(removal: Removed, verb: str, as_json: bool) -> None:
    lines = [f"{verb} {name}" for name in removal.removed]
    output.result(as_json, removal, [*lines, f"freed {format_size(removal.freed)}"])
    for kept in removal.kept:
        output.note(f"modelfs: kept {kept.path}: {kept.reason}")
    if removal.kept:
        raise click.exceptions.Exit(Busy.exit_code)


@click.command()
@target_argument
@json_option
def refresh(target: Target, as_json: bool) -> None:
    """Move a branch to its newest commit now, or ask a store again."""
    moved = client.find(target.mount).call(Refresh(target.path), Refreshed)
    name = f"{moved.repo}@{moved.rev}" if moved.rev else moved.repo
    new = moved.new[: output.SHORT_COMMIT]
    lines = [f"{name} is up to date at {new}"]
    if moved.old and moved.old != moved.new:
        lines = [f"{name} moved from {moved.old[: output.SHORT_COMMIT]} to {new}"]
        if moved.old_pinned:
            lines.append(f"the pin stays on {output.revision(moved.repo, moved.old)}")
    output.result(as_json, moved, lines)
