"""The arguments and the option that commands share."""

from typing import TYPE_CHECKING

import click

from modelfs import targets

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def parse_target(context: click.Context, _: click.Parameter, text: str) -> targets.Target | None:
    return None if context.resilient_parsing else targets.parse(text)


def complete_target(context: click.Context, _: object, word: str) -> "list[CompletionItem]":
    from modelfs.cli import completion

    return completion.targets(context.command_path, word)


def complete_recipe(_: click.Context, __: object, word: str) -> "list[CompletionItem]":
    from modelfs.cli import completion

    return completion.recipes(word)


target_argument = click.argument("target", callback=parse_target, shell_complete=complete_target)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
