"""Keeps the usage log: takes what the hooks left, and writes it from a worker thread."""

import logging
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import trio

from modelfs import logs
from modelfs.telemetry import events, files, hooks, metrics
from modelfs.telemetry.recorder import Recorder, Subject
from modelfs.telemetry.totals import Totals

log = logging.getLogger(__name__)

_TICK = 1  # seconds
_SAVE_TOTALS_EVERY = 30
_SAVE_ON_EXIT = 3
_MOST_UNWRITTEN = 4096  # lines of each log
_BURST = 200  # commands that are logged at once; after those, one a second


class _Allowance:
    def __init__(self) -> None:
        self._left, self._at = float(_BURST), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left, self._at = min(_BURST, self._left + now - self._at), now
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Usage:
    def __init__(
        self, cache_dir: Path, limit: Callable[[], int], subject: Callable[[str], Subject]
    ) -> None:
        self._limit = limit
        self._files = files.Files(cache_dir)
        self._recorder = Recorder(self._files.load(), subject, self._emit)
        self._version = version("modelfs")
        self._allowances = {files.COMMANDS: _Allowance(), files.OUTSIDERS: _Allowance()}
        self._unwritten: dict[str, list[bytes]] = {}
        self._fitted = 0  # the limit that the files were last cut to
        self._save_at = 0.0
        self._failing = False

    def totals(self) -> Totals:
        self._recorder.catch_up()
        return self._recorder.totals

    def command(self, event: events.Command, trusted: bool) -> None:
        if hooks.TRACKING:
            self._recorder.catch_up()  # the next command may remove what these facts are of
            self._recorder.command(event)
            if self._allowances[name := files.COMMANDS if trusted else files.OUTSIDERS].take():
                self._emit(event, name)
            else:
                metrics.LOST.values["rate_limit",] += 1

    async def run(self, start: events.Start) -> None:
        if hooks.TRACKING:
            self._recorder.start(start)
        try:
            while True:
                await self._write()
                await trio.sleep(_TICK)
        finally:
            with trio.move_on_after(_SAVE_ON_EXIT, shield=True):
                await self._write(stopping=True)

    def _emit(self, event: events.Event, name: str = files.EVENTS) -> None:
        logs.write_event(line := events.line(event, self._version))
        if len(lines := self._unwritten.setdefault(name, [])) < _MOST_UNWRITTEN:
            lines.append(line)
        else:
            metrics.LOST.values["log",] += 1

    async def _write(self, *, stopping: bool = False) -> None:
        recorder, limit, lines, totals = self._recorder, self._limit(), {}, None
        try:
            recorder.catch_up(stopping=stopping)
            room = files.totals_room(limit)
            if limit != self._fitted:
                self._fitted = limit
                await _in_thread(self._files.shrink, limit, recorder.totals.pack(room))
            lines, self._unwritten = self._unwritten, {}
            if recorder.changed and (stopping or time.monotonic() >= self._save_at):
                totals, recorder.changed = recorder.totals.pack(room), False
                self._save_at = time.monotonic() + _SAVE_TOTALS_EVERY
            if lines or totals:
                await _in_thread(self._files.write, limit, lines, totals)
                self._failing = False
        except Exception as error:
            recorder.changed |= totals is not None
            metrics.LOST.values["log",] += sum(map(len, lines.values()))
            if not self._failing:
                reason = error.strerror if isinstance(error, OSError) else repr(error)
                log.warning("cannot write the usage log: %s; reads are not affected", reason)
            self._failing = True


async def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    limiter = trio.CapacityLimiter(1)  # its own, so that a stuck disk holds no slot of a reader's
    await trio.to_thread.run_sync(work, *arguments, limiter=limiter, abandon_on_cancel=True)
