"""From a recipe, a model and options to specs; and whether a spec's tools are still the host's."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Protocol

from modelfs import recipes
from modelfs.cache import Cache
from modelfs.cache.catalog import Revision
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.engines.registry import Engine, Registry
from modelfs.engines.spec import Spec, engine_hash
from modelfs.engines.toolbox import Toolbox
from modelfs.errors import BadInput, ModelfsError
from modelfs.values import spell


class Models(Protocol):
    """What engines need from the models' side of the tree."""

    async def revision(self, repo: str, commit: str) -> Revision: ...

    async def digests(self, revision: Revision, paths: list[str]) -> dict[str, Digest]: ...

    async def fetch(
        self, repo: str, commit: str, inputs: Mapping[str, str], holding: ExitStack
    ) -> dict[str, Digest]:
        """Make these files complete, and hold them until `holding` closes."""


class Planner:
    def __init__(
        self, cache: Cache, config: Config, registry: Registry, models: Models, toolbox: Toolbox
    ) -> None:
        self._cache = cache
        self._registry = registry
        self._models = models
        self._toolbox = toolbox
        self._config = config

    @property
    def recipes(self) -> Mapping[str, recipes.Recipe]:
        return self._config.recipes

    async def add(
        self, name: str, model: Revision, given: Mapping[str, str], *, replace: bool = False
    ) -> Engine:
        """Remember a spec for each stage, and return the last. Fetches and builds nothing."""
        specs: list[Spec] = []
        for stage in recipes.stages(self.recipes, name, given):
            recipe, options = stage.recipe, stage.options
            upstream, inputs = specs[-1].hash if specs else None, {}
            if not upstream:
                sizes = {file.path: file.size for file in self._cache.catalog.listing(model).files}
                digests = await self._models.digests(model, recipe.inputs(sizes, options))
                inputs = {path: str(digest) for path, digest in digests.items()}
            tools = await self._toolbox.tools(recipe)
            relevant = {key: value for key, value in options.items() if key not in recipe.ignore}
            earlier = {key: value for spec in specs[-1:] for key, value in spec.given.items()}
            spec = Spec(
                hash=engine_hash(recipe.name, relevant, tools, inputs, upstream),
                recipe=recipe.name,
                options=options,
                tools=tools,
                inputs=inputs,
                upstream=upstream,
                repo=model.repo,
                commit=model.commit,
                given=earlier | {f"{recipe.name}.{k}": spell(v) for k, v in options.items()},
            )
            specs.append(spec)
        return [self._registry.add(spec, model.restricted, replace=replace) for spec in specs][-1]

    def upstream(self, engine: Engine) -> Engine:
        if found := self._registry.engines.get(engine.spec.upstream or ""):
            return found
        raise ModelfsError("the engine that this is built from was forgotten", "add this one again")

    def check(self, name: str, given: Mapping[str, str]) -> None:
        """Refuse a wrong recipe or option before anything is asked of the Hub."""
        recipes.stages(self.recipes, name, given)

    async def require_same_tools(self, engine: Engine, stages: list[Engine]) -> None:
        """A hash is never built with other tools than those that it names.

        `stages` are what would have to be built for the engine, itself included.
        """
        changes = [change for stage in stages for change in await self._changes(stage.spec)]
        if changes:
            cause = f"this engine cannot be built any more: {'; '.join(changes)}"
            raise ModelfsError(cause, await self._successor(engine.spec))

    async def _changes(self, spec: Spec) -> list[str]:
        if not (recipe := self.recipes.get(spec.recipe)):
            raise ModelfsError(f"the config no longer has the recipe {spec.recipe}", "put it back")
        changes = spec.tools.changes(await self._toolbox.tools(recipe))
        try:
            allowed = {key: recipe.parse(key, spell(spec.options[key])) for key in recipe.options}
        except BadInput, KeyError:
            allowed = None
        if allowed != spec.options:
            changes.append("the recipe takes other options")
        return [f"for {spec.recipe}, {change}" for change in changes]

    async def _successor(self, spec: Spec) -> str:
        try:
            model = await self._models.revision(spec.repo, spec.commit)
            stages = recipes.stages(self.recipes, spec.recipe, {})
            known = {f"{stage.recipe.name}.{key}" for stage in stages for key in stage.options}
            given = {key: value for key, value in spec.given.items() if key in known}
            return f"its new path is {(await self.add(spec.recipe, model, given)).path}"
        except ModelfsError as error:
            return f"run modelfs engine add for its new path ({error.cause})"
