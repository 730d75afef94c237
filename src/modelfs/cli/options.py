"""The argument and the option that commands share."""

import click

from modelfs import targets


def parse_target(_: click.Context, __: click.Parameter, text: str) -> targets.Target:
    return targets.parse(text)


target_argument = click.argument("target", callback=parse_target)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
