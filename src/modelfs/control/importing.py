"""`import`: takes the files of many revisions in at once, and adds each when its files are in."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, closing

import trio

from modelfs.cache import hashing
from modelfs.cache.blob import disk_cost
from modelfs.cache.drafts import Offer, Outcome
from modelfs.cache.intake import Intake, Tally
from modelfs.control.import_channel import Channel
from modelfs.control.lookup import require_trust
from modelfs.control.messages.importing import (
    Import,
    Imported,
    ImportedModel,
    Skipped,
    Source,
    SourceFile,
)
from modelfs.control.server import Client
from modelfs.digest import Digest
from modelfs.errors import Corrupt, ModelfsError, as_error
from modelfs.listing import Item, Listing
from modelfs.tree.branches import outlast_leases
from modelfs.tree.root import Tree
from modelfs.units import MIB

_BATCH_FILES = 64
_BATCH_BYTES = 8 * MIB
_MOST_CROWDS = 8  # batches of several files at a time; each file takes two descriptors

Batch = dict[int, SourceFile]  # by position in the plan


async def import_(tree: Tree, request: Import, client: Client) -> Imported:
    require_trust(tree, client, "import models")
    with closing(Channel(client.descriptors)) as channel:
        plan = await channel.plan(request.plan_size)
        return await _Import(tree, client, channel, request.public).run(plan)


def _batches(files: dict[int, SourceFile]) -> Iterator[Batch]:
    """Largest first. A large file is a batch by itself."""
    batch: Batch = {}
    room = _BATCH_BYTES
    for position, file in sorted(files.items(), key=lambda pair: -pair[1].size):
        if batch and (file.size > room or len(batch) == _BATCH_FILES):
            yield batch
            batch, room = {}, _BATCH_BYTES
        batch[position] = file
        room -= file.size
    if batch:
        yield batch


def _size(batch: Batch) -> int:
    return sum(file.size for file in batch.values())


class _Import:
    def __init__(self, tree: Tree, client: Client, channel: Channel, public: bool) -> None:
        self._tree = tree
        self._cache = tree.cache
        self._client = client
        self._channel = channel
        self._public = public
        self._result = Imported([], [])
        self._tally = Tally()
        self._slots = trio.Semaphore(hashing.WORKERS)
        self._crowds = trio.Semaphore(_MOST_CROWDS)
        self._turns = defaultdict[str, trio.Lock](trio.Lock)  # so that shared content is read once
        self._sizes = {digest.size for digest in self._cache.store.blobs}
        self._running: set[hashing.Work] = set()
        self._done = 0
        self._moved = False  # a name that readers may know

    async def run(self, plan: list[Source]) -> Imported:
        total = sum(file.size for source in plan for file in source.files)
        self._client.progress = lambda: (self._done + sum(w.done for w in self._running), total)
        async with trio.open_nursery() as nursery:
            for number, source in enumerate(plan):
                await nursery.start(self._source, number, source)
        await self._cache.store.sync_names()
        await self._cache.index.flush()
        if self._moved:
            self._tree.engine_tree.forget_links()
            await outlast_leases()
        result = self._result
        result.models.sort(key=lambda model: (model.repo, model.commit))
        result.copied, result.reflinked = self._tally.copied, self._tally.reflinked
        return result

    async def _source(
        self, number: int, source: Source, task_status: trio.TaskStatus[None]
    ) -> None:
        """The next one starts when this one's last file has."""
        items: list[Item] = []
        failures: list[ModelfsError] = []
        files = self._vet(source)

        async def take(batch: Batch) -> None:
            work = hashing.Work()
            if len(batch) == 1:  # its count starts again at each file
                self._running.add(work)
            try:
                for position, outcome in (await self._batch(intake, number, batch, work)).items():
                    file = batch[position]
                    if isinstance(outcome, Corrupt):
                        self._skip(f"{source.folder}/{file.path}", outcome)
                    else:
                        items.append(Item(file.path, file.size, outcome))
            except Exception as error:
                failures.append(as_error(error))
            self._running.discard(work)
            self._done += _size(batch)
            self._slots.release()

        try:
            with closing(Intake(self._cache, self._client.pid, self._tally)) as intake:
                try:
                    self._require_allowed(source)
                    intake.expect(self._room_for(files.values()))
                except ModelfsError as error:
                    failures.append(error)
                async with trio.open_nursery() as nursery:
                    for batch in _batches(files):
                        if failures:
                            self._done += _size(batch)
                        else:
                            await self._slots.acquire()
                            nursery.start_soon(take, batch)
                    task_status.started()
                if failures:
                    raise failures[0]
                if items:
                    await self._add(source, Listing(items))
        except Exception as error:
            self._skip(source.folder, as_error(error))

    def _require_allowed(self, source: Source) -> None:
        policy, listed = self._tree.policy, self._tree.imports.listed(source.repo, source.commit)
        policy.require_name(source.repo)
        policy.require_repo(listed.repo if listed else source.repo, private=False)

    def _vet(self, source: Source) -> dict[int, SourceFile]:
        """The files by position. Where the host has the Hub's listing, they must be its files."""
        files = dict(enumerate(source.files))
        if not (revision := self._tree.imports.listed(source.repo, source.commit)):
            return files
        listed = {item.path: item for item in self._cache.catalog.listing(revision).files}
        for position, file in enumerate(source.files):
            if not (item := listed.get(file.path)) or item.size != file.size:
                fault = Corrupt("the Hub lists no file of this name and size in the commit")
                self._skip(f"{source.folder}/{file.path}", fault)
                self._done += files.pop(position).size
            elif item.digest:
                file.digests = [item.digest]
        return files

    def _room_for(self, files: Iterable[SourceFile]) -> int:
        """A file with no hash is taken to be cached if one of its size is."""
        safe = self._cache.entries.protected
        costs = {
            file.digests[0] if file.digests else file.path: disk_cost(file.size)
            for file in files
            if not any(digest in safe for digest in file.digests)
            and (file.digests or file.size not in self._sizes)
        }
        return sum(costs.values())

    async def _batch(
        self, intake: Intake, source: int, batch: Batch, work: hashing.Work
    ) -> dict[int, Outcome]:
        digests = {position: list(map(Digest, file.digests)) for position, file in batch.items()}
        async with AsyncExitStack() as stack:
            if largest := next(iter(digests.values())):
                await stack.enter_async_context(self._turns[largest[0]])
            found: dict[int, Outcome] = {
                position: digest
                for position in batch
                if (digest := await intake.find(digests[position]))
            }
            wanted, offers = [position for position in batch if position not in found], {}
            if len(wanted) > 1:
                await stack.enter_async_context(self._crowds)
            opened = await stack.enter_async_context(self._channel.open(source, wanted))
            for position, descriptor in zip(wanted, opened, strict=True):
                if isinstance(descriptor, Corrupt):
                    found[position] = descriptor
                else:
                    offers[position] = Offer(descriptor, batch[position].size, digests[position])
            if alike := {
                p: o for p, o in offers.items() if not o.digests and o.size in self._sizes
            }:
                known = await intake.recognise(list(alike.values()), work)
                found |= {p: outcome for p, outcome in zip(alike, known, strict=True) if outcome}
            if new := {p: offer for p, offer in offers.items() if p not in found}:
                found.update(zip(new, await intake.take(list(new.values()), work), strict=True))
            return found

    async def _add(self, source: Source, listing: Listing) -> None:
        imports, facts = self._tree.imports, (source.refs, listing, source.modified, self._public)
        await self._cache.store.sync_names()
        async with self._tree.imports.adding:
            before = {r for r in self._cache.catalog.named(source.repo) if r.refs}
            if source.commit:
                revision = await imports.add_snapshot(source.repo, source.commit, *facts)
            else:
                revision = await imports.add_folder(source.repo, *facts)
        if revision.restricted:
            self._tree.engines.registry.close_those_of(revision)
        self._moved |= bool(before - {revision})
        refs = sorted({ref.rev for ref in revision.refs if not ref.fixed})
        size = len(listing.files), listing.size
        self._result.models.append(
            ImportedModel(revision.repo, revision.commit, refs, *size, revision.restricted)
        )

    def _skip(self, path: str, error: ModelfsError) -> None:
        self._result.skipped.append(Skipped(path, str(error), error.exit_code))
