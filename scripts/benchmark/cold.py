"""Loads with an empty cache."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from statistics import median

from tests.support.system import peak_rss

from .contenders import DOWNLOADERS, MODELFS, RCLONES, Arena, Running
from .models import Model
from .origin import CONNECTION_RATE, LATENCY, LINK_RATE, Traffic
from .patterns import Pattern
from .report import Target, lead_target, print_table, progress, spread
from .results import PATTERN

MAX_TIME_RATIO = 1.15
MAX_BYTES_RATIO = 1.02
MAX_API_CALLS = 3
MAX_RSS = 250e6
# With no cap: how many times as fast as the best of these peers.
LEADS = {
    "rclone": (tuple(RCLONES), 2),
    "snapshot_download": (("snapshot_download",), 2),
    "hf_transfer": (("hf_transfer",), 1),
}


@dataclass(frozen=True)
class Run:
    seconds: float
    traffic: Traffic
    rss: int


def measure_cold(
    arena: Arena,
    model: Model,
    link: str,
    names: Sequence[str],
    patterns: Sequence[Pattern],
    repeats: int,
) -> list[Target]:
    """The contenders take turns."""
    is_tls = arena.origin.url().startswith("https")
    case = f"{model.title}, {link}{', TLS' if is_tls else ''}"
    runs: dict[tuple[str, Pattern], list[Run]] = defaultdict(list)
    for _, name in product(range(repeats), arena.entrants(names, model, link)):
        due = [p for p in patterns if arena.has_time(name, (r.seconds for r in runs[name, p]))]
        # A download is the same whatever reads it afterwards, so one serves for every pattern.
        for group in filter(None, [due] if name in DOWNLOADERS else [[p] for p in due]):
            for pattern, run in _run(arena, model, link, name, group).items():
                progress(f"cold, {case}, {name}, {pattern}: {run.seconds:.2f} s")
                runs[name, pattern].append(run)
    _print(case, model, link, runs)
    times = {key: median(run.seconds for run in found) for key, found in runs.items()}
    if not is_tls:
        arena.record(model, link, {name: t for (name, p), t in times.items() if p == PATTERN})
    ours = {pattern: found for (name, pattern), found in runs.items() if name == MODELFS}
    if not ours:
        return []
    return [*_targets(case, model, link, ours), *(_leads(case, times) if link != "shaped" else ())]


@contextmanager
def start_cold(arena: Arena, model: Model, link: str, name: str) -> Iterator[Running]:
    """With an idle disk, and the Hub's copy back in RAM if a large load has pushed it out."""
    os.sync()
    arena.readers.load(model, model.folder, "read", check=False)
    with arena.start(name, model) as running:
        arena.origin.begin(link)
        yield running


def _run(
    arena: Arena, model: Model, link: str, name: str, patterns: Sequence[Pattern]
) -> dict[Pattern, Run]:
    with start_cold(arena, model, link, name) as running:
        download = running.download().seconds if running.download else 0
        loads = {p: arena.readers.load(model, running.folder, p).seconds for p in patterns}
        traffic = arena.origin.traffic(quiet=0 if running.download else 0.3)
        return {
            p: Run(download + load, traffic, peak_rss(running.pid)) for p, load in loads.items()
        }


def _print(
    case: str, model: Model, link: str, runs: Mapping[tuple[str, Pattern], list[Run]]
) -> None:
    floor = model.size / LINK_RATE
    note = "Seconds are the median, with the range. Bytes, calls and memory are the worst run's."
    if link == "shaped":
        note = (
            f"{LATENCY * 1000:.0f} ms a request, {CONNECTION_RATE / 1e6:.0f} MB/s a connection and "
            f"{LINK_RATE / 1e6:.0f} MB/s in all, so the floor is {floor:.2f} s. {note}"
        )
    rows = []
    for (name, pattern), found in runs.items():
        times = [run.seconds for run in found]
        rows.append(
            (
                name,
                pattern,
                str(len(found)),
                spread(times),
                f"{median(times) / floor:.2f}x"
                if link == "shaped"
                else f"{model.size / median(times) / 1e6:.0f}",
                f"{max(run.traffic.sent for run in found) / model.size:.3f}x",
                str(max(run.traffic.api_calls for run in found)),
                str(max(run.traffic.resolves for run in found)),
                f"{max(run.rss for run in found) / 1e6:.0f} MB",
            )
        )
    head = (
        *("", "pattern", "runs", "seconds", "against the floor" if link == "shaped" else "MB/s"),
        *("bytes fetched", "API calls", "resolves", "peak RSS"),
    )
    print_table(f"Cold, {case}", note, head, rows)


def _leads(case: str, times: Mapping[tuple[str, Pattern], float]) -> Iterator[Target]:
    for peer, (names, lead) in LEADS.items():
        ratios = {
            pattern: min(theirs) / times[MODELFS, pattern]
            for pattern in ("mmap", "ranks")
            if (theirs := [t for (name, p), t in times.items() if name in names and p == pattern])
        }
        if ratios:
            yield lead_target(f"cold speed, {case}", lead, peer, ratios)


def _targets(
    case: str, model: Model, link: str, runs: Mapping[Pattern, list[Run]]
) -> Iterator[Target]:
    every = [run for found in runs.values() for run in found]
    if link == "shaped":
        floor = model.size / LINK_RATE
        ratios = {p: median(run.seconds for run in found) / floor for p, found in runs.items()}
        yield Target(
            f"cold time, {case}",
            f"at most {MAX_TIME_RATIO}x bytes / link rate",
            ", ".join(f"{pattern} {ratio:.2f}x" for pattern, ratio in ratios.items()),
            max(ratios.values()) <= MAX_TIME_RATIO,
        )
        fetched = max(run.traffic.sent for run in every) / model.size
        yield Target(
            f"cold bytes, {case}",
            f"at most {MAX_BYTES_RATIO}x",
            f"{fetched:.3f}x",
            fetched <= MAX_BYTES_RATIO,
        )
        api_calls = max(run.traffic.api_calls for run in every)
        resolves = max(run.traffic.resolves for run in every)
        yield Target(
            f"rate-limited Hub calls, {case}",
            f"about {MAX_API_CALLS} a revision and 1 a file",
            f"{api_calls} API calls, {resolves} resolves for {model.files_read} read",
            api_calls + resolves <= MAX_API_CALLS + model.files_read,
        )
    rss = max(run.rss for run in every)
    yield Target(
        f"daemon memory, {case}",
        f"under {MAX_RSS / 1e6:.0f} MB",
        f"{rss / 1e6:.0f} MB",
        rss < MAX_RSS,
    )
