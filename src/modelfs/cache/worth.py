"""The order of eviction when models and engines share one budget. Pure.

An entry that has been idle for t seconds is expected back in about t more. Keeping it until then
takes size * t byte-seconds of the cache, and saves the time to get it back. Whatever takes the
most for each second saved goes first. Models come back at one rate, so they go coldest first.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

ABANDONED = 30 * 24 * 3600  # idle for this many seconds, an entry goes first whatever it cost


class Facts(NamedTuple):
    last_used: float
    size: int
    seconds: float  # to get it back


def order[T](items: Iterable[T], now: float, facts: Callable[[T], Facts]) -> list[T]:
    """First to go first. What has no size or no measured time counts as the quickest."""
    known = [(item, facts(item)) for item in items]
    quickest = max((_rate(each) for _, each in known), default=0) or 1

    def rank(each: Facts) -> tuple[bool, float, float]:
        idle = now - each.last_used
        waste = idle * (_rate(each) or quickest) if 0 < idle < ABANDONED else 0
        return idle < ABANDONED, -waste, each.last_used

    return [item for item, _ in sorted(known, key=lambda pair: rank(pair[1]))]


def _rate(facts: Facts) -> float:
    return facts.size / facts.seconds if facts.seconds > 0 else 0
