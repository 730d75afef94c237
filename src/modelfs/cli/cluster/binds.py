"""The commands that need only the cluster file's mounts."""

import os
import shlex
from pathlib import Path

import click

from modelfs.cli import output
from modelfs.cli.cluster.options import cluster_file, file_option, load
from modelfs.cli.options import json_option


@click.group(invoke_without_command=True)
@file_option
@click.option("--docker", is_flag=True, help="Print only the flags of `docker run`.")
@click.option("--pyxis", is_flag=True, help="Print only the flag of `srun`.")
@json_option
@click.pass_context
def mounts(context: click.Context, /, file: str | None, as_json: bool, **asked: bool) -> None:
    """Print the cluster's mounts as flags for Docker and pyxis."""
    if context.invoked_subcommand:
        return
    from modelfs.cluster import binds

    found = load(file).mounts()
    makers = {"docker": binds.docker_flags, "pyxis": binds.pyxis_flags}
    chosen = [tool for tool in makers if asked[tool]] or list(makers)
    flags = {tool: makers[tool](found) for tool in chosen}
    if as_json or len(flags) > 1:
        rows = [(tool, shlex.join(words)) for tool, words in flags.items()]
        output.result(as_json, flags, output.table(rows))
    else:
        click.echo(os.fsencode(shlex.join(*flags.values())))


@mounts.command()
@file_option
@click.argument("entries", nargs=-1, required=True, metavar="SOURCE:DEST[:OPTIONS]...")
@json_option
@click.pass_context
def add(context: click.Context, file: str | None, entries: tuple[str, ...], as_json: bool) -> None:
    """Add mounts to the cluster file, unless it has them. Nothing else in it changes."""
    from modelfs.cluster import editing

    assert context.parent
    added = editing.add_mounts(cluster_file(file), entries)
    lines = [f"added {entry}" for entry in added] or ["already there"]
    output.result(as_json or context.parent.params["as_json"], {"added": added}, lines)


@click.command()
@file_option
@click.option("--to-container", is_flag=True, help="PATH is the host's.")
@click.option("--to-host", is_flag=True, help="PATH is the container's.")
@click.argument("text", metavar="PATH")
@json_option
def path(file: str | None, to_container: bool, to_host: bool, text: str, as_json: bool) -> None:
    """Print a path as the other side of the mounts sees it."""
    from modelfs.cluster import binds

    if to_container == to_host:
        raise click.UsageError("Give either --to-container or --to-host.")
    translate = binds.to_container if to_container else binds.to_host
    found = translate(load(file).mounts(), binds.absolute(text))
    output.path(as_json, {"path": str(found)}, Path(found))
