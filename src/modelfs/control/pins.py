"""Keeps the cache's pins in step with `pins` in the config, by the requests that a user makes."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from modelfs import targets
from modelfs.cache import Cache
from modelfs.cache.pin_claims import Claims
from modelfs.config import Config
from modelfs.control import messages
from modelfs.control.manage import CONFIG_PID
from modelfs.control.pacing import Pace
from modelfs.control.server import Client, Handler
from modelfs.errors import ModelfsError, NotFound, Unavailable, as_error
from modelfs.names import STORES
from modelfs.repo_lists import Pin

log = logging.getLogger(__name__)

_OUTAGE = 1, 30  # the first and the longest wait in seconds
_REFUSAL = 60, 3600


@dataclass
class _Task:
    pin: Pin
    state: str = "waiting"
    names: set[str] = field(default_factory=set)  # of what it pinned
    is_news: bool = False  # some of that was not pinned before
    error: ModelfsError | None = None
    wait: float = 0
    due: float = -math.inf

    @property
    def target(self) -> str:
        return "/".join(self.pin.path)


class Pins:
    _running: _Task

    def __init__(self, config: Config, cache: Cache) -> None:
        self._config = config
        self._cache = cache
        self._claims = Claims(cache.index)
        self._spell_out_prefixes()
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

    def note_pin(self, client: Client, name: str, pinned: bool) -> None:
        """Call just before the pin, so that no crash makes one of the config's look like a user's.

        What a user has pinned is the user's from then on, and outlasts the config's pin.
        """
        claimants = self._claims.claimants(name)
        if client.pid != CONFIG_PID:
            for target in claimants:
                self._claims.drop(target, name)
            return
        self._running.names.add(name)
        self._running.is_news |= not pinned
        if claimants or not pinned:
            self._claims.add(self._running.target, name)

    def note_unpin(self, unpinned: list[messages.Model]) -> None:
        """A user's unpin stands until the next start or reload."""
        names = {it.repo if _object_path(it.repo) else messages.name_of(it) for it in unpinned}
        for task in self._tasks:
            if task.state == "pinned" and not names.isdisjoint(task.names):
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
        self._running, pin, task.names = task, task.pin, set()
        answer = await ask(
            messages.Prefetch(pin.path, pin.include, pin.exclude, pin=True), _client()
        )
        if isinstance(answer, messages.Choice):
            raise answer.error()
        if task.is_news:
            log.info("pinned %s, as the config asks", task.target)
        await self._release(ask, lambda it, name: it == task.target and name not in task.names)

    async def _release(self, ask: Handler, outdated: Callable[[str, str], bool]) -> None:
        pace = Pace()
        for target, name in [pair for pair in self._claims.pairs() if outdated(*pair)]:
            await pace.step()
            try:
                if self._claims.claimants(name) == {target}:
                    await self._unpin(name, ask)
                self._claims.drop(target, name)
            except Exception as exception:
                log.warning("%s could not be unpinned: %s", name, as_error(exception))

    async def _unpin(self, name: str, ask: Handler) -> None:
        catalog = self._cache.catalog
        if path := _object_path(name):  # a request would take what is below it too
            for entry in catalog.pinned(catalog.objects.versions(path)).values():
                self._cache.entries.pin(entry, False)
            return
        with suppress(NotFound):
            await ask(messages.Unpin(targets.parse_name(name)), _client())
            log.info("unpinned %s, which the config no longer asks for", name)

    def _spell_out_prefixes(self) -> None:
        """A cache may hold one claim for a whole prefix, which stands for all pinned below it."""
        catalog = self._cache.catalog
        for target, name in self._claims.pairs():
            if (path := _object_path(name)) and not catalog.objects.versions(path):
                for revision in catalog.pinned(catalog.objects.below(path)):
                    self._claims.add(target, "/".join(revision.object_path))
                self._claims.drop(target, name)


def _client() -> Client:
    return Client(CONFIG_PID, trusted=True)


def _object_path(name: str) -> tuple[str, ...]:
    """Empty for a model, even one of an owner called stores, and for an engine."""
    path = tuple(name.split("/"))
    return path if path[0] == STORES and len(path) > 2 else ()


def _put_off(task: _Task, error: ModelfsError) -> None:
    if not task.error or task.error.cause != error.cause:
        log.warning("the config's pin %s will be tried again: %s", task.pin.text, error)
    first, longest = _OUTAGE if isinstance(error, Unavailable) else _REFUSAL
    task.state, task.error = "failing", error
    task.wait = min(max(first, 2 * task.wait), longest)
    task.due = trio.current_time() + task.wait
