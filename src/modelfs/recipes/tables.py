"""The `[recipes.NAME]` tables of the config file, checked and merged with the built-ins."""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from modelfs import values
from modelfs.errors import BadInput
from modelfs.recipes import builtin, inputs
from modelfs.recipes.recipe import PLACEHOLDER, Recipe, chain
from modelfs.units import parse_duration
from modelfs.values import Value, at

_NAME = re.compile(r"[a-zA-Z][\w-]{0,63}", re.ASCII)
_FOLDERS = ("model", "out")


def from_tables(tables: object) -> dict[str, Recipe]:
    """Every recipe of a host whose config file has these tables."""
    with at("recipes"):
        given = _table(tables)
    recipes = {}
    for name in dict.fromkeys([*builtin.BUILT_IN, *given]):
        with at(f"recipes.{name}"):
            _name(name)
            recipes[name] = _recipe(name, _inherited(name, given) | _table(given.get(name, {})))
    for name, recipe in recipes.items():
        if recipe.input is not None and recipe.input not in recipes:
            raise BadInput(
                f"recipes.{name}: input: there is no recipe {recipe.input!r}",
                values.hint(recipe.input, recipes, "recipes"),
            )
    for name in recipes:
        with at(f"recipes.{name}: input"):
            chain(recipes, name)
    return recipes


def _inherited(name: str, tables: Mapping[str, Any]) -> dict[str, object]:
    """A built-in stage runs in the environment of the built-in recipe that it serves."""
    return {
        key: value
        for later, kind in builtin.BUILT_IN.items()
        if kind.input == name
        for key, value in tables.get(later, {}).items()
        if key in ("python", "tools", "env", "reads")
    }


def _recipe(name: str, table: Mapping[str, object]) -> Recipe:
    if name in builtin.BUILT_IN:
        recipe, given = _adjusted(name, table, _ADJUSTING)
    elif "like" in table:
        with at("like"):
            like = str(values.one_of(*builtin.BUILT_IN)(_text(table["like"])))
        recipe, given = _adjusted(like, table, {**_ADJUSTING, "like": _text, "input": _text})
    else:
        recipe, given = _own(name, table)
    settings = ("timeout", "gpu", "reusable", "network", "env", "input")
    recipe = replace(recipe, name=name, **{key: given[key] for key in settings if key in given})
    programs = (recipe.command[0], recipe.version[0])
    reads = [*recipe.reads, *given.get("reads", ()), *(p for x in programs for p in _prefixes(x))]
    env = f" env {json.dumps(recipe.env, sort_keys=True)}" if recipe.env else ""
    return replace(recipe, identity=recipe.identity + env, reads=tuple(dict.fromkeys(reads)))


def _adjusted(
    like: str, table: Mapping[str, object], keys: Mapping[str, Callable[[object], object]]
) -> tuple[Recipe, dict[str, Any]]:
    if "command" in table:
        raise BadInput(f"command: {like} is built in", "give your own recipe another name")
    given = _fields(table, {**keys, "tools": _path} if builtin.BUILT_IN[like].has_tools else keys)
    recipe = builtin.recipe(like, given.get("python", sys.executable), given.get("tools"))
    return _with_defaults(recipe, given.get("options", {})), given


def _own(name: str, table: Mapping[str, object]) -> tuple[Recipe, dict[str, Any]]:
    given = _fields(table, _DEFINING)
    for key, example in (("command", '"{model}", "{out}"'), ("version", '"--version"')):
        if not given.get(key) or not given[key][0]:
            raise BadInput(f"{key} is missing", f'write one like ["my-builder", {example}]')
    options, outputs = given.get("options", {}), given.get("outputs") or ("*",)
    with at("command"):
        _check_placeholders(given["command"], options)
    for key in ("ignore", "choices"):
        with at(key):
            for option in given.get(key, ()):
                _check_declared(option, options)
    parsers = {}
    for option, choices in given.get("choices", {}).items():
        with at(f"choices: {option}"):
            typed = (values.parse_like(options[option], values.spell(one)) for one in choices)
            parsers[option] = values.one_of(*typed)
    recipe = Recipe(
        name=name,
        command=given["command"],
        version=given["version"],
        identity=json.dumps({"command": given["command"], "outputs": sorted(outputs)}),
        options=options,
        ignore=frozenset(given.get("ignore", ())),
        outputs=outputs,
        parsers=parsers,
        chooser=inputs.Matching(given.get("include", ()), given.get("exclude", ())),
    )
    return _with_defaults(recipe, options), given


def _with_defaults(recipe: Recipe, defaults: Mapping[str, Value]) -> Recipe:
    options = dict(recipe.options)
    for option, default in defaults.items():
        with at(f"options: {option}"):
            _check_declared(option, options)
            options[option] = recipe.parse(option, values.spell(default))
    return replace(recipe, options=options)


def _check_declared(option: str, options: Mapping[str, Value]) -> None:
    if option not in options:
        remedy = values.hint(option, options, "options") if options else "the recipe has none"
        raise BadInput(f"there is no option {option!r}", remedy)


def _check_placeholders(command: tuple[str, ...], options: Mapping[str, Value]) -> None:
    known = [*_FOLDERS, *options]
    for index, argument in enumerate(command):
        for name in filter(None, (match["name"] for match in PLACEHOLDER.finditer(argument))):
            if name not in known:
                raise BadInput(
                    f"{{{name}}} is not a placeholder",
                    f"there are {', '.join(known)}; write {{{{{name}}}}} for the text itself",
                )
            if index == 0:
                raise BadInput(f"{{{name}}} would let any user choose the program")


def _prefixes(program: str) -> list[str]:
    """The virtual environment and the Python installation that a program belongs to."""
    if not os.path.isabs(program):
        return []
    python = os.path.join(os.path.dirname(program), "python")
    programs = (program, os.path.realpath(program), os.path.realpath(python))
    folders = (os.path.dirname(os.path.dirname(path)) for path in programs)
    return [
        folder
        for folder in folders
        if folder != "/"
        and (
            os.path.exists(f"{folder}/pyvenv.cfg")
            or glob.glob(f"{glob.escape(folder)}/lib*/python3*/os.py")
        )
    ]


def _fields(
    table: Mapping[str, object], keys: Mapping[str, Callable[[object], object]]
) -> dict[str, Any]:
    fields = {}
    for key, raw in table.items():
        with at(key):
            if key not in keys:
                raise BadInput("no such key", values.hint(key, keys, "keys"))
            fields[key] = keys[key](raw)
    return fields


def _table(raw: object) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise BadInput(f"expected a table, not {raw!r}")
    return raw


def _table_of(
    parse: Callable[[object], object], key: Callable[[str], str]
) -> Callable[..., object]:
    return lambda raw: _fields(_table(raw), {key(name): parse for name in _table(raw)})


def _list_of(parse: Callable[[object], object]) -> Callable[[object], object]:
    def parse_all(raw: object) -> tuple[object, ...]:
        if not isinstance(raw, list):
            raise BadInput(f"expected a list, not {raw!r}", 'write ["one", "item", "each"]')
        return tuple(map(parse, raw))

    return parse_all


def _value(raw: object) -> Value:
    if not isinstance(raw, Value):
        raise BadInput(f"expected text, a number, true or false, not {raw!r}")
    return raw


def _choices(raw: object) -> object:
    if not (choices := _list_of(_value)(raw)):
        raise BadInput("the list is empty")
    return choices


def _text(raw: object) -> str:
    return values.plain_text(values.spell(_value(raw)))


def _switch(raw: object) -> bool:
    return values.switch(_text(raw))


def _path(raw: object) -> str:
    if not os.path.isabs(path := os.path.expanduser(_text(raw))):
        raise BadInput(f"{path!r} is not an absolute path")
    return os.path.normpath(path)


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise BadInput(f"{text!r} is not a name", "use a letter, then letters, digits, - and _")
    return text


def _option_name(text: str) -> str:
    if text in _FOLDERS:
        raise BadInput(f"{{{text}}} is a folder, and cannot be an option")
    return _name(text)


def _variable(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise BadInput(f"{text!r} is not a variable's name")
    return text


_COMMON: dict[str, Callable[[object], object]] = {
    "options": _table_of(_value, _option_name),
    "timeout": lambda raw: values.within(parse_duration, "0.1s", "30d")(_text(raw)),
    "reusable": _switch,
    "env": _table_of(_text, _variable),
    "reads": _list_of(_path),
}
_ADJUSTING = {**_COMMON, "python": _path}
_DEFINING = {
    **dict.fromkeys(
        ("command", "version", "outputs", "ignore", "include", "exclude"), _list_of(_text)
    ),
    **_COMMON,
    "choices": _table_of(_choices, _option_name),
    "gpu": _switch,
    "network": _switch,
    "input": _text,
}
