"""Online clients that are ahead of a branch that we hold still.

Such a client learns the commit from the Hub, looks it up under hub/, and then fails on the
read-only mount unless the branch's file names that commit too. Moving the branch would split the
loads of others. So the file names the newer commit to each process that has looked that commit
up, and to no other. The kernel is given no lease on either name meanwhile, so that it always asks.
"""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from modelfs import names, processes
from modelfs.cache.catalog import Catalog, Ref, Revision
from modelfs.errors import ModelfsError
from modelfs.flights import Flights
from modelfs.recent import Recent
from modelfs.tree.place import FOREVER, LEASE
from modelfs.tree.resolver import Resolver

_MOST_CHECKS = 4  # for one commit; some repos have a branch for every step of their training
_REMEMBER_CHECK = 300  # seconds

_Process = tuple[str, bytes]


def _process(thread: int) -> _Process | None:
    """Its id and its start time, since ids are reused. None if it is hidden from us."""
    try:
        group = processes.status(thread)["Tgid"]
        return group, Path(f"/proc/{group}/stat").read_bytes().rpartition(b")")[2].split()[19]
    except KeyError, OSError:
        return None


class Ahead:
    def __init__(self, catalog: Catalog, resolver: Resolver, nursery: trio.Nursery) -> None:
        self._catalog = catalog
        self._resolver = resolver
        self._checks = Flights[None](nursery)
        self._checked = Recent[tuple[Ref, str], bool]()
        # Not in `Ref.newer`, which would move an idle branch before its time.
        self._heads = Recent[tuple[Ref, str], str]()
        self._leased_until = Recent[tuple[str, str], float]()
        self._entered = Recent[tuple[_Process | None, str, str], float]()

    def newer(self, ref: Ref) -> set[str]:
        """The commits that the Hub has named for it since the one that it is on."""
        held = ref.revision.commit
        return {commit for commit in (ref.newer, self._heads.get((ref, held))) if commit} - {held}

    def is_ahead(self, name: str, revision: Revision) -> bool:
        return any(revision.commit in self.newer(ref) for ref in self._moving(name))

    async def notice(self, name: str, revision: Revision, *, is_new: bool) -> None:
        """Somebody wants this commit. If a branch has gone there, outlast the earlier leases."""
        for ref in self._suspects(name, revision, is_new):
            if self.is_ahead(name, revision):
                break
            try:
                await self._checks.join(ref, partial(self._check, ref)).result()
            finally:
                self._checked.put((ref, revision.commit), True, _REMEMBER_CHECK)
        if self.is_ahead(name, revision):
            key = name.lower(), revision.commit
            until = self._leased_until.get(key) or trio.current_time() + LEASE + 0.05
            self._leased_until.put(key, until, FOREVER)
            await trio.sleep_until(until)

    def enter(self, pid: int, name: str, commit: str) -> None:
        if process := _process(pid):
            self._entered.put((process, name.lower(), commit), time.monotonic(), FOREVER)

    def followed(self, pid: int, name: str, rev: str) -> Revision | None:
        """The newer commit of this branch that the process has last looked up, if any."""
        if not (ref := self._catalog.ref(name, rev)):
            return None
        process, newer = _process(pid), self.newer(ref)
        entered = {
            revision: when
            for revision in self._catalog.named(name)
            if revision.commit in newer
            and (when := self._entered.get((process, ref.name, revision.commit)))
        }
        return max(entered, key=entered.__getitem__, default=None)

    async def _check(self, ref: Ref) -> None:
        with suppress(ModelfsError):
            head = await self._resolver.head(ref.name, ref.rev)
            self._heads.put((ref, ref.revision.commit), head.commit, FOREVER)

    def _moving(self, name: str) -> list[Ref]:
        return [ref for ref in self._catalog.refs.get(name.lower(), {}).values() if not ref.fixed]

    def _suspects(self, name: str, revision: Revision, is_new: bool) -> list[Ref]:
        """None for an import, or a commit that a branch is on or has left: these cost no call."""
        refs = self._moving(name)
        if revision.imported or any(ref.revision is revision for ref in refs):
            return []
        refs.sort(key=lambda ref: (ref.rev != names.DEFAULT_REV, -ref.still_until))
        return [
            ref
            for ref in refs[:_MOST_CHECKS]
            if (is_new or revision.modified >= ref.revision.modified)
            and not self._checked.get((ref, revision.commit))
        ]
