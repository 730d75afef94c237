"""Typed values from text, each with one spelling, so that equal requests hash alike."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from modelfs.errors import BadInput

Value = str | int | float | bool
Parser = Callable[[str], Value]

_LONGEST_TEXT = 4096


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a mistake was made."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error.cause}", error.remedy) from None


def hint(wrong: str, right: Collection[str], plural: str) -> str:
    close = difflib.get_close_matches(wrong.lower(), right, n=1)
    return f"did you mean {close[0]}?" if close else f"the {plural} are {', '.join(right)}"


def spell(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise BadInput(f"{text!r} is not a whole number") from None


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise BadInput(f"{text!r} is not a number")
    return value or 0.0  # not -0.0


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise BadInput(f"{text!r} is neither true nor false")
    return text.lower() in ("1", "true", "yes", "on")


def plain_text(text: str) -> str:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise BadInput(f"{text!r} is not plain text")
    return text


def parse_like(default: Value, text: str) -> Value:
    if len(text) > _LONGEST_TEXT:
        raise BadInput(f"the value is over {_LONGEST_TEXT} characters")
    parsers: dict[type, Parser] = {bool: switch, int: whole_number, float: number, str: plain_text}
    return parsers[type(default)](text)


@dataclass(frozen=True)
class _OneOf:
    """No closure, since a reload compares recipes."""

    choices: tuple[Value, ...]

    def __call__(self, text: str) -> Value:
        if (value := parse_like(self.choices[0], text)) not in self.choices:
            raise BadInput(f"{text!r} is not one of {', '.join(map(spell, self.choices))}")
        return value


def one_of(*choices: Value) -> Parser:
    return _OneOf(choices)


def within[N: (int, float)](parse: Callable[[str], N], least: str, most: str) -> Callable[[str], N]:
    def checked(text: str) -> N:
        if not parse(least) <= (value := parse(text)) <= parse(most):
            raise BadInput(f"{text!r} is out of range", f"use {least} to {most}")
        return value

    return checked
