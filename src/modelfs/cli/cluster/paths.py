"""The commands for files and folders on the nodes."""

import os
from typing import TYPE_CHECKING, BinaryIO

import click

from modelfs.cli.cluster.options import on_nodes
from modelfs.cli.cluster.results import report
from modelfs.errors import BadInput

if TYPE_CHECKING:
    from modelfs.cluster.nodes import Nodes
    from modelfs.cluster.routes import Route


@click.command()
@on_nodes("1m")
def check(route: Route, timeout: float, as_json: bool) -> None:
    """Check that every mount's source exists on every node."""
    from modelfs.cluster import files

    sources = files.sources(route.cluster)
    results = files.check(route.nodes(), sources, timeout)
    report(results, as_json, ["SOURCES"], lambda found: [f"all {len(found)} exist"])


_side_option = click.option(
    "--container-path/--host-path",
    "in_container",
    default=None,
    help="Whose path it is. By default the mounts tell.",
)
_every_node_option = click.option(
    "--every-node", is_flag=True, help="On Slurm's nodes, instead of its login node."
)


def _writers(route: Route, every_node: bool) -> Nodes:
    return route.nodes() if every_node or route.job else route.front()


@click.command()
@on_nodes("1m")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@_side_option
@_every_node_option
def mkdir(
    route: Route,
    paths: tuple[str, ...],
    in_container: bool | None,
    every_node: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Create folders on the cluster, with their parents."""
    from modelfs.cluster import files

    folders = [files.locate(route.cluster, path, in_container) for path in paths]
    results = files.make_folders(_writers(route, every_node), folders, timeout)
    report(results, as_json, ["FOLDERS"], lambda made: [", ".join(made)])


@click.command("push-config")
@on_nodes("1m")
@click.argument("config", type=click.File("rb"))
@click.argument("dest")
@_side_option
@_every_node_option
def push_config(
    route: Route,
    config: BinaryIO,
    dest: str,
    in_container: bool | None,
    every_node: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Write a file on the cluster, atomically and byte for byte.

    CONFIG may be - for standard input. A DEST that ends in / is a folder.
    """
    from modelfs.cluster import files

    if len(content := config.read(files.MAX_CONFIG + 1)) > files.MAX_CONFIG:
        raise BadInput(f"{config.name} is over 4 MiB, too large for a config")
    if dest.endswith("/"):
        if config.fileno() == 0:
            raise BadInput(f"{dest} is a folder", "give standard input a file's name")
        dest += os.path.basename(config.name)
    file, mode = files.locate(route.cluster, dest, in_container), os.fstat(config.fileno()).st_mode
    results = files.write(_writers(route, every_node), file, content, mode, timeout)
    report(results, as_json, ["FILE"], lambda written: written)
