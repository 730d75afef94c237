"""`modelfs cluster`. Its package is imported late, so that the other commands start without it."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

from modelfs import targets
from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.errors import BadInput, ModelfsError, printable
from modelfs.units import format_size, parse_duration

if TYPE_CHECKING:
    from modelfs.cluster.description import Cluster
    from modelfs.cluster.fleet import Answer, Status
    from modelfs.cluster.nodes import Nodes, Results
    from modelfs.cluster.routes import Route
    from modelfs.control.messages import Fetched

T = TypeVar("T")
Callback = Callable[..., None]

_WEEK = 7 * 86400


def _seconds(_: click.Context, __: click.Parameter, text: str) -> float:
    if not 0 < (seconds := parse_duration(text)) <= _WEEK:
        raise click.BadParameter("it must be over 0, and at most 7 days")
    return seconds


def _duration_option(name: str, default: str, about: str) -> Callable[[Callback], Callback]:
    return click.option(
        name, default=default, show_default=True, metavar="TIME", callback=_seconds, help=about
    )


_file_option = click.option(
    "-c", "--cluster", "file", metavar="FILE", help="A cluster's YAML, or a list of hosts."
)


def _file(given: str | None) -> Path:
    if not (name := given or os.environ.get("MODELFS_CLUSTER")):
        raise BadInput("no cluster is named", "give --cluster FILE, or set MODELFS_CLUSTER")
    return Path(os.path.expanduser(name))


def _load(file: str | None, listed: Sequence[str] = ()) -> Cluster:
    from modelfs.cluster import description, hosts

    chosen = hosts.parse_list(line for text in listed for line in text.split("\n"))
    if listed and not chosen:
        raise BadInput("--hosts names no host")
    if chosen and not file and not os.environ.get("MODELFS_CLUSTER"):
        return description.Cluster("--hosts", chosen)
    found = description.parse(description.read(name := _file(file))[1], str(name))
    return dataclasses.replace(found, hosts=chosen or found.hosts)


def _on_nodes(default_timeout: str) -> Callable[[Callback], Callback]:
    """The options of a command that reaches nodes. It gets `route`, `timeout` and `as_json`."""

    def decorate(command: Callback) -> Callback:
        @_file_option
        @click.option("--hosts", multiple=True, metavar="LIST", help="Such as a,b or gpu[01-04].")
        @click.option("--job", default="", metavar="ID", help="Use this running Slurm job's nodes.")
        @click.option(
            "--ssh-config",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="Use this instead of ~/.ssh/config.",
        )
        @_duration_option("--timeout", default_timeout, "How long a node may work.")
        @_duration_option("--queue-timeout", "1m", "How long to wait for a busy Slurm node.")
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

            command(Route(_load(file, hosts), ssh_config, job.strip(), queue_timeout), **rest)

        return with_route

    return decorate


def _report(
    results: Results[T],
    as_json: bool,
    header: Sequence[str],
    cells: Callable[[T], Sequence[str]],
    document: Callable[[T], object] = lambda result: result,
) -> None:
    """A row for each node. The exit code is that of the failures, or 1 if they differ."""
    failures = {name: got for name, got in results.items() if isinstance(got, ModelfsError)}
    nodes, rows = [], [("NODE", "RESULT", *header)]
    for name, got in results.items():
        if isinstance(got, ModelfsError):
            nodes.append({"node": name, "ok": False, "error": output.describe(got)})
            rows.append((name, "failed", *("" for _ in header)))
        else:
            nodes.append({"node": name, "ok": True, "result": document(got)})
            rows.append((name, "ok", *map(printable, cells(got))))
    heading, *lines = output.table(rows)
    lines = [
        f"{line}  {failures[name]}" if name in failures else line
        for name, line in zip(results, lines, strict=True)
    ]
    output.result(as_json, {"nodes": nodes}, [heading, *lines])
    if failures:
        output.note(f"modelfs: {len(failures)} of {output.count(len(results), 'node')} failed")
        code, *others = {failure.exit_code for failure in failures.values()}
        raise click.exceptions.Exit(1 if others else code)


@click.group()
def cluster() -> None:
    """Work on many hosts at once, over SSH or Slurm.

    A cluster is a NeMo-Run style YAML or a list of hosts, named by --cluster or MODELFS_CLUSTER.
    """


def _fetch_command(name: str, summary: str) -> None:
    @cluster.command(name, help=summary)
    @_on_nodes("2h")
    @click.argument("target")
    @click.option("--include", multiple=True, metavar="PATTERN", help=f"As for `modelfs {name}`.")
    @click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out. Repeatable.")
    @click.option("--force", is_flag=True, help="Fetch again what is already cached.")
    @click.option("--dry-run", is_flag=True, help="Show what each node lacks, and fetch nothing.")
    @_duration_option("--publish-timeout", "30m", "How long the rest wait for the shared tier.")
    def command(
        route: Route,
        target: str,
        include: tuple[str, ...],
        exclude: tuple[str, ...],
        force: bool,
        dry_run: bool,
        publish_timeout: float,
        timeout: float,
        as_json: bool,
    ) -> None:
        from modelfs.cluster.fleet import Fleet
        from modelfs.cluster.nodes import succeeded

        if (target := target.strip()).startswith((".", "~")):
            raise BadInput(f"{target} is relative to this machine", "give the path on the nodes")
        if not target.startswith("/"):
            targets.parse(target)
        words = [*(f"--include={p}" for p in include), *(f"--exclude={p}" for p in exclude)]
        words += ["--force"] * force + ["--dry-run"] * dry_run + ["--", target]
        results = Fleet(route.cluster, route.nodes()).fetch(
            name, words, timeout, None if dry_run else publish_timeout, output.note
        )
        commits = {answer.value.commit for answer in succeeded(results).values()}
        if len(commits) > 1:
            output.note(
                f"modelfs: the nodes hold {len(commits)} different commits; "
                "name one as owner/name@COMMIT, or run `modelfs refresh` on them"
            )
        header = ("MODEL", "FILES", "SIZE", "TO FETCH" if dry_run else "FETCHED", "STATE")
        _report(results, as_json, header, lambda got: _fetched(got.value, force), _document)
        if len(commits) > 1:
            raise click.exceptions.Exit(ModelfsError.exit_code)


_fetch_command("prefetch", "Fetch a model, or build an engine, on every node.")
_fetch_command("pin", "Fetch like prefetch, and keep it from eviction on every node.")


def _document(answer: Answer[Any]) -> object:
    return answer.document


def _fetched(fetched: Fetched, force: bool) -> tuple[str, ...]:
    return (
        output.revision(fetched.repo, fetched.commit),
        str(len(fetched.files)),
        format_size(sum(file.size for file in fetched.files)),
        format_size(sum(file.size for file in fetched.files if force or not file.cached)),
        "pinned" if fetched.pinned else "",
    )


@cluster.command()
@_on_nodes("1m")
def status(route: Route, timeout: float, as_json: bool) -> None:
    """Show every node's read path, cache and shared tier."""
    from modelfs.cluster.fleet import Fleet

    nodes = route.nodes()
    results = Fleet(route.cluster, nodes).status(nodes.names, timeout)
    header = ("VERSION", "READ PATH", "USED", "MODELS", "FETCHING", "SHARED")
    _report(results, as_json, header, lambda got: _state(got.value), _document)


def _state(state: Status) -> tuple[str, ...]:
    shared = "-"
    if tier := state.shared:
        shared = f"{tier.url}, {tier.uploading} to upload" if tier.publish else tier.url
    use = f"{format_size(state.used)} of {format_size(state.limit)}"
    return state.version, state.read_path, use, str(state.models), str(len(state.transfers)), shared


@cluster.command()
@_on_nodes("1m")
def check(route: Route, timeout: float, as_json: bool) -> None:
    """Check that every mount's source exists on every node."""
    from modelfs.cluster import files

    sources = files.sources(route.cluster)
    results = files.check(route.nodes(), sources, timeout)
    _report(results, as_json, ["SOURCES"], lambda found: [f"all {len(found)} exist"])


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


@cluster.command()
@_on_nodes("1m")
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
    _report(results, as_json, ["FOLDERS"], lambda made: [", ".join(made)])


@cluster.command("push-config")
@_on_nodes("1m")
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
    _report(results, as_json, ["FILE"], lambda written: written)


@cluster.group(invoke_without_command=True)
@_file_option
@click.option("--docker", is_flag=True, help="Print only the flags of `docker run`.")
@click.option("--pyxis", is_flag=True, help="Print only the flag of `srun`.")
@json_option
@click.pass_context
def mounts(context: click.Context, /, file: str | None, as_json: bool, **asked: bool) -> None:
    """Print the cluster's mounts as flags for Docker and pyxis."""
    if context.invoked_subcommand:
        return
    from modelfs.cluster import binds

    found = _load(file).mounts()
    makers = {"docker": binds.docker_flags, "pyxis": binds.pyxis_flags}
    chosen = [tool for tool in makers if asked[tool]] or list(makers)
    flags = {tool: makers[tool](found) for tool in chosen}
    if as_json or len(flags) > 1:
        rows = [(tool, shlex.join(words)) for tool, words in flags.items()]
        output.result(as_json, flags, output.table(rows))
    else:
        click.echo(os.fsencode(shlex.join(*flags.values())))


@mounts.command()
@_file_option
@click.argument("entries", nargs=-1, required=True, metavar="SOURCE:DEST[:OPTIONS]...")
@json_option
@click.pass_context
def add(context: click.Context, file: str | None, entries: tuple[str, ...], as_json: bool) -> None:
    """Add mounts to the cluster file, unless it has them. Nothing else in it changes."""
    from modelfs.cluster import editing

    assert context.parent
    before = context.parent.params
    added = editing.add_mounts(_file(file or before["file"]), entries)
    lines = [f"added {entry}" for entry in added] or ["already there"]
    output.result(as_json or before["as_json"], {"added": added}, lines)


@cluster.command()
@_file_option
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
    found = translate(_load(file).mounts(), binds.absolute(text))
    output.path(as_json, {"path": str(found)}, Path(found))
