"""Keeps the cache's pins in step with `pins` in the config, by the requests that a user makes."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import trio

from modelfs import targets
from modelfs.cache.index import Index
from modelfs.cache.pin_claims import Claims
from modelfs.config import Config
from modelfs.control import messages
from modelfs.control.manage import CONFIG_PID
from modelfs.control.server import Client, Handler
from modelfs.errors import ModelfsError, NotFound, Unavailable, as_error
from modelfs.repo_lists import Pin

log = logging.getLogger(__name__)

_OUTAGE = 1, 30  # the first and the longest wait in seconds
_REFUSAL = 60, 3600


@dataclass
class _Task:
    pin: Pin
    state: str = "waiting"
    name: str = ""  # of what it pinned
    error: ModelfsError | None = None
    wait: float = 0
    due: float = -math.inf

    @property
    def target(self) -> str:
        return "/".join(self.pin.path)


class Pins:
    def __init__(self, config: Config, index: Index) -> None:
        self._config = config
        self._index = index
        self._claims = Claims(index)
        self._round = trio.CancelScope()
        self._tasks = [_Task(pin) for pin in config.pins]

    def reload(self) -> None:
        """Call once the config has changed. Pins that have failed are tried again at once."""
        self._tasks = [_Task(pin) for pin in self._config.pins]
        self._round.cancel()

    def report(self) -> list[messages.ConfigPin]:
        return [
            messages.ConfigPin(task.pin.text, task.state, str(task.error) if task.error else None)
            for task in self._tasks
        ]

    async def note_pin(self, fetched: messages.Fetched, client: Client) -> None:
        """What a user has pinned is the user's from then on, and outlasts the config's pin."""
        name = messages.name_of(fetched)
        if client.pid != CONFIG_PID and (claimants := self._claims.claimants(name)):
            for target in claimants:
                self._claims.drop(target, name)
            await self._index.flush()

    def note_unpin(self, unpinned: list[messages.Model]) -> None:
        """A user's unpin stands until the next start or reload."""
        names = {messages.name_of(model) for model in unpinned}
        for task in self._tasks:
            if task.state == "pinned" and task.name in names:
                task.state = "unpinned"

    async def run(self, ask: Handler) -> None:
        """One pin at a time, in the config's order, which decides who gets the room."""
        while True:
            with trio.CancelScope() as self._round:
                await self._work(self._tasks, ask)
                await trio.sleep_forever()

    async def _work(self, tasks: list[_Task], ask: Handler) -> None:
        wanted = {task.target for task in tasks}
        await self._release(ask, lambda target, _: target not in wanted)
        while left := [task for task in tasks if task.state in ("waiting", "failing")]:
            task = min(left, key=lambda task: task.due)
            await trio.sleep_until(task.due)
            task.state = "fetching"
            try:
                await self._pin(task, ask)
            except Exception as exception:
                _put_off(task, as_error(exception))
            else:
                task.state, task.error = "pinned", None

    async def _pin(self, task: _Task, ask: Handler) -> None:
        # The claim is written first, so that no crash makes the pin look like a user's.
        planned = await _prefetch(ask, task.pin, dry_run=True)
        expected = messages.name_of(planned)
        if not planned.pinned or self._claims.claimants(expected):
            self._claims.add(task.target, expected)
        task.name = name = messages.name_of(await _prefetch(ask, task.pin, dry_run=False))
        if name != expected:  # the branch moved in between
            self._claims.add(task.target, name)
        if not planned.pinned:
            log.info("pinned %s, as the config asks", name)
        await self._release(ask, lambda target, pinned: target == task.target and pinned != name)

    async def _release(self, ask: Handler, outdated: Callable[[str, str], bool]) -> None:
        for target, name in [pair for pair in self._claims.pairs if outdated(*pair)]:
            try:
                if self._claims.claimants(name) == {target}:
                    with suppress(NotFound):
                        await ask(messages.Unpin(targets.parse_name(name)), _client())
                        log.info("unpinned %s, which the config no longer asks for", name)
                self._claims.drop(target, name)
            except Exception as exception:
                log.warning("%s could not be unpinned: %s", name, as_error(exception))


def _client() -> Client:
    return Client(CONFIG_PID, trusted=True)


async def _prefetch(ask: Handler, pin: Pin, dry_run: bool) -> messages.Fetched:
    request = messages.Prefetch(pin.path, pin.include, pin.exclude, dry_run=dry_run, pin=True)
    answer = await ask(request, _client())
    if isinstance(answer, messages.Choice):
        raise answer.error()
    assert isinstance(answer, messages.Fetched)
    return answer


def _put_off(task: _Task, error: ModelfsError) -> None:
    if not task.error or task.error.cause != error.cause:
        log.warning("the config's pin %s will be tried again: %s", task.pin.text, error)
    first, longest = _OUTAGE if isinstance(error, Unavailable) else _REFUSAL
    task.state, task.error = "failing", error
    task.wait = min(max(first, 2 * task.wait), longest)
    task.due = trio.current_time() + task.wait
