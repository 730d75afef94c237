"""`modelfs import`."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from modelfs import names, targets
from modelfs.cli import output, progress
from modelfs.cli.options import json_option
from modelfs.cli.sources import Scan, unreadable
from modelfs.control import client
from modelfs.control.messages.importing import PACKET, WANTED, Import, Imported
from modelfs.errors import BadInput
from modelfs.units import format_size


@click.command("import")
@click.argument("directory", metavar="DIR")
@click.option("--name", metavar="OWNER/NAME[@REV]", help="Import a plain folder under this name.")
@click.option("--public", is_flag=True, help="Let every user of the host read it.")
@json_option
def import_(directory: str, name: str | None, public: bool, as_json: bool) -> None:
    """Adopt a Hugging Face cache or a folder, with no network.

    DIR is never changed. What is sound is taken, and the rest is listed.
    """
    daemon, folder, scan = client.find(), _folder(directory), Scan()
    if name is None:
        scan.cache(folder)
    else:
        scan.plain(folder, *_name(name))
    plan = msgspec.json.encode(scan.plan)
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, progress.display() as show:
        threading.Thread(target=_hand_over, args=(ours, plan, scan), daemon=True).start()
        done = daemon.call(Import(len(plan), public), Imported, show, [theirs.fileno()])
    done.skipped = sorted(done.skipped + scan.skipped, key=lambda skipped: skipped.path)
    output.result(as_json, done, _lines(done))
    for skipped in done.skipped:
        output.note(f"modelfs: skipped {skipped.path}: {skipped.reason}")
    raise click.exceptions.Exit(min(filter(None, (s.exit_code for s in done.skipped)), default=0))


def _folder(text: str) -> Path:
    if not text:
        raise BadInput("the folder's name is empty")
    if targets.in_mount(expanded := os.path.expanduser(text)):
        raise BadInput(f"{text} is in a modelfs mount", "to keep a model there, run modelfs pin")
    try:
        os.listdir(expanded)
    except OSError as error:
        raise BadInput(f"cannot read the folder {text}: {error.strerror}") from None
    return Path(expanded).resolve()


def _name(text: str) -> tuple[str, str]:
    top, *parts = targets.parse_name(text.strip())
    repo, _, rev = "/".join(parts).partition("@")
    if top != names.MODELS or len(parts) > 2 or "/" in rev:
        raise BadInput(f"{text!r} is not a model's name", "write OWNER/NAME or OWNER/NAME@REV")
    return repo, names.decode(rev) or names.DEFAULT_REV


def _hand_over(channel: socket.socket, plan: bytes, scan: Scan) -> None:
    """Send the plan, then open each file that the daemon asks for."""
    with channel, suppress(OSError):
        for start in range(0, len(plan), PACKET):
            channel.send(plan[start : start + PACKET])
        while wanted := channel.recv(WANTED.size):
            source, file = WANTED.unpack(wanted)
            path = os.path.join(scan.folders[source], scan.plan[source].files[file].path)
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            except OSError as error:
                channel.send(unreadable(error).encode())
                continue
            socket.send_fds(channel, [b"open"], [descriptor])
            os.close(descriptor)


def _lines(done: Imported) -> Iterator[str]:
    for model in done.models:
        facts = [*model.refs, output.count(model.files, "file"), format_size(model.size)]
        facts += ["private"] if model.private else []
        yield f"imported {output.revision(model.repo, model.commit)} ({', '.join(facts)})"
    yield f"copied {format_size(done.copied)}, reflinked {format_size(done.reflinked)}"
