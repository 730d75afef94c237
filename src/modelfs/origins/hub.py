"""The Hugging Face Hub: what a revision is, and which files it has."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import trio

from modelfs.config import Config
from modelfs.errors import Unavailable
from modelfs.listing import Listing
from modelfs.origins.http import CHECK_NETWORK, Http
from modelfs.origins.hub_answers import Head
from modelfs.origins.hub_file import HubFiles
from modelfs.origins.hub_gate import Gate

if TYPE_CHECKING:
    from modelfs.origins.hub_api import Api

__all__ = ["Head", "Hub"]


class Hub:
    def __init__(self, config: Config) -> None:
        self.gate = Gate()
        self.files = HubFiles(self.gate, Http(config.stall_timeout, 2 * config.connections))
        self._config = config
        self._threads = trio.CapacityLimiter(64)
        self._api: Api | None = None
        self._loading = threading.Lock()

    async def head(self, name: str, rev: str) -> Head:
        return await self._call(lambda api: api.head(name, rev))

    async def listing(self, repo: str, commit: str) -> Listing:
        return await self._call(lambda api: api.listing(repo, commit))

    async def ref_names(self, repo: str) -> list[str]:
        """Its branches and tags."""
        return await self._call(lambda api: api.ref_names(repo))

    async def _call[T](self, request: Callable[[Api], T]) -> T:
        self.gate.check_online()
        api = self._api or await self._in_thread(self._load)  # which is no wait for the Hub
        with trio.move_on_after(self._config.open_timeout + 2 * self._config.read_timeout):
            return await self._in_thread(partial(request, api))
        raise Unavailable("the Hub's answer does not end", CHECK_NETWORK)

    async def _in_thread[T](self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    def _load(self) -> Api:
        """At first need, since a start is a pause for readers and cached ones need no client."""
        with self._loading:
            if not self._api:
                from modelfs.origins.hub_api import Api

                self._api = Api(self.gate, self._config)
            return self._api
