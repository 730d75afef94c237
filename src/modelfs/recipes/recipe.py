"""A recipe, and the stages that a request for one comes to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelfs.errors import BadInput
from modelfs.recipes import inputs
from modelfs.values import Parser, Value, at, parse_like, spell

PLACEHOLDER = re.compile(r"\{(?P<literal>\{[\w-]+\})\}|\{(?P<name>[a-zA-Z_][\w-]*)\}", re.ASCII)


@dataclass(frozen=True)
class Recipe:
    name: str
    command: tuple[str, ...]
    version: tuple[str, ...]  # prints the builder's exact version; holds no placeholder
    identity: str  # stands for the recipe in a hash, and is the same on every like host
    options: Mapping[str, Value] = field(default_factory=dict)  # a default gives the type
    ignore: frozenset[str] = frozenset()  # options that do not enter the hash
    outputs: tuple[str, ...] = ("*",)  # fnmatch patterns that must each match an output file
    timeout: float = 7200
    gpu: bool = False
    reusable: bool = True
    network: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    input: str | None = None  # the recipe whose output is this one's {model}
    reads: tuple[str, ...] = ()  # host folders that the command needs, even under a closed home
    parsers: Mapping[str, Parser] = field(default_factory=dict)  # stricter than an option's type
    chooser: inputs.Chooser = inputs.for_a_loader

    def argv(self, model: str, out: str, options: Mapping[str, Value]) -> list[str]:
        """The command, filled in one pass: braces in a value are plain text."""
        values = {**self.options, **options, "model": model, "out": out}

        def fill(match: re.Match[str]) -> str:
            return match["literal"] or spell(values[match["name"]])

        return [PLACEHOLDER.sub(fill, argument) for argument in self.command]

    def inputs(self, sizes: Mapping[str, int], options: Mapping[str, Value]) -> list[str]:
        """Which of a model's files the builder gets, and so which enter the hash."""
        with at(f"recipe {self.name}"):
            return sorted(self.chooser(sizes, {**self.options, **options}))

    def parse(self, option: str, text: str) -> Value:
        value = parse_like(self.options[option], text)
        return self.parsers[option](text) if option in self.parsers else value


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    options: dict[str, Value]  # complete and normalised


def stages(recipes: Mapping[str, Recipe], name: str, given: Mapping[str, str]) -> list[Stage]:
    """First stage first. `key` goes to each stage that declares it, and `recipe.key` to one."""
    if name not in recipes:
        raise BadInput(f"there is no recipe {name!r}", f"the recipes are {', '.join(recipes)}")
    found = [Stage(recipe, dict(sorted(recipe.options.items()))) for recipe in chain(recipes, name)]
    for key in sorted(given, key=lambda key: "." in key):
        only, dot, option = key.rpartition(".")
        takers = [
            stage
            for stage in found
            if option in stage.options and (not dot or only == stage.recipe.name)
        ]
        if not takers:
            raise BadInput(f"recipe {name} has no option {key!r}", _describe_options(found))
        for stage in takers:
            try:
                stage.options[option] = stage.recipe.parse(option, given[key])
            except BadInput as error:
                remedy = error.remedy or _describe_options(found)
                raise BadInput(f"option {key}: {error.cause}", remedy) from None
    return found


def chain(recipes: Mapping[str, Recipe], name: str) -> list[Recipe]:
    names = [name]
    while (before := recipes[names[-1]].input) is not None:
        if before in names:
            raise BadInput(f"the inputs form a cycle: {' <- '.join([*names, before])}")
        names.append(before)
    return [recipes[name] for name in reversed(names)]


def _describe_options(found: list[Stage]) -> str:
    defaults = [
        f"{f'{stage.recipe.name}.' if len(found) > 1 else ''}{option}={spell(default)}"
        for stage in found
        for option, default in stage.recipe.options.items()
    ]
    return (
        f"the options and their defaults are {', '.join(defaults)}" if defaults else "it has none"
    )
