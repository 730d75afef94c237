"""Hands each request to the code that answers it."""

from collections.abc import Callable
from typing import assert_never

from modelfs import names
from modelfs.control import engines, manage, messages, report
from modelfs.control.explain import explain
from modelfs.control.lookup import find
from modelfs.control.prefetch import prefetch
from modelfs.control.server import Client
from modelfs.control.telemetry import Telemetry
from modelfs.control.usage_messages import CommandRan, GetUsage
from modelfs.tree.root import Tree


async def answer(
    tree: Tree,
    mount: Callable[[], report.MountState],
    reload: Callable[[messages.Reload, Client], messages.Reloaded],
    telemetry: Telemetry,
    request: messages.Request,
    client: Client,
) -> object:
    tree.cache.mapped.sweep()
    of_engine = getattr(request, "path", ())[:1] == (names.ENGINES,)
    match request:
        case messages.AddEngine():
            return await engines.add(tree, request, client)
        case messages.BuildEngine():
            return await engines.build(tree, request, client)
        case messages.ListEngines():
            return engines.listing(tree, client)
        case messages.EngineLog():
            return await engines.log(tree, request, client)
        case messages.ForgetEngine():
            return await engines.remove(tree, request, client)
        case messages.Locate() if of_engine:
            return await engines.locate(tree, request, client)
        case messages.GetStatus():
            return report.status(tree, mount(), client)
        case messages.ListModels():
            return report.models(tree.cache, client)
        case messages.Locate():
            target = await find(tree, client, request.path)
            revision = target.revision
            return messages.Location(revision.repo, target.place.rev, revision.commit, target.path)
        case messages.Explain():
            return await explain(tree, request, client)
        case messages.Prefetch():
            return await (engines.prefetch if of_engine else prefetch)(tree, request, client)
        case messages.Unpin():
            return await (engines.unpin if of_engine else manage.unpin)(tree, request, client)
        case messages.Remove():
            return await (engines.remove if of_engine else manage.remove)(tree, request, client)
        case messages.Refresh():
            return await manage.refresh(tree, request, client)
        case messages.Reload():
            return reload(request, client)
        case CommandRan() | GetUsage():
            return telemetry.answer(request, client)
        case _:
            assert_never(request)
