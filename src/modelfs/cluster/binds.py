"""A container's mounts: their flags, and what a path is called on either side of them."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from modelfs.cluster import variables
from modelfs.errors import BadInput, NotFound

_OPTIONS = ("ro", "rw", "slave", "rslave", "shared", "rshared", "private", "rprivate")


@dataclass(frozen=True)
class Bind:
    source: PurePosixPath
    dest: PurePosixPath
    options: tuple[str, ...]

    def text(self, between_options: str = ",") -> str:
        fields = (str(self.source), str(self.dest), between_options.join(self.options))
        return ":".join(filter(None, fields))


def plain(path: str) -> str:
    if re.search(r"[\0-\x1f\x7f]", path):
        raise BadInput(f"the path {path!r} holds a control character")
    return path


def absolute(path: str) -> PurePosixPath:
    """By name alone, since the path is on another machine."""
    if not plain(path).startswith("/"):
        raise BadInput(f"{path!r} is not an absolute path", "begin it with /")
    return PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))


def parse(text: str) -> Bind:
    fields = [field.strip() for field in variables.expand(text.strip()).split(":")]
    if len(fields) not in (2, 3):
        raise BadInput(f"{text!r} is not a mount", "write source:dest or source:dest:ro")
    options = {word.strip() for field in fields[2:] for word in re.split("[,+]", field)}
    if unknown := options.difference(_OPTIONS):
        raise BadInput(
            f"{text!r} has the unknown option {min(unknown)!r}", f"use {', '.join(_OPTIONS)}"
        )
    if {"ro", "rw"} <= options:
        raise BadInput(f"{text!r} is both ro and rw")
    return Bind(absolute(fields[0]), absolute(fields[1]), tuple(sorted(options - {"rw"})))


def distinct(binds: Iterable[Bind]) -> list[Bind]:
    by_dest: dict[PurePosixPath, Bind] = {}
    for bind in binds:
        if (first := by_dest.setdefault(bind.dest, bind)) != bind:
            raise BadInput(
                f"{first.text()} and {bind.text()} are both mounted at {bind.dest}",
                "keep one of them",
            )
    return list(by_dest.values())


def docker_flags(binds: Sequence[Bind]) -> list[str]:
    return [word for bind in binds for word in ("-v", bind.text())]


def pyxis_flags(binds: Sequence[Bind]) -> list[str]:
    for bind in binds:
        if re.search(r"[\s,]", f"{bind.source}{bind.dest}"):
            raise BadInput(
                f"pyxis cannot mount {bind.text()}, which has a space or a comma in a path",
                "mount a link to it or a folder above it, or ask for --docker",
            )
    return [f"--container-mounts={','.join(bind.text('+') for bind in binds)}"] if binds else []


def to_host(binds: Sequence[Bind], path: PurePosixPath) -> PurePosixPath:
    holding = [bind for bind in binds if path.is_relative_to(bind.dest)]
    if not holding:
        raise _under_none(path, "destination", [bind.dest for bind in binds])
    bind = max(holding, key=lambda bind: len(bind.dest.parts))
    return bind.source / path.relative_to(bind.dest)


def to_container(binds: Sequence[Bind], path: PurePosixPath) -> PurePosixPath:
    """By the longest source whose view of the path no other mount covers."""
    holding = [bind for bind in binds if path.is_relative_to(bind.source)]
    if not holding:
        raise _under_none(path, "source", [bind.source for bind in binds])
    for bind in sorted(holding, key=lambda bind: -len(bind.source.parts)):
        inside = bind.dest / path.relative_to(bind.source)
        if to_host(binds, inside) == path:
            return inside
    raise NotFound(f"{path} is hidden in the container, where {inside} is {to_host(binds, inside)}")


def either_to_host(binds: Sequence[Bind], path: PurePosixPath) -> PurePosixPath:
    """For a path that may be the container's or the host's."""
    if not any(path.is_relative_to(bind.dest) for bind in binds):
        return path
    outside = to_host(binds, path)
    if outside != path and any(path.is_relative_to(bind.source) for bind in binds):
        raise BadInput(
            f"{path} is a mounted path of the host, and in the container it is {outside}",
            "say which you mean with --host-path or --container-path",
        )
    return outside


def _under_none(path: PurePosixPath, side: str, roots: list[PurePosixPath]) -> NotFound:
    known = f"they are {', '.join(map(str, roots))}" if roots else "there are no mounts"
    return NotFound(f"{path} is under no mount's {side}", known)
