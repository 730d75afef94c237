"""Commits and listings: from the Hub, and from the tier while the Hub is away."""

import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial

import trio

from modelfs.cache.catalog import Catalog
from modelfs.errors import Denied, ModelfsError, Offline, Unavailable
from modelfs.flights import Flight, Flights
from modelfs.listing import Listing
from modelfs.origins.hub import Head, Hub
from modelfs.recent import Recent
from modelfs.shared import layout, pointers
from modelfs.shared.layout import Pointer
from modelfs.shared.shelf import Shelf, Shelves

_SILENCE = 5  # seconds for which the Hub alone is waited for
_SILENCE_AGAIN = 0.5  # once it has been found away


class Directory:
    def __init__(self, hub: Hub, shelves: Shelves, catalog: Catalog, nursery: trio.Nursery) -> None:
        self.confirmed = Recent[tuple[str, str], tuple[str, float]]()  # a commit, and since when
        self._hub = hub
        self._shelves = shelves
        self._catalog = catalog
        self._heads = Flights[Head](nursery)
        self._listings = Flights[Listing](nursery)
        self._nursery = nursery
        self._away = False

    async def head(self, name: str, rev: str) -> Head:
        if not (shelf := self._shelves.current):
            return await self._hub.head(name, rev)
        ask = partial(self._head_from_hub, shelf, name, rev)
        flight = self._fly(self._heads, (name.lower(), rev), ask)
        return await self._answer(flight, partial(self._head_from_tier, shelf, name, rev))

    async def listing(self, head: Head) -> Listing:
        ask = partial(self._hub.listing, head.repo, head.commit)
        if not (shelf := self._shelves.current):
            return await ask()
        read = partial(pointers.read_listing, head.repo, head.commit)
        flight = self._fly(self._listings, (head.repo, head.commit), ask)
        return await self._answer(flight, partial(shelf.search, head.restricted, read, insist=True))

    async def has_repo(self, name: str) -> bool:
        if not (shelf := self._shelves.current):
            return False
        with suppress(ModelfsError):
            return await shelf.ask(partial(_newest, shelf, name, "")) is not None
        return False

    def _fly[T](
        self, flights: Flights[T], key: Hashable, ask: Callable[[], Awaitable[T]]
    ) -> Flight[T]:
        """The request goes on after the tier has answered, and so notices the Hub's return."""

        async def work() -> T:
            away = False
            try:
                return await ask()
            except Unavailable:
                away = True
                raise
            finally:
                self._away = away

        return flights.join(key, work)

    async def _answer[T](
        self, flight: Flight[T], from_tier: Callable[[], Awaitable[T | None]]
    ) -> T:
        """Whatever the Hub says counts, a refusal too."""
        with trio.move_on_after(_SILENCE_AGAIN if self._away else _SILENCE):
            with suppress(Offline, Unavailable):
                return await flight.result()
        self._away = True
        found = None
        try:
            found = await from_tier()
        except ModelfsError:
            if self._hub.gate.offline:
                raise
        answered = flight.done.is_set() and not isinstance(flight.outcome, Offline | Unavailable)
        return found if found is not None and not answered else await flight.result()

    async def _head_from_hub(self, shelf: Shelf, name: str, rev: str) -> Head:
        head = await self._hub.head(name, rev)
        for spelling in {name.lower(), head.repo.lower()}:
            self.confirmed.put((spelling, rev), (head.commit, time.time()), float("inf"))
            if head.restricted and shelf.settings.publish:
                self._nursery.start_soon(_withdraw, shelf, spelling, [rev, head.commit, ""])
        return head

    async def _head_from_tier(self, shelf: Shelf, name: str, rev: str) -> Head | None:
        offline = self._hub.gate.offline
        if not (head := await shelf.ask(partial(_newest, shelf, name, rev), insist=offline)):
            return None
        ref = self._catalog.ref(name, rev)
        if ref and head.modified < ref.revision.modified and not offline:
            return None  # the tier is behind this host
        closed = any(known.restricted for known in self._catalog.named(head.repo))
        return Head(head.repo, head.commit, head.restricted or closed, head.modified)


def _newest(shelf: Shelf, name: str, rev: str) -> Head | None:
    """A repo that has been both is private, unless the Hub called it public later."""
    key, private = layout.pointer(name, rev), None
    public, _ = shelf.area(False).read(key, Pointer)
    with suppress(Denied):
        private, _ = shelf.area(True).read(key, Pointer)
    found = private if private and not (public and public.seen > private.seen) else public
    return Head(found.repo, found.commit, found is private, found.modified) if found else None


async def _withdraw(shelf: Shelf, name: str, revs: list[str]) -> None:
    """A repo may have been published before it was closed."""
    with suppress(ModelfsError):
        await shelf.ask(partial(pointers.withdraw, name, revs, shelf.area(False)))
