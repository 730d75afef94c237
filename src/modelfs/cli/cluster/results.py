"""A command's results, node by node."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from modelfs.cli import output
from modelfs.errors import ModelfsError, printable

if TYPE_CHECKING:
    from modelfs.cluster.nodes import Results


def report[T](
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
