"""`status` and `ls`."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.control import messages
from modelfs.control.server import Client
from modelfs.tree.root import Tree

PRIVATE = "(a private model)"

_VERSION = version("modelfs")


@dataclass(frozen=True)
class MountState:
    point: Path
    passthrough: bool
    reason: str
    open_files: int
    served_reads: int


def may_see(cache: Cache, client: Client, entry: str) -> bool:
    """Whether the client may learn the entry's name."""
    revision = cache.catalog.revisions.get(entry)
    return client.trusted or (revision is not None and not revision.restricted)


def status(
    tree: Tree, mount: MountState, pins: list[messages.ConfigPin], client: Client
) -> messages.Status:
    cache, transfers = tree.cache, []
    for download in tree.scheduler.downloads.values():
        file, blob = download.file, download.blob
        if blob and blob.verified:
            continue
        shown = may_see(cache, client, file.entry)
        transfers.append(
            messages.Transfer(
                path=file.path if shown else PRIVATE,
                size=file.digest.size,
                cached=blob.present if blob else 0,
                waiting=download.waiting.total(),
                error=download.error.cause if download.error and shown else None,
            )
        )
    return messages.Status(
        version=_VERSION,
        pid=os.getpid(),
        mount=_text(mount.point),
        cache_dir=_text(cache.store.folder),
        endpoint=tree.hub.gate.endpoint,
        offline=tree.hub.gate.offline,
        read_path="passthrough" if mount.passthrough else "served",
        read_path_reason=mount.reason,
        limit=cache.budget.limit,
        used=cache.budget.used(),
        reserved=cache.entries.reserved,
        models=sum(r.is_model and r.key in cache.entries.by_key for r in _models(cache)),
        open_files=mount.open_files,
        served_reads=mount.served_reads,
        fetched_bytes=tree.scheduler.filler.fetched,
        transfers=transfers,
        pins=pins if client.trusted else [],
        shared=_shared(tree),
    )


def _shared(tree: Tree) -> messages.Shared | None:
    if not (shelf := tree.tier.shelves.current):
        return None
    uploading = tree.tier.publisher.uploading()
    return messages.Shared(shelf.settings.url, shelf.settings.publish, uploading, shelf.trouble)


def models(tree: Tree, client: Client) -> list[messages.Model]:
    shown = (r for r in _models(tree.cache) if client.trusted or not r.restricted)
    found = [model(tree.cache, revision, tree.policy.blocks(revision)) for revision in shown]
    return sorted(found, key=lambda model: -(model.last_used or 0))


def model(cache: Cache, revision: Revision, blocked: bool = False) -> messages.Model:
    entry = cache.entries.by_key.get(revision.key)
    refs = sorted(revision.refs, key=lambda ref: ref.checked)
    newer = {ref.rev: ref.newer for ref in refs if not ref.fixed}
    return messages.Model(
        repo="/".join(revision.object_path) or revision.repo,
        commit=revision.commit.partition(".")[0],
        refs=[messages.Ref(name, commit) for name, commit in sorted(newer.items())],
        cached=cache.entries.cached(entry) if entry else 0,
        size=revision.size,
        last_used=entry.last_used if entry else None,
        pinned=entry is not None and entry.pinned,
        private=revision.restricted,
        open_files=len(entry.holds) if entry else 0,
        blocked=blocked,
        imported=bool(revision.imported),
    )


def _models(cache: Cache) -> list[Revision]:
    """With the objects that are cached."""
    revisions, used = cache.catalog.revisions.values(), cache.entries.by_key
    return [it for it in revisions if it.is_model or (it.key in used and not it.engine)]


def _text(path: Path) -> str:
    return bytes(path).decode(errors="replace")
