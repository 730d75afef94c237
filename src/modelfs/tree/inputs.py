"""Models and objects as the inputs of engines."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

import trio

from modelfs.cache.catalog import Catalog, Revision, object_path
from modelfs.digest import Digest
from modelfs.transfer.download import Need, RemoteFile
from modelfs.transfer.reader import Reader, fetch_all
from modelfs.tree.files import Files
from modelfs.tree.objects import Objects
from modelfs.tree.resolver import Resolver


class Inputs:
    def __init__(
        self, catalog: Catalog, resolver: Resolver, objects: Objects, files: Files
    ) -> None:
        self._catalog = catalog
        self._resolver = resolver
        self._objects = objects
        self._files = files

    async def revision(self, repo: str, commit: str) -> Revision:
        if path := object_path(repo):
            return await self._objects.snapshot(tuple(filter(None, path)))
        return await self._resolver.resolve(repo, commit)

    async def digests(self, revision: Revision, paths: list[str]) -> dict[str, Digest]:
        if revision.object_path:
            digests = {it.path: it.digest for it in self._catalog.listing(revision).files}
            return {path: digest for path in paths if (digest := digests[path])}
        return {path: (await self._files.remote(revision, path)).digest for path in paths}

    async def fetch(
        self, repo: str, commit: str, inputs: Mapping[str, str], holding: ExitStack
    ) -> dict[str, Digest]:
        readers: list[Reader] = []

        def hold(revision: Revision, files: list[RemoteFile]) -> None:
            for reader in self._files.hold(revision, files, os.getpid()):
                holding.callback(reader.close)
                readers.append(reader)

        if source := object_path(repo):
            for revision in await self._objects.inputs(source[:-1], inputs):
                hold(revision, [self._objects.remote(revision)])
                await trio.lowlevel.checkpoint()
        else:
            revision = await self.revision(repo, commit)
            hold(revision, [await self._files.remote(revision, path) for path in inputs])
        await fetch_all(readers, Need.WHOLE)
        return {path: reader.file.digest for path, reader in zip(inputs, readers, strict=True)}
