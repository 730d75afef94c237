"""The arguments and options that commands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from modelfs import targets

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Callback = Callable[..., None]


def parse_target(context: click.Context, _: click.Parameter, text: str) -> targets.Target | None:
    return None if context.resilient_parsing else targets.parse(text)


def complete_target(context: click.Context, _: object, word: str) -> list[CompletionItem]:
    from modelfs.cli import completion

    return completion.targets(context.command_path, word)


def complete_recipe(_: click.Context, __: object, word: str) -> list[CompletionItem]:
    from modelfs.cli import completion

    return completion.recipes(word)


def fetch_options(command: Callback) -> Callback:
    """Of `prefetch` and `pin`, on one host and on a cluster."""
    instead = "Take these files instead of what a loader needs. Repeatable."
    for option in (
        click.option("--dry-run", is_flag=True, help="Show what is missing, and fetch nothing."),
        click.option("--force", is_flag=True, help="Fetch again what is already cached."),
        click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out. Repeatable."),
        click.option("--include", multiple=True, metavar="PATTERN", help=instead),
    ):
        command = option(command)
    return command


target_argument = click.argument("target", callback=parse_target, shell_complete=complete_target)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
