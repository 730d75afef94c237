"""The `engine` commands, and the other commands where their target is an engine."""

import codecs

from modelfs import names
from modelfs.control import durable, messages
from modelfs.control.fetching import OnPin
from modelfs.control.lookup import find, require_trust
from modelfs.control.manage import PINNED, finish_removal, kept_open
from modelfs.control.server import Client
from modelfs.engines.registry import Engine
from modelfs.errors import BadInput, Busy, ModelfsError
from modelfs.tree.branches import outlast_leases
from modelfs.tree.engines import BY_NAME, is_link
from modelfs.tree.place import TreePath
from modelfs.tree.root import Tree
from modelfs.units import format_size


async def _find(
    tree: Tree, client: Client, path: TreePath, *, to_remove: bool = False
) -> tuple[Engine, TreePath]:
    """The engine, and the components below its folder. Builds nothing."""
    if path[:1] != (names.ENGINES,) or not path[1:]:
        raise BadInput(
            "this is not an engine", "give its hash, or the path that `engine add` prints"
        )
    if path[1] != BY_NAME:
        engine, rest = tree.engine_tree.named(path[1], by_prefix=True), path[2:]
    else:
        for depth in range(3, len(path) + 1):
            tree.peek(path[:depth])
            if is_link(path[:depth]):
                engine, rest = await tree.follow(path[:depth], client.trusted), path[depth:]
                break
        else:
            raise BadInput("this folder is not an engine", "go on to RECIPE/OWNER/NAME/REVISION")
    tree.require(client.trusted or not engine.state.restricted)
    if not to_remove:
        tree.policy.require_engine(engine)
    return engine, rest


def describe(tree: Tree, engine: Engine) -> messages.Engine:
    engines, spec = tree.engines, engine.spec
    built, failure = engines.built(engine), engines.failure(engine)
    entry = engines.registry.entry(engine)
    return messages.Engine(
        hash=spec.hash,
        path=engine.path,
        recipe=spec.recipe,
        repo=engine.source,
        commit=spec.commit,
        options=spec.options,
        builder=spec.tools.builder,
        gpu=spec.tools.gpu,
        state=engine.activity or ("built" if built else "failed" if failure else "not built"),
        error=failure.cause if failure else None,
        size=built.size if built else 0,
        seconds=engine.state.seconds,
        last_used=entry.last_used if entry else None,
        pinned=entry is not None and entry.pinned,
        private=engine.state.restricted,
    )


def listing(tree: Tree, client: Client) -> list[messages.Engine]:
    engines = tree.engines.registry.engines.values()
    return [describe(tree, e) for e in engines if client.trusted or not e.state.restricted]


async def add(tree: Tree, request: messages.AddEngine, client: Client) -> messages.Engine:
    tree.engines.planner.check(request.recipe, request.options)
    target = await find(tree, client, request.path)
    if target.path:
        raise BadInput("an engine is built from a model, not from a part of one")
    known = len(tree.engines.registry.engines)
    engine = await tree.engines.planner.add(
        request.recipe, target.revision, request.options, replace=client.trusted
    )
    tree.require(client.trusted or not engine.state.restricted)
    tree.engines.drop_if_used_up(engine, 0)
    with durable.required(len(tree.engines.registry.engines) != known):
        await tree.cache.index.flush()
    return describe(tree, engine)


async def build(tree: Tree, request: messages.BuildEngine, client: Client) -> messages.Engine:
    engine, _ = await _find(tree, client, request.path)
    await _build(tree, engine, client, request.force)
    return describe(tree, engine)


async def _build(
    tree: Tree, engine: Engine, client: Client, force: bool, on_pin: OnPin | None = None
) -> None:
    """With `on_pin`, pin it too. Only the trusted may skip the back-off after a failure."""
    engines = tree.engines
    if force:
        require_trust(tree, client, "replace engines")
        await engines.hand_over(engine)
        if (entry := engines.registry.entry(engine)) and entry.holds:
            holder = kept_open(list(entry.holds))[0]
            raise Busy(f"{holder.path} is {holder.reason}", "close it, or leave out --force")
    engines.drop_if_used_up(engine, 0)
    start, before = engines.build if force else engines.ensure, engines.built(engine)
    revision = await start(engine, retry=client.trusted)
    if on_pin:  # at once, while a new engine is still held
        entry = tree.cache.entries.by_key[revision.key]
        tree.cache.budget.admit(entry.files)
        on_pin(engine.path, entry.pinned)
        tree.cache.entries.pin(entry, True)
    blobs = (tree.cache.store.blobs.get(f.digest) for f in tree.listing(revision).files if f.digest)
    saved = revision is before and all(blob and blob.published for blob in blobs)
    with durable.required(force or bool(on_pin) or not saved):
        await engines.save(revision)
        await tree.cache.index.flush()  # the save may have begun before the pin
    await engines.hand_over(engine)
    if force:
        await outlast_leases()


async def prefetch(
    tree: Tree, request: messages.Prefetch, client: Client, on_pin: OnPin
) -> messages.Fetched:
    if request.include or request.exclude:
        raise BadInput("an engine is built whole", "leave out --include and --exclude")
    if request.pin:
        require_trust(tree, client, "pin engines")
    engine, _ = await _find(tree, client, request.path)
    if request.pin and not tree.engines.is_reusable(engine):
        raise BadInput(f"the recipe {engine.spec.recipe} is not reusable, so it cannot be pinned")
    before = tree.engines.built(engine)
    if not request.dry_run:
        await _build(tree, engine, client, request.force, on_pin if request.pin else None)
    revision, entry = tree.engines.built(engine), tree.engines.registry.entry(engine)
    files = tree.listing(revision).files if revision else []
    report = [messages.FetchedFile(file.path, file.size, before is not None) for file in files]
    return messages.Fetched(engine.path, "", report, entry is not None and entry.pinned)


async def locate(tree: Tree, request: messages.Locate, client: Client) -> messages.Location:
    engine, rest = await _find(tree, client, request.path)
    return messages.Location(engine.path, "", "", "/".join(rest))


async def log(tree: Tree, request: messages.EngineLog, client: Client) -> messages.Log:
    engine, _ = await _find(tree, client, request.path)
    kept = tree.engines.registry.log(engine)
    new = kept[max(0, len(kept) - max(0, engine.log_end - request.start)) :]
    text, used = codecs.utf_8_decode(new, "replace", not engine.activity)
    return messages.Log(text, engine.log_end - len(new) + used, bool(engine.activity))


async def unpin(tree: Tree, request: messages.Unpin, client: Client) -> list[messages.Model]:
    require_trust(tree, client, "unpin engines")
    engine, _ = await _find(tree, client, request.path, to_remove=True)
    if not (entry := tree.engines.registry.entry(engine)) or not entry.pinned:
        return []
    size, held = tree.cache.entries.cached(entry), len(entry.holds)
    tree.cache.entries.pin(entry, False)
    await tree.cache.index.flush()
    private = engine.state.restricted
    return [messages.Model(engine.path, "", [], size, size, entry.last_used, False, private, held)]


async def remove(
    tree: Tree, request: messages.Remove | messages.ForgetEngine, client: Client
) -> messages.Removed:
    require_trust(tree, client, "remove engines")
    engine, _ = await _find(tree, client, request.path, to_remove=True)
    await tree.engines.hand_over(engine)
    registry, forget = tree.engines.registry, isinstance(request, messages.ForgetEngine)
    entry, before = registry.entry(engine), tree.cache.store.used
    needing = [e.path for e in registry.engines.values() if e.spec.upstream == engine.spec.hash]
    if engine.activity:
        kept = [messages.Kept(engine.path, engine.activity)]
    elif entry and entry.pinned:
        kept = [messages.Kept(engine.path, PINNED)]
    elif forget and needing:
        kept = [messages.Kept(engine.path, f"the input of {other}") for other in needing]
    elif not (kept := kept_open(registry.evict(engine))) and forget:
        registry.forget(engine)
    return await finish_removal(tree, before, [] if kept else [engine.path], kept)


async def state(tree: Tree, path: TreePath, client: Client) -> str:
    """For `why`. Raises what a read would meet."""
    engine, rest = await _find(tree, client, path)
    engines, what = tree.engines, f"this {engine.spec.recipe} engine of {engine.source}"
    if revision := engines.built(engine):
        tree.number(revision, rest)
        built = f"{what} is built ({format_size(revision.size)})"
        try:
            await engines.check_tools(engine)
        except ModelfsError as error:
            return f"{built}, but once it is evicted, {error}"
        return built
    if engine.activity:
        return f"{what} is {engine.activity}"
    await engines.check_tools(engine)
    if obstacle := engines.obstacle(engine):
        cause = f"the last read could not have it built: {obstacle.cause}"
        raise type(obstacle)(cause, f"{obstacle.remedy}; the next read tries again")
    if failure := engines.failure(engine):
        raise failure
    return f"{what} is not built, and the first read will build it"
