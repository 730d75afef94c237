"""The benchmark's options, and the order of its sections."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .by_name import measure_by_name
from .cold import measure_cold
from .commands import measure_commands
from .contenders import CONTENDERS, MODELFS, MODELFS_SERVED, MOUNTS, PEER_SECONDS, RCLONES, Arena
from .engines import measure_engines
from .eviction import measure_eviction
from .fleet import measure_fleet
from .header import measure_header
from .importing import measure_import
from .models import Model, write_model
from .origin import LINKS, start_origin
from .patterns import PATTERNS
from .report import Target, print_machine, print_targets, progress
from .stores import measure_stores
from .telemetry import measure_telemetry
from .waiters import measure_waiters
from .warm import measure_warm
from .workers import BenchmarkError, start_readers

SECTIONS = (
    "cold",
    "warm",
    "by-name",
    "header",
    "engines",
    "waiters",
    "fleet",
    "stores",
    "telemetry",
    "import",
    "eviction",
    "commands",
)
SHAPES = ((1024, 4), (334, 1), (640, 40))


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        targets = _run(options)
    except BenchmarkError as error:
        progress(f"bench: {error}")
        return 1
    if targets:
        print_targets(targets)
    return int(options.strict and not all(target.met for target in targets))


def _run(options: argparse.Namespace) -> list[Target]:
    names = _available(options.contenders, options.rclone)
    sections = set(options.sections) - {"eviction", "commands"}
    targets = []
    with (
        tempfile.TemporaryDirectory(prefix="modelfs-bench-", dir=options.dir) as folder,
        start_origin() as origin,
        start_readers() as readers,
    ):
        arena = Arena(origin, readers, Path(folder).resolve(), options.rclone, options.thorough)
        print_machine(arena.scratch, options.rclone)
        for number, (mib, shards) in enumerate(options.shapes):
            if number and not options.all_shapes:
                names = [name for name in names if name == MODELFS]
                sections &= {"cold", "warm", "by-name", "stores"}
            if not names or not sections:
                break
            model = write_model(arena.scratch / f"model-{number}", mib << 20, shards)
            origin.publish(model.repo, model.folder)
            targets += _measure(arena, model, names, sections, options)
            shutil.rmtree(model.folder)
    if "eviction" in options.sections:
        targets += measure_eviction(options.seeds)
    if "commands" in options.sections:
        targets += measure_commands(options.dir, options.models, options.warm_repeats)
    return targets


def _measure(
    arena: Arena,
    model: Model,
    names: Sequence[str],
    sections: set[str],
    options: argparse.Namespace,
) -> list[Target]:
    mounts = [name for name in names if name in MOUNTS]
    # Incomplete files are served with or without passthrough.
    cold = [name for name in names if name != MODELFS_SERVED or MODELFS not in names]
    targets = []
    if "cold" in sections:
        for link in options.links:
            targets += measure_cold(arena, model, link, cold, options.patterns, options.repeats)
    if "warm" in sections and mounts:
        targets += measure_warm(arena, model, mounts, options.patterns, options.warm_repeats)
    if "by-name" in sections and MODELFS in names:
        targets += measure_by_name(arena, model)
    if "header" in sections and mounts:
        targets += measure_header(arena, model, [n for n in cold if n in mounts], options.links)
    if "engines" in sections and MODELFS in names:
        targets += measure_engines(
            arena, model, options.patterns, options.repeats, options.warm_repeats
        )
    if "fleet" in sections and MODELFS in names:
        targets += measure_fleet(arena, model.size, names)
    if "waiters" in sections and MODELFS in names:
        targets += measure_waiters(arena, model, options.waiters, options.repeats)
    if "stores" in sections and MODELFS in names:
        targets += measure_stores(arena, model, names, options.repeats)
    if "telemetry" in sections and MODELFS in names:
        measure_telemetry(arena, model, options.repeats)
    if "import" in sections and MODELFS in names:
        targets += measure_import(arena, model, options.repeats)
    return targets


def _available(names: Sequence[str], rclone: str | None) -> list[str]:
    missing = set() if rclone else set(RCLONES)
    if find_spec("hf_transfer") is None:
        missing.add("hf_transfer")
    if skipped := [name for name in names if name in missing]:
        print(f"Not installed, so not measured: {', '.join(skipped)}.\n")
    return [name for name in names if name not in missing]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    mib, _, shards = text.partition("/")
    return _positive(mib), _positive(shards or "1")


def _program(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Measure modelfs and its peers against a loopback Hub. "
        "Markdown goes to stdout and progress to stderr."
    )
    add = parser.add_argument
    for flag, choices in [
        ("--sections", SECTIONS),
        ("--contenders", CONTENDERS),
        ("--patterns", PATTERNS),
        ("--links", LINKS),
    ]:
        described = f"any of {', '.join(choices)} (default: all)"
        add(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=described)
    add(
        "--shapes",
        nargs="+",
        type=_shape,
        default=SHAPES,
        metavar="MIB/SHARDS",
        help=f"models to load (default: {' '.join(f'{mib}/{count}' for mib, count in SHAPES)})",
    )
    add(
        "--all-shapes",
        action="store_true",
        help="run everything on every shape (default: after the first, only modelfs loads)",
    )
    add(
        "--repeats",
        type=_positive,
        default=3,
        help="cold runs, builds and rounds of waiters (default: 3)",
    )
    add("--warm-repeats", type=_positive, default=61, help="warm turns (default: 61)")
    add(
        "--thorough",
        action="store_true",
        help=f"repeat a peer's case even once it has taken {PEER_SECONDS} s",
    )
    add("--waiters", type=_positive, default=300, help="readers of one build (default: 300)")
    add("--models", type=_positive, default=1000, help="cached, for commands (default: 1000)")
    add("--seeds", type=_positive, default=5, help="traces for eviction (default: 5)")
    add("--rclone", type=_program, default=shutil.which("rclone"), help="default: from PATH")
    add("--dir", default="/var/tmp", help="scratch space on a real disk (default: /var/tmp)")
    add("--strict", action="store_true", help="exit with 1 if a target is missed")
    return parser
