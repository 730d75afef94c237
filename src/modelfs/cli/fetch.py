"""`modelfs prefetch` and `modelfs pin`."""

import os
import shlex
from collections.abc import Iterator

import click
from msgspec.structs import replace

from modelfs.cli import output, progress
from modelfs.cli.options import fetch_options, json_option, target_argument
from modelfs.control import client
from modelfs.control.messages import Choice, Fetched, FetchedFile, Option, Prefetch
from modelfs.errors import BadInput
from modelfs.targets import Target
from modelfs.units import format_size


def _command(name: str, summary: str, pin: bool) -> click.Command:
    @click.command(name, help=summary)
    @target_argument
    @fetch_options
    @json_option
    def command(
        target: Target,
        include: tuple[str, ...],
        exclude: tuple[str, ...],
        force: bool,
        dry_run: bool,
        as_json: bool,
    ) -> None:
        request = Prefetch(target.path, include, exclude, force, dry_run, pin)
        _fetch(client.find(target.mount), request, as_json)

    return command


prefetch = _command("prefetch", "Fetch what a loader needs, and wait for it.", pin=False)
pin = _command("pin", "Fetch like prefetch, and keep the revision from eviction.", pin=True)


def _fetch(daemon: client.Client, request: Prefetch, as_json: bool) -> None:
    while True:
        with progress.display() as on_progress:
            answer = daemon.prefetch(request, on_progress)
        if isinstance(answer, Fetched):
            break
        request = replace(request, include=tuple(_choose(answer, as_json).include))
    output.result(as_json, answer, _summary(answer, request))
    for warning in answer.warnings():
        output.note(f"modelfs: warning: {warning}")


def _choose(choice: Choice, as_json: bool) -> Option:
    interactive = os.isatty(0) and os.isatty(2) and not as_json
    rows = [
        (
            f"{number})" if interactive else "",
            option.name,
            format_size(option.size),
            "" if interactive else " ".join(f"--include {shlex.quote(p)}" for p in option.include),
        )
        for number, option in enumerate(choice.options, 1)
    ]
    problem = f"the repo holds {len(rows)} quantisations"
    output.note(f"{problem}:" if interactive else f"modelfs: {problem}; choose one:")
    for line in output.table(rows, right=(0, 2)):
        output.note(line)
    if not interactive:
        output.result(as_json, choice, ())
        raise click.exceptions.Exit(BadInput.exit_code)

    answers = {option.name.lower(): option for option in choice.options}
    answers |= {str(number): option for number, option in enumerate(choice.options, 1)}
    while True:
        click.echo(f"Which one? (1-{len(rows)}, or its name): ", nl=False, err=True)
        try:
            if option := answers.get(input().strip().lower()):
                return option
        except EOFError:
            output.note("")
            raise BadInput("no quantisation was chosen") from None


def _summary(fetched: Fetched, request: Prefetch) -> Iterator[str]:
    new = [file for file in fetched.files if request.force or not file.cached]
    if request.dry_run:
        rows = [(format_size(f.size), f.path, "cached" if f.cached else "") for f in fetched.files]
        yield from output.table(rows, right=(0,))
    facts = (
        [output.count(len(fetched.files), "file"), _size(fetched.files)] if fetched.files else []
    )
    if fetched.files and not new:
        facts.append("already cached")
    elif fetched.repo.startswith("engines/") and not fetched.commit:
        facts.append("would build" if request.dry_run else "built")
    else:
        facts.append(f"{'would fetch' if request.dry_run else 'fetched'} {_size(new)}")
    if fetched.pinned:
        facts.append("pinned")
    yield f"{output.revision(fetched.repo, fetched.commit)}: {', '.join(facts)}"


def _size(files: list[FetchedFile]) -> str:
    return format_size(sum(file.size for file in files))
