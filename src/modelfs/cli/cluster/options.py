"""Which cluster a command means, and how it reaches the nodes."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from modelfs.cli.options import Callback, json_option
from modelfs.errors import BadInput
from modelfs.units import parse_duration

if TYPE_CHECKING:
    from modelfs.cluster.description import Cluster

_WEEK = 7 * 86400


def _seconds(_: click.Context, __: click.Parameter, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except BadInput as error:
        raise click.BadParameter(str(error)) from None
    if not 0 < seconds <= _WEEK:
        raise click.BadParameter("it must be over 0, and at most 7 days")
    return seconds


def duration_option(name: str, default: str, about: str) -> Callable[[Callback], Callback]:
    return click.option(
        name, default=default, show_default=True, metavar="TIME", callback=_seconds, help=about
    )


def _named_file(context: click.Context, _: click.Parameter, given: str | None) -> str | None:
    """The option may also come before a subcommand's name."""
    outer = context.parent.params.get("file") if context.parent else None
    return given or outer or os.environ.get("MODELFS_CLUSTER")


file_option = click.option(
    *("-c", "--cluster", "file"),
    metavar="FILE",
    callback=_named_file,
    help="A cluster's YAML, or a list of hosts.",
)


def cluster_file(name: str | None) -> Path:
    if not name:
        raise BadInput("no cluster is named", "give --cluster FILE, or set MODELFS_CLUSTER")
    return Path(os.path.expanduser(name))


def load(file: str | None, listed: Sequence[str] = ()) -> Cluster:
    from modelfs.cluster import description, hosts

    chosen = hosts.parse_list(line for text in listed for line in text.split("\n"))
    if listed and not chosen:
        raise BadInput("--hosts names no host")
    if chosen and not file:
        return description.Cluster("--hosts", chosen)
    found = description.parse(description.read(name := cluster_file(file))[1], str(name))
    return dataclasses.replace(found, hosts=chosen or found.hosts)


def on_nodes(default_timeout: str) -> Callable[[Callback], Callback]:
    """The options of a command that reaches nodes. It gets `route`, `timeout` and `as_json`."""

    def decorate(command: Callback) -> Callback:
        @file_option
        @click.option("--hosts", multiple=True, metavar="LIST", help="Such as a,b or gpu[01-04].")
        @click.option("--job", default="", metavar="ID", help="Use this running Slurm job's nodes.")
        @click.option(
            "--ssh-config",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="Use this instead of ~/.ssh/config.",
        )
        @duration_option("--timeout", default_timeout, "How long a node may work.")
        @duration_option("--queue-timeout", "1m", "How long to wait for a busy Slurm node.")
        @json_option
        @functools.wraps(command)
        def with_route(
            file: str | None,
            hosts: tuple[str, ...],
            job: str,
            ssh_config: Path | None,
            queue_timeout: float,
            **rest: Any,
        ) -> None:
            from modelfs.cluster.routes import Route

            command(Route(load(file, hosts), ssh_config, job.strip(), queue_timeout), **rest)

        return with_route

    return decorate
