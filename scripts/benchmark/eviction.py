"""Replays traces through the daemon's eviction order and two plain ones. Nothing is mounted."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import mean

from modelfs.cache import worth

from . import trace
from .report import Target, print_table, progress
from .trace import DAY, GB, Thing

MAX_WAIT_RATIO = 0.5
WARM_UP_DAYS = 14
LIMITS = (256 * GB, 512 * GB, 1024 * GB)
LINK_RATES = (125e6, 400e6, 1250e6)


@dataclass
class Cached:
    thing: Thing
    seconds: float
    arrived: float
    last_used: float

    def facts(self) -> worth.Facts:
        return worth.Facts(self.last_used, self.thing.size, self.seconds)


Order = Callable[[Iterable[Cached], float], list[Cached]]
Loads = Sequence[tuple[float, Thing]]

ORDERS: dict[str, Order] = {
    "modelfs": lambda cached, now: worth.order(cached, now, Cached.facts),
    "LRU": lambda cached, _: sorted(cached, key=lambda each: each.last_used),
    "oldest first": lambda cached, _: sorted(cached, key=lambda each: each.arrived),
}


class Host:
    def __init__(self, order: Order, limit: float, link_rate: float) -> None:
        self._order, self._free, self._link_rate = order, limit, link_rate
        self._cached: dict[Thing, Cached] = {}

    def load(self, thing: Thing, now: float) -> float:
        """The reader's wait."""
        if found := self._cached.get(thing):
            found.last_used = now
            return 0
        for_source = self.load(thing.source, now) if thing.source else 0
        self._make_room(thing, now)
        seconds = thing.build_seconds or thing.size / self._link_rate
        self._cached[thing] = Cached(thing, seconds, now, now)
        return for_source + seconds

    def _make_room(self, thing: Thing, now: float) -> None:
        self._free -= thing.size
        for victim in self._order(self._cached.values(), now) if self._free < 0 else ():
            if self._free < 0 and victim.thing is not thing.source:
                self._free += self._cached.pop(victim.thing).thing.size


def hours_waited(loads: Loads, host: Host) -> float:
    waits = [(now, host.load(thing, now)) for now, thing in loads]
    return sum(wait for now, wait in waits if now >= WARM_UP_DAYS * DAY) / 3600


def measure_eviction(seeds: int) -> list[Target]:
    traces = [list(trace.loads(seed)) for seed in range(seeds)]
    rows, ratios = [], []
    for rate, limit in product(LINK_RATES, LIMITS):
        case = f"{rate / 1e6:.0f} MB/s", f"{limit // GB} GB"
        progress(f"eviction, {', '.join(case)}")
        hours = {
            name: [hours_waited(loads, Host(order, limit, rate)) for loads in traces]
            for name, order in ORDERS.items()
        }
        floor = [hours_waited(loads, Host(ORDERS["LRU"], math.inf, rate)) for loads in traces]
        each = [ours / lru for ours, lru in zip(hours["modelfs"], hours["LRU"], strict=True)]
        ratios.append(mean(each))
        waits = (f"{mean(found):.0f}" for found in (*hours.values(), floor))
        rows.append((*case, *waits, f"{mean(each):.2f}x ({min(each):.2f} to {max(each):.2f})"))
    note = (
        f"Hours that readers wait after the first {WARM_UP_DAYS} days, mean of {seeds} seeds. "
        f"With no limit, only first loads wait. {trace.DESCRIPTION}"
    )
    head = ("link", "limit", *ORDERS, "no limit", "modelfs against LRU")
    print_table("Eviction, replayed", note, head, rows)
    met = sum(ratio <= MAX_WAIT_RATIO for ratio in ratios)
    return [
        Target(
            "total wait on a mixed trace",
            f"at most {MAX_WAIT_RATIO}x LRU's",
            f"{min(ratios):.2f}x to {max(ratios):.2f}x; met in {met} of {len(ratios)} cases",
            met == len(ratios),
        )
    ]
