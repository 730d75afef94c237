"""`modelfs ls`, `status`, `why` and `path`: the commands that change nothing."""

import click
import msgspec

from modelfs import targets
from modelfs.cli import output
from modelfs.cli.options import complete_target, json_option, target_argument
from modelfs.control import client, messages
from modelfs.targets import Target
from modelfs.units import format_size


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the models on this host, most recently used first."""
    models = client.find().call(messages.ListModels(), list[messages.Model])
    header = ("MODEL", "COMMIT", "REFS", "CACHED", "SIZE", "USED", "STATE")
    output.result(as_json, models, output.table([header, *map(_model_row, models)], right=(3, 4)))


def _model_row(model: messages.Model) -> tuple[str, ...]:
    states = [
        "pinned" if model.pinned else "",
        "imported" if model.imported else "",
        "private" if model.private else "",
        "blocked" if model.blocked else "",
        f"{model.open_files} open" if model.open_files else "",
        *(
            f"newer commit {ref.newer[: output.SHORT_COMMIT]} waits on {ref.name}"
            for ref in model.refs
            if ref.newer
        ),
    ]
    return (
        model.repo,
        model.commit[: output.SHORT_COMMIT],
        ",".join(ref.name for ref in model.refs) or "-",
        format_size(model.cached),
        format_size(model.size),
        output.ago(model.last_used),
        ", ".join(filter(None, states)),
    )


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the read path, the cache's use and running transfers."""
    state = client.find().call(messages.GetStatus(), messages.Status)
    use = f"{format_size(state.used)} of {format_size(state.limit)}"
    rows = [
        ("mount", state.mount),
        ("daemon", f"modelfs {state.version}, pid {state.pid}"),
        ("hub", f"{state.endpoint} (offline)" if state.offline else state.endpoint),
        *([("shared", _shared(state.shared))] if state.shared else []),
        ("read path", f"{state.read_path}: {state.read_path_reason}"),
        ("cache", state.cache_dir),
        ("used", f"{use}, with {format_size(state.reserved)} open or pinned"),
        ("models", f"{state.models}, with {output.count(state.open_files, 'file')} open"),
        (
            "since start",
            f"{format_size(state.fetched_bytes)} fetched, "
            f"{output.count(state.served_reads, 'read')} served",
        ),
        *(("fetching", _transfer(transfer)) for transfer in state.transfers),
        *_pins(state.pins),
    ]
    output.result(as_json, state, output.table(rows))


def _pins(pins: list[messages.ConfigPin]) -> list[tuple[str, str]]:
    left = [pin for pin in pins if pin.state != "pinned"]
    rows = [("config pins", f"{len(pins) - len(left)} of {len(pins)} pinned")] if pins else []
    return rows + [("", f"{pin.target}: {pin.error or pin.state}") for pin in left]


def _shared(shared: messages.Shared) -> str:
    doing = f"{output.count(shared.uploading, 'upload')} queued" if shared.publish else "read only"
    return ", ".join(filter(None, [shared.url, doing, shared.error]))


def _transfer(transfer: messages.Transfer) -> str:
    facts = [
        f"{format_size(transfer.cached)} of {format_size(transfer.size)}",
        f"{transfer.waiting} waiting" if transfer.waiting else "",
        transfer.error,
    ]
    return f"{transfer.path}: {', '.join(filter(None, facts))}"


@click.command()
@target_argument
@json_option
def why(target: Target, as_json: bool) -> None:
    """Explain why a path fails, or say what state it is in."""
    found = client.find(target.mount).call(messages.Explain(target.path), messages.Explanation)
    verdict = "ok" if found.ok else found.errno or "failed"
    lines = [f"{found.path}: {verdict}: {found.cause}", "" if found.ok else found.remedy]
    output.result(as_json, found, filter(None, lines))
    if found.ok and found.remedy and not as_json:
        output.aside(found.remedy)
    raise click.exceptions.Exit(found.exit_code)


@click.command()
@click.argument("text", metavar="TARGET", shell_complete=complete_target)
@click.option("--named", is_flag=True, help="End in a unique folder name, with the model's in it.")
@json_option
def path(text: str, named: bool, as_json: bool) -> None:
    """Print a target's path in the mount, or a local path as it is."""
    if targets.is_local(text):
        return output.path(as_json, {"path": text}, text)
    target = targets.parse(text)
    daemon = client.find(target.mount)
    place = daemon.call(messages.Locate(target.path), messages.Location)
    found = daemon.path_of(place, named)
    output.path(as_json, {"path": str(found), **msgspec.structs.asdict(place)}, found)
