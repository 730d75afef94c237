"""Tells the daemon how a command went. Its arguments are never sent."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from modelfs import errors
from modelfs.telemetry.settings import is_tracking


@contextmanager
def tracked(arguments: list[str]) -> Iterator[None]:
    began, ending = time.monotonic(), None
    try:
        yield
    except BaseException as exception:
        ending = exception
        raise
    finally:
        # The daemon records its own start, and `--version` is no command.
        if arguments and arguments[0] != "mount" and arguments[0][:1] != "-" and is_tracking():
            with suppress(Exception):
                _tell(arguments, time.monotonic() - began, ending)


def _tell(arguments: list[str], seconds: float, ending: BaseException | None) -> None:
    from modelfs import targets
    from modelfs.control import client
    from modelfs.control.messages.usage import CommandRan
    from modelfs.telemetry.events import COMMANDS, OTHER

    names = (" ".join(arguments[:2]), arguments[0])
    ran = CommandRan(next((n for n in names if n in COMMANDS), OTHER), seconds, *_outcome(ending))
    try:
        daemon = client.find()
    except errors.BadInput:  # there are several, and the command's target chose one
        places = (targets.in_mount(word) for word in arguments if word.startswith(("/", ".", "~")))
        daemon = client.find(next((place.mount for place in places if place), None))
    daemon.tell(ran)


def _outcome(ending: BaseException | None) -> tuple[str | None, int]:
    """The error's type and the exit code, as a shell would show it."""
    from modelfs.telemetry import events

    match ending:
        case None | click.exceptions.Exit(exit_code=0):
            return None, 0
        case click.exceptions.Exit(exit_code=code):
            kinds = errors.ModelfsError.__subclasses__()
            kind = next((kind for kind in kinds if kind.exit_code == code), errors.ModelfsError)
            return kind.__name__, code
        case errors.ModelfsError():
            return type(ending).__name__, ending.exit_code
        case KeyboardInterrupt() | click.Abort():
            return events.INTERRUPTED, 128 + signal.SIGINT
        case BrokenPipeError():
            return events.BROKEN_PIPE, 128 + signal.SIGPIPE
    return events.CRASH, 1
