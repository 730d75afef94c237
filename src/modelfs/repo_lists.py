"""The settings that list repos: `allow`, `deny` and `pins`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from modelfs import names, targets
from modelfs.errors import BadInput
from modelfs.values import at, hint

_STAR = "_0star_"  # stands in for * while a pattern is read as a repo id
_PATTERNS = "write owner/name or an owner, with * for any text, such as acme/*"
_PIN_KEYS = ("target", "include", "exclude")


@dataclass(frozen=True)
class Pin:
    text: str
    path: tuple[str, ...]  # below the mount
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


def patterns(raw: object) -> tuple[str, ...]:
    return tuple(_pattern(_text(item)) for item in _items(raw))


def allowed(raw: object) -> tuple[str, ...]:
    if not (found := patterns(raw)):
        raise BadInput(
            "an empty list could mean every repo or none", 'leave it out, or write deny = ["*"]'
        )
    return found


def pins(raw: object) -> tuple[Pin, ...]:
    return tuple(dict.fromkeys(map(_pin, _items(raw))))


PARSERS: dict[str, Callable[[object], object]] = {"allow": allowed, "deny": patterns, "pins": pins}


def _items(raw: object) -> list[object]:
    """A variable holds its list as one text."""
    if isinstance(raw, str):
        return list(re.findall(r"[^\s,]+", raw))
    if not isinstance(raw, list):
        raise BadInput("expected a list", 'write one like ["owner/name"]')
    return raw


def _text(item: object) -> str:
    if not isinstance(item, str):
        raise BadInput(f"expected text in quotes, not {item!r}")
    return item.strip()


def _path(text: str) -> tuple[str, ...]:
    if re.match(rf"[.~]|/(?!({names.MODELS}|{names.ENGINES}|{names.STORES})/)", text):
        raise BadInput(f"{text!r} is a path", "write owner/name[@rev], or a path below the mount")
    return targets.parse_name(text, os.environ.get("HF_ENDPOINT", ""))


def _pattern(text: str) -> str:
    try:
        top, *repo = _path(text.replace("*", _STAR))
    except BadInput:
        top, repo = "", []
    # In a URL, what follows a question mark would be dropped without a word.
    if top != names.MODELS or "?" in text:
        raise BadInput(f"{text!r} is not a pattern of repos", _PATTERNS)
    if not names.is_repo_id(name := "/".join(repo)):
        raise BadInput(f"{text!r} names a revision or a file, not whole repos", _PATTERNS)
    return name.replace(_STAR, "*")


def _pin(item: object) -> Pin:
    table = item if isinstance(item, dict) else {"target": item}
    for key in table.keys() - _PIN_KEYS:
        raise BadInput(f"{key}: a pin has no such key", hint(key, _PIN_KEYS, "keys"))
    if "target" not in table:
        raise BadInput("a pin has no target", 'write { target = "owner/name", include = [...] }')
    text = _text(table["target"])
    return Pin(text, _path(text), _globs(table, "include"), _globs(table, "exclude"))


def _globs(table: dict[str, object], key: str) -> tuple[str, ...]:
    raw = table.get(key, [])
    with at(key):
        return tuple(map(_text, raw if isinstance(raw, list) else [raw]))
