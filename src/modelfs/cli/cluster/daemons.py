"""The commands that ask each node's daemon."""

from typing import TYPE_CHECKING, Any

import click

from modelfs import targets
from modelfs.cli import output
from modelfs.cli.cluster.options import duration_option, on_nodes
from modelfs.cli.cluster.results import report
from modelfs.cli.options import fetch_options
from modelfs.errors import BadInput, ModelfsError
from modelfs.names import STORES
from modelfs.units import format_size

if TYPE_CHECKING:
    from modelfs.cluster.fleet import Answer, Status
    from modelfs.cluster.routes import Route
    from modelfs.control.messages import Fetched


def _fetch_command(name: str, summary: str) -> click.Command:
    @click.command(name, help=summary)
    @on_nodes("2h")
    @click.argument("target")
    @fetch_options
    @duration_option("--publish-timeout", "30m", "How long the rest wait for the shared tier.")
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
        of_store = not target.startswith("/") and targets.parse(target).path[0] == STORES
        words = [*(f"--include={p}" for p in include), *(f"--exclude={p}" for p in exclude)]
        words += ["--force"] * force + ["--dry-run"] * dry_run + ["--", target]
        results = Fleet(route.cluster, route.nodes()).fetch(
            name, words, timeout, None if dry_run or of_store else publish_timeout, output.note
        )
        commits = {answer.value.commit for answer in succeeded(results).values()}
        if len(commits) > 1:
            output.note(
                f"modelfs: the nodes hold {len(commits)} different commits; "
                "name one as owner/name@COMMIT, or run `modelfs refresh` on them"
            )
        header = ("MODEL", "FILES", "SIZE", "TO FETCH" if dry_run else "FETCHED", "STATE")
        report(results, as_json, header, lambda got: _fetched(got.value, force), _document)
        if len(commits) > 1:
            raise click.exceptions.Exit(ModelfsError.exit_code)

    return command


prefetch = _fetch_command("prefetch", "Fetch a model, or build an engine, on every node.")
pin = _fetch_command("pin", "Fetch like prefetch, and keep it from eviction on every node.")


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


@click.command()
@on_nodes("1m")
def status(route: Route, timeout: float, as_json: bool) -> None:
    """Show every node's read path, cache and shared tier."""
    from modelfs.cluster.fleet import Fleet

    nodes = route.nodes()
    results = Fleet(route.cluster, nodes).status(nodes.names, timeout)
    header = ("VERSION", "READ PATH", "USED", "MODELS", "FETCHING", "SHARED")
    report(results, as_json, header, lambda got: _state(got.value), _document)


def _state(state: Status) -> tuple[str, ...]:
    shared = "-"
    if tier := state.shared:
        shared = f"{tier.url}, {tier.uploading} to upload" if tier.publish else tier.url
    use = f"{format_size(state.used)} of {format_size(state.limit)}"
    return state.version, state.read_path, use, str(state.models), str(len(state.transfers)), shared
