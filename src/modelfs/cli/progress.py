"""A fetch's progress on stderr: a bar on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from modelfs.cli import output
from modelfs.control.messages import Progress
from modelfs.units import format_size

_RATE_WINDOW = 10
_LINE_INTERVAL = 5

Show = Callable[[Progress, str], None]


class Rate:
    """Bytes a second over the last few seconds."""

    def __init__(self) -> None:
        self.samples: deque[tuple[float, int]] = deque()

    def note(self, done: int) -> float | None:
        """None while nothing is arriving."""
        now = time.monotonic()
        self.samples.append((now, done))
        while len(self.samples) > 2 and self.samples[0][0] < now - _RATE_WINDOW:
            self.samples.popleft()
        then, done_then = self.samples[0]
        return (done - done_then) / (now - then) if done > done_then and now > then else None


class _Meter:
    """Puts progress into words."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._rate = Rate()

    def update(self, progress: Progress) -> None:
        if not progress.total or (progress.done == progress.total and not self._rate.samples):
            return
        words = [
            f"{100 * progress.done // progress.total}%",
            f"{format_size(progress.done)} of {format_size(progress.total)}",
        ]
        if rate := self._rate.note(progress.done):
            remaining = (progress.total - progress.done) / rate
            words += [f"{format_size(rate)}/s", f"ETA {output.span(remaining)}"]
        self._show(progress, "  ".join(words))


@contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        with _bar() as show:
            yield _Meter(show).update
    else:
        yield _Meter(_lines()).update


def _lines() -> Show:
    due = 0.0

    def show(_: Progress, words: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (_LINE_INTERVAL if due else 1)
            output.note(words)

    return show


@contextmanager
def _bar() -> Iterator[Show]:
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        console=console.Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=None)

        def show(event: Progress, words: str) -> None:
            bar.update(task, completed=event.done, total=event.total, description=words)

        yield show
