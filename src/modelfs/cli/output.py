"""Results on stdout, everything else on stderr, and no control characters in either."""

from collections.abc import Iterable, Sequence

import click
import msgspec

from modelfs.errors import ModelfsError, printable

SHORT_COMMIT = 12


def result(as_json: bool, document: object, lines: Iterable[str]) -> None:
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(document)))
    else:
        for line in lines:
            say(line)


def say(line: str) -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    click.echo(printable(line), err=True)


def failure(error: ModelfsError, as_json: bool) -> None:
    note(f"modelfs: {error}")
    details = {
        "kind": type(error).__name__,
        "cause": printable(error.cause),
        "remedy": printable(error.remedy),
        "exit_code": error.exit_code,
    }
    result(as_json, {"error": details}, ())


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
    return f"{repo}@{commit[:SHORT_COMMIT]}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
