"""The place in a store that holds the tier, and whether it is answering."""

import io
import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

import trio
from msgspec import Struct

from modelfs.config import Config
from modelfs.errors import Corrupt, Denied, ModelfsError, NotFound, Unavailable, as_error
from modelfs.origins.stores import Store, client
from modelfs.recent import Recent
from modelfs.shared import layout
from modelfs.store_settings import SharedSettings

log = logging.getLogger(__name__)


_SLOW = 5  # seconds for an answer or a block, after which the origin is the better bet
_REMEMBER_COMPLAINT = 60
_REMEMBER_DAMAGE = 60
_REMEMBER_TO_REPLACE = 86400


class Area:
    """The tier's public or private half. These calls block."""

    def __init__(self, shelf: Shelf, private: bool) -> None:
        settings = shelf.settings
        self.shelf = shelf
        self.private = private
        self.writable = settings.publish_private if private else settings.publish
        self._top = [settings.prefix, settings.half(private)]
        self._damaged = Recent[Hashable, bool]()

    @property
    def store(self) -> Store:
        return self.shelf.store()

    def at(self, key: str) -> tuple[str, str]:
        """The bucket, and the key in it."""
        return self.shelf.settings.bucket, "/".join(filter(None, [*self._top, key]))

    def read[R: Struct](self, key: str, kind: type[R]) -> tuple[R | None, str | None]:
        """A record and its version. One that is damaged has only a version."""
        try:
            data, version = self.store.get(*self.at(key), layout.MAX_RECORD)
        except NotFound:
            return None, None
        except Corrupt:
            return None, self.store.stat(*self.at(key)).version
        return layout.decode(key, data, kind), version

    def write(self, key: str, record: Struct) -> None:
        data = layout.encode(key, record)
        self.store.put(*self.at(key), io.BytesIO(data), len(data))

    def swap(self, key: str, record: Struct, version: str | None) -> str | None:
        return self.store.swap(*self.at(key), layout.encode(key, record), version)

    def condemn(self, mark: Hashable, error: ModelfsError) -> None:
        """Take this version of something as absent, so that it gets replaced. Does not block."""
        self._damaged.put(mark, True, _REMEMBER_TO_REPLACE if self.writable else _REMEMBER_DAMAGE)
        self.shelf.complain(Corrupt(f"a damaged copy is passed over: {error.cause}"))

    def is_condemned(self, mark: Hashable) -> bool:
        return bool(self._damaged.get(mark))

    def pardon(self, mark: Hashable) -> None:
        self._damaged.drop(mark)


class Shelf:
    def __init__(self, settings: SharedSettings, config: Config) -> None:
        self.settings = settings
        self.patience = min(_SLOW, config.stall_timeout)
        self.outage: ModelfsError | None = None  # while it lasts, nobody waits for the tier
        self.store = partial(client, settings.store, config)
        self._config = config
        self._areas = {private: Area(self, private) for private in (False, True)}
        self._threads = trio.CapacityLimiter(64)
        self._complaints = Recent[str, bool](64)

    @property
    def trouble(self) -> str | None:
        recent = [cause for cause, _ in self._complaints.newest_first()]
        return self.outage.cause if self.outage else next(iter(recent), None)

    def area(self, private: bool) -> Area:
        return self._areas[private]

    async def ask[T](self, work: Callable[[], T], *, insist: bool = False) -> T:
        """Run a short call in a thread. `insist` is for a caller with nowhere else to go."""
        if self.outage and not insist:
            raise self.outage.with_traceback(None)
        try:
            with trio.move_on_after(self._config.open_timeout if insist else self.patience):
                return await trio.to_thread.run_sync(
                    work, abandon_on_cancel=True, limiter=self._threads
                )
            raise Unavailable("the store gives no answer in time", "check it and the network")
        except Exception as error:
            raise self.note(as_error(error)) from None

    async def search[T](
        self, private: bool, look: Callable[[Area], T | None], *, insist: bool = False
    ) -> T | None:
        """What is public may serve a private repo, never the reverse."""

        def search() -> T | None:
            with suppress(Denied):  # the store's policy may keep that half from this host
                if private and (found := look(self.area(True))):
                    return found
            return look(self.area(False))

        return await self.ask(search, insist=insist)

    async def recover(self) -> None:
        """End the outage if the store answers in good time."""
        with trio.move_on_after(self.patience), suppress(ModelfsError):
            probe = partial(self.area(False).read, layout.lease("probe"), layout.Claim)
            await self.ask(probe, insist=True)
            self.outage = None

    def note(self, error: ModelfsError) -> ModelfsError:
        self.complain(error)
        named = Unavailable if isinstance(error, Unavailable) else ModelfsError
        error = (Denied if isinstance(error, Denied) else named)(
            f"the shared tier: {error.cause}", error.remedy
        )
        if isinstance(error, Unavailable):
            self.outage = error
        return error

    def complain(self, error: ModelfsError) -> None:
        """A store's errors name no key, so neither does the log."""
        cause = error.cause.removeprefix("the shared tier: ")
        if not self._complaints.get(cause):
            self._complaints.put(cause, True, _REMEMBER_COMPLAINT)
            log.warning("the shared tier: %s", type(error)(cause, error.remedy))


class Shelves:
    """A reload can replace the settings. Work that has begun keeps its shelf."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._shelf: Shelf | None = None

    @property
    def current(self) -> Shelf | None:
        settings = self._config.shared
        if settings != (self._shelf.settings if self._shelf else None):
            self._shelf = Shelf(settings, self._config) if settings else None
        return self._shelf
