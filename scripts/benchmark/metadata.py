"""`stat`, `listdir`, and `open` with `close`, of a cached model, in turns with local disk."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from statistics import median

from .contenders import LOCAL, MODELFS, RCLONES, Arena
from .models import Model
from .report import Target, lead_target, print_table, progress
from .warm import fill

CALLS = 300  # a turn
MAX_RATIO = 1.5
JOBS = {"stat": "restat", "listdir": "relist", "open and close": "reopen"}


def measure_metadata(arena: Arena, model: Model, names: Sequence[str], turns: int) -> list[Target]:
    progress(f"metadata, {model.title}")
    folders = {LOCAL: model.folder}
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        for name in names:
            running = stack.enter_context(arena.start(name, model))
            fill(arena, model, running)
            folders[name] = running.folder
        for _, call, (name, folder) in product(range(turns), JOBS, folders.items()):
            path = folder if call == "listdir" else folder / model.shards[0].name
            timing = arena.readers.workers[0].run(JOBS[call], path, CALLS)
            samples[name, call].append(timing.seconds / CALLS)
    times = {key: median(found) for key, found in samples.items()}
    rows = [(name, *(f"{times[name, call] * 1e6:.1f}" for call in JOBS)) for name in folders]
    note = f"Microseconds a call; median of {turns} turns of {CALLS}."
    print_table(f"Cached metadata, {model.title}", note, ("", *JOBS), rows)

    subject = f"cached metadata, {model.title}"
    ratios = {call: times[MODELFS, call] / times[LOCAL, call] for call in ("stat", "listdir")}
    measured = ", ".join(f"{call} {ratio:.2f}x" for call, ratio in ratios.items())
    goal = f"at most {MAX_RATIO}x the time on {LOCAL}"
    targets = [Target(subject, goal, measured, max(ratios.values()) <= MAX_RATIO)]
    call = "open and close"
    if theirs := [times[name, call] for name in names if name in RCLONES]:
        targets.append(
            lead_target(subject, 1, "rclone", {call: min(theirs) / times[MODELFS, call]})
        )
    return targets
