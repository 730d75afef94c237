"""The argument and the option that commands share."""

import click

from modelfs import targets

target_argument = click.argument("target", callback=lambda _, __, text: targets.parse(text))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
