"""Results on stdout, everything else on stderr, and no control characters in either."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import msgspec

from modelfs.errors import ModelfsError, printable

SHORT_COMMIT = 12


def result(as_json: bool, document: object, lines: Iterable[str]) -> None:
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(document)))
    elif shown := list(map(printable, lines)):
        click.echo("\n".join(shown))


def path(as_json: bool, document: object, found: Path | str) -> None:
    """A script gets the path's very bytes."""
    if as_json or os.isatty(1):
        result(as_json, document, [str(found)])
    else:
        click.echo(os.fsencode(found))


def aside(line: str) -> None:
    click.secho(f"  ({printable(line)})", dim=True)


def say(line: str) -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    click.echo(printable(line), err=True)


def failure(error: ModelfsError, as_json: bool) -> None:
    note(f"modelfs: {error}")
    result(as_json, {"error": describe(error)}, ())


def describe(error: ModelfsError) -> dict[str, object]:
    return {
        "kind": type(error).__name__,
        "cause": printable(error.cause),
        "remedy": printable(error.remedy),
        "exit_code": error.exit_code,
    }


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Aligned lines. The columns in `right` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def revision(repo: str, commit: str) -> str:
    """An engine has no commit."""
    return f"{repo}@{commit[:SHORT_COMMIT]}" if commit else repo


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ago(when: float | None) -> str:
    return f"{span(time.time() - when)} ago" if when else "never"


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
