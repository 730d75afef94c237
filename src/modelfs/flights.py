"""Shares one piece of background work among all who ask for it, and lets it outlive them."""

from collections.abc import Awaitable, Callable, Hashable

import trio

from modelfs.errors import ModelfsError, as_error


class Flight[T]:
    outcome: T | ModelfsError

    def __init__(self) -> None:
        self.done = trio.Event()

    async def result(self) -> T:
        await self.done.wait()
        if isinstance(self.outcome, ModelfsError):
            raise self.outcome.with_traceback(None)
        return self.outcome


class Flights[T]:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._flights: dict[Hashable, Flight[T]] = {}

    def join(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> Flight[T]:
        if key not in self._flights:
            self._flights[key] = Flight()
            self._nursery.start_soon(self._fly, key, work)
        return self._flights[key]

    async def _fly(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> None:
        flight = self._flights[key]
        try:
            flight.outcome = await work()
        except Exception as error:
            flight.outcome = as_error(error)
        del self._flights[key]
        flight.done.set()
