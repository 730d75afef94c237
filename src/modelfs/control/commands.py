"""Hands each request to the code that answers it."""

from collections.abc import Callable
from functools import partial
from typing import assert_never

import trio

from modelfs import names
from modelfs.control import engines, manage, messages, objects, report
from modelfs.control.activity import activity
from modelfs.control.diagnose import diagnose
from modelfs.control.explain import explain
from modelfs.control.importing import import_
from modelfs.control.lookup import find
from modelfs.control.pins import Pins
from modelfs.control.prefetch import prefetch
from modelfs.control.reload import reload
from modelfs.control.server import Client
from modelfs.control.telemetry import Telemetry
from modelfs.control.verify import verify
from modelfs.settings import Settings
from modelfs.tree.root import Tree


class Commands:
    def __init__(
        self,
        tree: Tree,
        settings: Settings,
        mount: Callable[[], report.MountState],
        finish_closes: Callable[[], None],
        nursery: trio.Nursery,
    ) -> None:
        self._tree = tree
        self._settings = settings
        self._mount = mount
        self._finish_closes = finish_closes
        self._pins = Pins(settings.config, tree.cache)
        self._telemetry = Telemetry(tree, mount)
        nursery.start_soon(self._pins.run, self.answer)
        nursery.start_soon(self._telemetry.run)

    def _status(self, client: Client) -> messages.Status:
        return report.status(self._tree, self._mount(), self._pins.report(), client)

    async def answer(self, request: messages.Request, client: Client) -> object:
        tree = self._tree
        self._finish_closes()  # what was closed before the command began is not in use
        tree.cache.mapped.sweep()
        of_engine = getattr(request, "path", ())[:1] == (names.ENGINES,)
        of_store = getattr(request, "path", ())[:1] == (names.STORES,)
        match request:
            case messages.Locate() if of_store:
                return await objects.locate(tree, request, client)
            case messages.Explain() if of_store:
                return await objects.explain(tree, request, client)
            case messages.Remove() if of_store:
                return await objects.remove(tree, request, client)
            case messages.Refresh() if of_store:
                return await objects.refresh(tree, request, client)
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
                return self._status(client)
            case messages.GetActivity():
                return activity(tree, self._status(client), client)
            case messages.Diagnose():
                return await diagnose(tree)
            case messages.ListRecipes():
                return sorted(tree.engines.planner.recipes)
            case messages.ListModels():
                return report.models(tree, client)
            case messages.Locate():
                target = await find(tree, client, request.path)
                revision = target.revision
                return messages.Location(
                    revision.repo, target.place.rev, revision.commit, target.path
                )
            case messages.Explain():
                return await explain(tree, request, client)
            case messages.Prefetch():
                fetch = objects.prefetch if of_store else prefetch
                on_pin = partial(self._pins.note_pin, client)
                return await (engines.prefetch if of_engine else fetch)(
                    tree, request, client, on_pin
                )
            case messages.Unpin():
                unpin = objects.unpin if of_store else manage.unpin
                unpinned = await (engines.unpin if of_engine else unpin)(tree, request, client)
                self._pins.note_unpin(unpinned)
                return unpinned
            case messages.Remove():
                return await (engines.remove if of_engine else manage.remove)(tree, request, client)
            case messages.Refresh():
                return await manage.refresh(tree, request, client)
            case messages.Import():
                return await import_(tree, request, client)
            case messages.Verify():
                return await verify(tree, request, client)
            case messages.Reload():
                return reload(tree, self._settings, self._pins, request, client)
            case messages.CommandRan() | messages.GetUsage():
                return self._telemetry.answer(request, client)
            case _:
                assert_never(request)
