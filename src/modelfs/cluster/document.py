"""A cluster file's YAML. It is composed and never constructed, so the account 007 stays text,
and other tools' keys and tags cost nothing."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from modelfs.errors import BadInput

_MAX_DEPTH = 50
_LINE_END = re.compile(r"\r\n|\r|\n")
_NEEDS_NO_QUOTES = re.compile(r"[/$][\w/.:${}@+,=-]*[\w/}]", re.ASCII)


class Section:
    """A mapping, with what it merges in. A key with no value counts as absent."""

    def __init__(self, node: Node | None, name: str) -> None:
        self._values: dict[str, Node] = {}
        if node is not None and not isinstance(node, MappingNode):
            raise _wrong(node, f"{name} must hold lines such as `key: value`")
        pending, seen = [node], set()
        while pending:
            if isinstance(mapping := pending.pop(), MappingNode) and id(mapping) not in seen:
                seen.add(id(mapping))
                own = _pairs(mapping)
                merged = own.pop("<<", None)
                self._values = own | self._values
                pending += merged.value[::-1] if isinstance(merged, SequenceNode) else [merged]

    def names(self) -> set[str]:
        return set(self._values)

    def section(self, key: str) -> Section:
        return Section(self._get(key), key)

    def text(self, key: str) -> str:
        return _text(node, key) if (node := self._get(key)) else ""

    def texts(self, key: str) -> list[str]:
        """A list. One value stands for a list of one."""
        return texts(node, key) if (node := self._get(key)) else []

    def _get(self, key: str) -> Node | None:
        node = self._values.get(key)
        return None if node is None or _is_null(node) else node


def compose(text: str) -> Node | None:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = _MAX_DEPTH
    with _as_bad_input(text):
        documents: list[Node] = [node for node in yaml.compose_all(text) if not _is_null(node)]
    if documents[1:]:
        raise _wrong(documents[1], "a second document begins", "keep one cluster in a file")
    return documents[0] if documents else None


def texts(node: Node, name: str) -> list[str]:
    items = node.value if isinstance(node, SequenceNode) else [node]
    return [_text(item, f"an entry of {name}") for item in items if not _is_null(item)]


def append(text: str, key: str, entries: Sequence[str]) -> str:
    """`text` with more entries in a top-level list. Every character that it had stays."""
    root = compose(text)
    assert isinstance(root, MappingNode)
    changed = _splice(text, root, key, entries)
    wanted = [*Section(root, "the file").texts(key), *entries]
    try:
        if changed and Section(compose(changed), "the file").texts(key) == wanted:
            return changed
    except BadInput:
        pass
    raise BadInput(f"{key} is not a plain list, and was left as it is", "edit it by hand")


def _splice(text: str, root: MappingNode, key: str, entries: Sequence[str]) -> str | None:
    newline = found[0] if (found := _LINE_END.search(text)) else "\n"
    quoted = [json.dumps(entry, ensure_ascii=False) for entry in entries]
    words = [
        e if _NEEDS_NO_QUOTES.fullmatch(e) else q for e, q in zip(entries, quoted, strict=True)
    ]
    margin = " " * root.start_mark.column

    def at(index: int, addition: str) -> str:
        return text[:index] + addition + text[index:]

    def below(index: int, indent: str, *heading: str) -> str:
        end = found.start() if (found := _LINE_END.search(text, index)) else len(text)
        lines = [*heading, *(f"{indent}- {word}" for word in words)]
        return at(end, "".join(newline + line for line in lines))

    name, value = next(((k, v) for k, v in root.value if k.value == key), (None, None))
    if name is None or value is None:
        if root.flow_style:
            return at(root.value[-1][1].end_mark.index, f', "{key}": [{", ".join(quoted)}]')
        last = len(text[: root.end_mark.index].removesuffix(newline))
        return below(last, f"{margin}  ", f"{margin}{key}:")
    if value.anchor:  # other keys may share it
        return None
    if _is_null(value):
        return below(name.end_mark.index, f"{margin}  ")
    if not isinstance(value, SequenceNode):
        return None
    if not value.flow_style:
        return below(value.value[-1].end_mark.index, " " * value.start_mark.column)
    if value.value:
        return at(value.value[-1].end_mark.index, "".join(f", {word}" for word in quoted))
    return at(value.start_mark.index + 1, ", ".join(quoted))


def _pairs(mapping: MappingNode) -> dict[str, Any]:
    pairs = {}
    for key, value in mapping.value:
        if isinstance(key, ScalarNode):
            if key.value in pairs:
                raise _wrong(key, f"{key.value} is set twice", "keep one")
            pairs[key.value] = value
    return pairs


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and str(node.tag) == "tag:yaml.org,2002:null"


def _text(node: Node, name: str) -> str:
    if not isinstance(node, ScalarNode):
        raise _wrong(node, f"{name} must be one value", "put it in quotes, with no space after a :")
    if "\0" in node.value:
        raise _wrong(node, f"{name} holds a NUL")
    return str(node.value).strip()


def _wrong(node: Node, cause: str, remedy: str = "") -> BadInput:
    return BadInput(f"line {node.start_mark.line + 1}: {cause}", remedy)


@contextmanager
def _as_bad_input(text: str) -> Iterator[None]:
    try:
        yield
    except MarkedYAMLError as error:
        mark = error.problem_mark
        tab = text[mark.index : mark.index + 1] == "\t"
        problem = str(error.problem).partition(",")[0] if tab else error.problem
        raise BadInput(
            f"line {mark.line + 1}: not valid YAML: {problem}",
            "use spaces, not tabs" if tab else "check its indent, and quote a value with { or :",
        ) from None
    except YAMLError as error:
        raise BadInput(f"not valid YAML: {str(error).splitlines()[0]}") from None
