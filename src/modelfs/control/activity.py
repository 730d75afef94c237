"""What `top` shows."""

import functools
import time
from itertools import islice

from modelfs.cache.entries import INTAKE, UNCLAIMED, Entry, Hold
from modelfs.control import messages
from modelfs.control.manage import process_name
from modelfs.control.report import PRIVATE, may_see
from modelfs.control.server import Client
from modelfs.engines.registry import Engine
from modelfs.engines.toolbox import tail
from modelfs.targets import SHORT_HASH
from modelfs.tree.root import Tree

_NEXT_OUT = 100


def activity(tree: Tree, status: messages.Status, client: Client) -> messages.Activity:
    cache = tree.cache
    entries = cache.entries.by_key.values()
    idle = (
        entry
        for entry in cache.budget.first_to_go(entries)
        if not (entry.pinned or entry.holds)
        and any(digest not in cache.entries.protected for digest in entry.files)
    )
    next_out = [
        messages.Idle(_name(tree, client, entry), cache.entries.cached(entry), entry.last_used)
        for entry in islice(idle, _NEXT_OUT)
    ]
    engines = [engine for engine in tree.engines.registry.engines.values() if engine.activity]
    builds = sorted((_build(engine, client) for engine in engines), key=lambda each: each.state)
    return messages.Activity(status, builds, _holders(tree, client), next_out)


def _holders(tree: Tree, client: Client) -> list[messages.Holder]:
    """Processes first, and the most bytes first. Outsiders are not told whose they are."""
    who = functools.cache(process_name) if client.trusted else lambda _: "a process"
    found, kept = [], []
    for entry in tree.cache.entries.by_key.values():
        holds: dict[str, list[Hold]] = {}
        for hold in entry.holds:
            holds.setdefault(who(hold.pid), []).append(hold)
        for process, held in holds.items():
            digests = {hold.digest for hold in held}
            size = sum(digest.size for digest in digests)
            found.append(messages.Holder(_name(tree, client, entry), process, len(digests), size))
        if entry.pinned or entry.imported:
            name, by = _name(tree, client, entry), None if entry.pinned else "an import"
            size = tree.cache.entries.cached(entry)
            kept.append(messages.Holder(name, by, len(entry.files), size))
    found.sort(key=lambda each: (-each.size, each.process))
    return found + sorted(kept, key=lambda each: -each.size)


def _name(tree: Tree, client: Client, entry: Entry) -> str:
    if entry.key == UNCLAIMED:
        return "(unclaimed files)"
    if entry.key.startswith(INTAKE):
        return "(being imported)"
    if not may_see(tree.cache, client, entry.key):
        return PRIVATE
    revision = tree.cache.catalog.revisions.get(entry.key)
    if revision and (engine := tree.engines.registry.engines.get(revision.engine or "")):
        return _engine_name(engine)
    if revision and revision.is_model:
        return f"{revision.repo}@{revision.commit}"
    if revision and revision.object_path:
        return f"{'/'.join(revision.object_path)}@{revision.commit.partition('.')[0]}"
    return entry.key.lstrip("/")


def _engine_name(engine: Engine) -> str:
    return f"{engine.spec.recipe} of {engine.source} ({engine.spec.hash[:SHORT_HASH]})"


def _build(engine: Engine, client: Client) -> messages.Build:
    assert engine.activity
    shown, running = client.trusted or not engine.state.restricted, engine.activity == "building"
    return messages.Build(
        name=_engine_name(engine) if shown else PRIVATE,
        state=engine.activity,
        seconds=time.monotonic() - engine.started if running else None,
        last_line=tail(bytes(engine.log), 1) if shown and running else "",
    )
