"""The benchmark's options, and the models that it loads."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from .contenders import CONTENDERS, HOPELESS_SECONDS, MODELFS, PEER_SECONDS, RCLONES, Arena
from .origin import LINKS, start_origin
from .patterns import PATTERNS
from .report import Target, print_machine, print_targets, progress
from .results import Results
from .sections import SECTIONS, Case, Needs
from .workers import BenchmarkError, start_readers

SHAPES = ((1024, 4), (334, 1), (640, 40))


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        results = Results(options.results)
        targets = _run(options, results) if options.sections else []
        if targets:
            print_targets(targets)
        if options.chart:
            from .chart import draw_chart  # matplotlib takes a second to load

            draw_chart(results, options.chart)
    except BenchmarkError as error:
        progress(f"bench: {error}")
        return 1
    return int(options.strict and not all(target.met for target in targets))


def _run(options: argparse.Namespace, results: Results) -> list[Target]:
    names = _available(options.contenders, options.rclone)
    targets: list[Target] = []
    with (
        tempfile.TemporaryDirectory(prefix="modelfs-bench-", dir=options.dir) as folder,
        start_origin() as origin,
        start_readers() as readers,
    ):
        scratch = Path(folder).resolve()
        arena = Arena(origin, readers, scratch, options.rclone, options.thorough, results)
        print_machine(scratch, options.rclone)
        for number, (mib, shards) in enumerate(options.shapes):
            everything = not number or options.all_shapes
            scopes = {Needs.EACH_SHAPE, Needs.A_MODEL} if everything else {Needs.EACH_SHAPE}
            entered = [name for name in names if everything or name == MODELFS]
            case = Case(arena, entered, options, scratch / f"model-{number}", mib << 20, shards)
            targets += _measure(case, scopes)
            shutil.rmtree(case.folder, ignore_errors=True)
        targets += _measure(replace(case, names=names), {Needs.NO_MODEL})
    return targets


def _measure(case: Case, scopes: set[Needs]) -> Iterator[Target]:
    for name, section in SECTIONS.items():
        if name in case.options.sections and section.needs in scopes and section.suits(case):
            yield from section.measure(case) or ()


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
        ("--sections", tuple(SECTIONS)),
        ("--contenders", CONTENDERS),
        ("--patterns", PATTERNS),
        ("--links", LINKS),
    ]:
        described = f"any of {', '.join(choices)} (default: all)"
        add(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=described)
    add("--results", type=Path, metavar="JSON", help="add the chart's figures to this file")
    add("--chart", type=Path, metavar="SVG", help="draw this run's figures, and those in --results")
    add(
        "--draw-only",
        dest="sections",
        action="store_const",
        const=(),
        help="measure nothing, and draw --chart from --results",
    )
    add(
        "--shapes",
        nargs="+",
        type=_shape,
        default=SHAPES,
        metavar="MIB/SHARDS",
        help="models to load, such as 8192/1 and 800/200 "
        f"(default: {' '.join(f'{mib}/{count}' for mib, count in SHAPES)})",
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
        help=f"repeat a peer's case even once it has taken {PEER_SECONDS} s, and run those that "
        f"one connection for each file holds up for over {HOPELESS_SECONDS} s",
    )
    add("--device", help="where by-name loads to, such as cuda (default: the CPU)")
    add("--waiters", type=_positive, default=300, help="readers of one build (default: 300)")
    add("--models", type=_positive, default=1000, help="cached, for commands (default: 1000)")
    add("--tiny-files", type=_positive, default=5000, help="read in order (default: 5000)")
    add(
        "--revisions",
        type=_positive,
        default=10_000,
        help="cached, for restart and scale, whose repo has ten times as many files "
        "(default: 10000)",
    )
    add("--seeds", type=_positive, default=5, help="traces for eviction (default: 5)")
    add("--rclone", type=_program, default=shutil.which("rclone"), help="default: from PATH")
    add("--dir", default="/var/tmp", help="scratch space on a real disk (default: /var/tmp)")
    add("--strict", action="store_true", help="exit with 1 if a target is missed")
    return parser
