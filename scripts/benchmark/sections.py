"""The benchmark's sections, in the order in which they run."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from .busy_link import measure_busy_link
from .by_name import measure_by_name
from .cold import measure_cold
from .commands import measure_commands
from .contenders import CONTENDERS, MODELFS, MODELFS_SERVED, MOUNTS, Arena
from .engines import measure_engines
from .eviction import measure_eviction
from .fleet import measure_fleet
from .from_disk import measure_from_disk
from .header import measure_header
from .importing import measure_import
from .lock import measure_lock
from .metadata import measure_metadata
from .models import Model, write_model
from .report import Target
from .restart import measure_restart
from .scale import measure_scale
from .stores import measure_stores
from .telemetry import measure_telemetry
from .tiny import measure_tiny
from .tls import over_tls
from .waiters import measure_waiters
from .warm import measure_warm


@dataclass
class Case:
    arena: Arena
    names: Sequence[str]
    options: argparse.Namespace
    folder: Path
    size: int
    shards: int

    @cached_property
    def model(self) -> Model:
        """Made when a section first asks for it."""
        model = write_model(self.folder, self.size, self.shards)
        self.arena.origin.publish(model.repo, model.folder)
        return model

    @property
    def mounts(self) -> list[str]:
        return [name for name in self.names if name in MOUNTS]

    @property
    def cold(self) -> list[str]:
        """Incomplete files are served with or without passthrough."""
        return [n for n in self.names if n != MODELFS_SERVED or MODELFS not in self.names]


class Needs(Enum):
    EACH_SHAPE = auto()
    A_MODEL = auto()  # the first shape, unless all are asked for
    NO_MODEL = auto()


@dataclass(frozen=True)
class Section:
    measure: Callable[[Case], Iterable[Target] | None]
    needs: Needs = Needs.A_MODEL
    any_of: Sequence[str] = (MODELFS,)  # contenders

    def suits(self, case: Case) -> bool:
        return any(name in self.any_of for name in case.names)


def _cold(c: Case) -> Iterable[Target]:
    for link in c.options.links:
        yield from measure_cold(
            c.arena, c.model, link, c.cold, c.options.patterns, c.options.repeats
        )


def _tls(c: Case) -> list[Target]:
    patterns = [p for p in c.options.patterns if p == "mmap"] or c.options.patterns[:1]
    with over_tls(c.arena, c.model) as arena:
        return measure_cold(arena, c.model, "uncapped", c.cold, patterns, c.options.repeats)


SECTIONS = {
    "cold": Section(_cold, Needs.EACH_SHAPE, CONTENDERS),
    "tls": Section(_tls, any_of=CONTENDERS),
    "lock": Section(lambda c: measure_lock(c.arena, c.model, c.options.repeats)),
    "warm": Section(
        lambda c: measure_warm(
            c.arena, c.model, c.mounts, c.options.patterns, c.options.warm_repeats
        ),
        Needs.EACH_SHAPE,
        MOUNTS,
    ),
    "from-disk": Section(
        lambda c: measure_from_disk(c.arena, c.model, c.options.patterns, c.options.repeats)
    ),
    "busy-link": Section(lambda c: measure_busy_link(c.arena, c.model, c.cold, c.options.repeats)),
    "metadata": Section(
        lambda c: measure_metadata(c.arena, c.model, c.mounts, c.options.warm_repeats)
    ),
    "by-name": Section(
        lambda c: measure_by_name(
            c.arena, c.size, c.shards, c.cold, c.options.links, c.options.repeats, c.options.device
        ),
        Needs.EACH_SHAPE,
    ),
    "header": Section(
        lambda c: measure_header(
            c.arena, c.model, [n for n in c.cold if n in MOUNTS], c.options.links
        ),
        any_of=MOUNTS,
    ),
    "engines": Section(
        lambda c: measure_engines(
            c.arena, c.model, c.options.patterns, c.options.repeats, c.options.warm_repeats
        )
    ),
    "fleet": Section(lambda c: measure_fleet(c.arena, c.size, c.names)),
    "waiters": Section(
        lambda c: measure_waiters(c.arena, c.model, c.options.waiters, c.options.repeats)
    ),
    "stores": Section(
        lambda c: measure_stores(c.arena, c.model, c.names, c.options.repeats), Needs.EACH_SHAPE
    ),
    "telemetry": Section(lambda c: measure_telemetry(c.arena, c.model, c.options.repeats)),
    "import": Section(lambda c: measure_import(c.arena, c.model, c.options.repeats)),
    "tiny": Section(lambda c: measure_tiny(c.arena, c.options.tiny_files, c.names), Needs.NO_MODEL),
    "eviction": Section(lambda c: measure_eviction(c.options.seeds), Needs.NO_MODEL, CONTENDERS),
    "commands": Section(
        lambda c: measure_commands(c.options.dir, c.options.models, c.options.warm_repeats),
        Needs.NO_MODEL,
        CONTENDERS,
    ),
    "restart": Section(
        lambda c: measure_restart(c.options.dir, c.options.revisions, c.options.repeats),
        Needs.NO_MODEL,
    ),
    "scale": Section(lambda c: measure_scale(c.options.dir, c.options.revisions), Needs.NO_MODEL),
}
