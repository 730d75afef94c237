"""Hosts as people list them: `[user@]host[:port]`, with ranges such as `gpu[01-04]`."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from modelfs.errors import BadInput

MAX_HOSTS = 20_000

_FORMS = "write [user@]host[:port] or gpu[01-04], with commas or new lines between them"
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^,;])+")
_MPI_SLOTS = re.compile(r"\s(max[-_])?slots=\d+")
_RANGES = re.compile(r"\[([\d, -]+)\]", re.ASCII)
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")
_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?"
    r"(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]*:[\w:.%]*)\])"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_MAX_LENGTH = 300
_MAX_RANGES = 4  # in one name


@dataclass(frozen=True)
class Host:
    """No part can begin with a dash, or hold anything that a shell would act on."""

    label: str
    name: str
    user: str | None = None
    port: int | None = None


def parse(text: str) -> Host:
    found = _HOST.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if not found or not 0 < int(found["port"] or 1) < 1 << 16:
        raise BadInput(f"{text[:_MAX_LENGTH]!r} is not a host", _FORMS)
    port = int(found["port"]) if found["port"] else None
    return Host(text, found["name"] or found["ipv6"], found["user"], port)


def parse_list(lines: Iterable[str]) -> list[Host]:
    """Each host once, in the order given. Comments and an MPI hostfile's slots are left out."""
    bare = (_MPI_SLOTS.sub("", line.partition("#")[0]) for line in lines)
    entries = dict.fromkeys(entry.strip() for line in bare for entry in _ENTRY.findall(line))
    expanded = (parse(name) for entry in entries for name in _expand(entry))
    if len(hosts := list(itertools.islice(expanded, MAX_HOSTS + 1))) > MAX_HOSTS:
        raise _too_many()
    return list(dict.fromkeys(hosts))


def _expand(entry: str) -> Iterator[str]:
    pieces = _RANGES.split(entry, _MAX_RANGES)
    choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return filter(None, map("".join, itertools.product(*choices)))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.replace(" ", "").split(","):
        if not (found := _RANGE.fullmatch(part)) or int(found[1]) > int(found[2] or found[1]):
            raise BadInput(f"[{ranges}] is not a range", "write one like [01-04,07]")
        span = range(int(found[1]), int(found[2] or found[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise _too_many()
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _too_many() -> BadInput:
    return BadInput(f"there are over {MAX_HOSTS} hosts", "check the ranges, or split the list")
