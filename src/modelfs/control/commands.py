"""Hands each request to the code that answers it."""

from collections.abc import Callable
from typing import assert_never

from modelfs.control import manage, messages, report
from modelfs.control.explain import explain
from modelfs.control.lookup import find
from modelfs.control.prefetch import prefetch
from modelfs.control.server import Client
from modelfs.tree.root import Tree


async def answer(
    tree: Tree, mount: Callable[[], report.MountState], request: messages.Request, client: Client
) -> object:
    match request:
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
            return await prefetch(tree, request, client)
        case messages.Unpin():
            return await manage.unpin(tree, request, client)
        case messages.Remove():
            return await manage.remove(tree, request, client)
        case messages.Refresh():
            return await manage.refresh(tree, request, client)
        case _:
            assert_never(request)
