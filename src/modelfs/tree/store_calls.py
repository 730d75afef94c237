"""Asks a store from the event loop, with a deadline, and not again straight after an outage."""

from collections.abc import Callable
from contextlib import suppress

import trio

from modelfs.config import Config
from modelfs.errors import Denied, NotFound, Unavailable
from modelfs.flights import Flight
from modelfs.origins.stores import Store, client
from modelfs.origins.stores.protocol import no_such_key
from modelfs.recent import Recent
from modelfs.store_settings import StoreSettings
from modelfs.tree.store_folder import Seen

_THREADS = 16
_SHORT_WAIT = 1.5  # seconds; what is cached opens this late at worst, however the store is doing
_REMEMBER_FAULT = 3  # so that one failed load does not wait out an outage once for every stat


class Calls:
    def __init__(self, settings: StoreSettings, config: Config) -> None:
        self.faults = Recent[str, Unavailable]()  # by bucket
        self._settings = settings
        self._config = config
        self._threads = trio.CapacityLimiter(_THREADS)
        self._slow = False

    async def ask[T](self, bucket: str, request: Callable[[Store], T]) -> T:
        if fault := self.faults.get(bucket):
            raise fault.with_traceback(None)
        try:
            with trio.move_on_after(self._config.open_timeout):
                answer = await trio.to_thread.run_sync(
                    lambda: request(client(self._settings, self._config)),
                    limiter=self._threads,
                    abandon_on_cancel=True,
                )
                self._slow = False
                return answer
            raise Unavailable("the store does not answer", "check it, and the way to it")
        except Unavailable as error:
            self.faults.put(bucket, error, _REMEMBER_FAULT)
            raise

    async def briefly[T](self, flight: Flight[T]) -> T | None:
        """None if it takes long. Once one has, nobody waits until the store has answered."""
        with trio.move_on_after(0 if self._slow else _SHORT_WAIT):
            return await flight.result()
        self._slow = not flight.done.is_set()
        return None


def probe(store: Store, bucket: str, key: str) -> Seen:
    """What one name is, without listing the folder that it is in."""
    if not key:
        if not store.has_bucket(bucket):
            raise no_such_key()
        return Seen(None)
    info, refusal = None, None
    try:
        with suppress(NotFound):
            info = store.stat(bucket, key)
    except Denied as error:
        refusal = error
    try:
        if not (info and info.size) and store.is_prefix(bucket, key):
            return Seen(None)
    except Denied as error:
        if not info and store.has_bucket(bucket):  # which raises for a wrong login
            return Seen(None, refusal=error)
    if not info:
        raise refusal or no_such_key()
    return Seen(info)
