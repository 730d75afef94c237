"""`modelfs verify`."""

from collections.abc import Iterator

import click

from modelfs.cli import output, progress
from modelfs.cli.options import json_option
from modelfs.control import client
from modelfs.control.messages.verify import Verified, Verify
from modelfs.errors import Corrupt
from modelfs.units import format_size


@click.command()
@click.option("--repair", is_flag=True, help="Fetch or build the bad files again now.")
@json_option
def verify(repair: bool, as_json: bool) -> None:
    """Check every cached file against its digest.

    A bad file is dropped, and the next read fetches or builds it again. Exits with 7 if any is
    left unrepaired.
    """
    with progress.display() as show:
        found = client.find().call(Verify(repair), Verified, show)
    output.result(as_json, found, _lines(found))
    if not all(bad.repaired for bad in found.bad):
        raise click.exceptions.Exit(Corrupt.exit_code)


def _lines(found: Verified) -> Iterator[str]:
    for bad in found.bad:
        outcome = "repaired" if bad.repaired and bad.paths else "dropped"
        outcome = f"not repaired: {bad.error}" if bad.error else outcome
        yield from (f"{path}: {bad.fault}, {outcome}" for path in bad.paths or [bad.digest])
        yield from (f"  {who} has the bad copy open; restart it" for who in bad.holders)
    if found.index_files_mended:
        yield f"wrote {output.count(found.index_files_mended, 'damaged file')} of the index anew"
    if found.size_only:
        objects = output.count(found.size_only, "object")
        yield f"only the size was checked of {objects} whose store gives no hash"
    checked = f"checked {output.count(found.files, 'file')} ({format_size(found.size)})"
    yield f"{checked}: {len(found.bad) or 'none'} bad"
