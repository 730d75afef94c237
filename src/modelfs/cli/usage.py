"""`modelfs usage`."""

import time
from collections.abc import Callable, Iterator, Sequence

import click

from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.control import client
from modelfs.control.messages.usage import GetUsage, ModelUsage, UsageReport
from modelfs.units import format_size

_MOST_ROWS = 15


@click.command()
@json_option
def usage(as_json: bool) -> None:
    """Show the most used models, and what the cache has saved."""
    report = client.find().call(GetUsage(), UsageReport)
    output.result(as_json, report, _lines(report))


def _lines(report: UsageReport) -> Iterator[str]:
    if not report.tracking:
        yield "The daemon has DO_NOT_TRACK or MODELFS_DO_NOT_TRACK set, and records nothing."
        if not report.starts:
            return
    yield from output.table(_summary(report))
    used = [model for model in report.models if model.loads]
    yield from _table(("MOST USED", "LOADS", "FETCHED", "SAVED", "TIME SAVED", "USED"), used, _use)
    back = sorted((m for m in report.models if m.returns), key=lambda m: -m.return_seconds)
    yield from _table(("EVICTED AND BACK", "EVICTIONS", "RETURNS", "SIZE", "TIME"), back, _return)
    if report.hidden:
        yield ""
        yield f"The totals include {report.hidden} more, whose names only the group may see."


def _summary(report: UsageReport) -> list[tuple[str, str]]:
    total, commands = report.total, report.commands.values()
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(report.since))
    runs, failures = sum(c.runs for c in commands), sum(c.failures for c in commands)
    builds = f"{output.count(total.builds, 'engine')} in {_time(total.build_seconds)}"
    return [
        ("since", f"{since}, with {output.count(report.starts, 'start')}"),
        ("loads", str(total.loads)),
        ("saved", f"{format_size(total.saved_bytes)} and {_time(total.saved_seconds)}"),
        ("fetched", f"{format_size(total.fetched_bytes)} in {_time(total.fetch_seconds)}"),
        ("built", f"{builds}, of which {total.failed_builds} failed"),
        (
            "evicted",
            f"{format_size(total.evicted_bytes)}, of which {format_size(total.returned_bytes)} "
            f"came back in {_time(total.return_seconds)}",
        ),
        ("commands", f"{runs}, of which {failures} failed"),
    ]


def _table(
    header: Sequence[str], models: list[ModelUsage], cells: Callable[[ModelUsage], Sequence[str]]
) -> Iterator[str]:
    if models:
        yield ""
        rows = [(_name(model), *cells(model)) for model in models[:_MOST_ROWS]]
        yield from output.table([header, *rows], right=(1, 2, 3, 4))
        if more := len(models) - len(rows):
            yield f"and {more} more; --json lists all"


def _use(model: ModelUsage) -> tuple[str, ...]:
    return (
        str(model.loads),
        "-" if model.recipe else format_size(model.fetched_bytes),
        format_size(model.saved_bytes),
        _time(model.saved_seconds),
        output.ago(model.last_used),
    )


def _return(model: ModelUsage) -> tuple[str, ...]:
    size, seconds = format_size(model.returned_bytes), _time(model.return_seconds)
    return str(model.evictions), str(model.returns), size, seconds


def _name(model: ModelUsage) -> str:
    return f"{model.model} ({model.recipe})" if model.recipe else model.model


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else output.span(seconds)
