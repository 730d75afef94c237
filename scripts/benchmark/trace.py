"""A made-up history of one host that loads models and engines. No figure here is measured."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

GB = 10**9
DAY = 24 * 3600

DAYS = 90
LOADS_A_DAY = 100
MODELS = 120
SIZES = {(0.1, 2): 0.3, (2, 30): 0.5, (30, 120): 0.2}  # GB, and the share of models
WITH_ENGINES = 0.4
THROUGH_ENGINES = 0.8
UPGRADE_DAYS = 45


class Tool(NamedTuple):
    name: str
    share: float
    shrinks_to: tuple[float, float]
    seconds: float
    seconds_a_gb: float


TOOLS = (
    Tool("conversion", 0.4, (0.5, 1), 10, 5),
    Tool("compilation", 0.4, (0.5, 1), 120, 30),
    Tool("calibrated quantisation", 0.2, (0.25, 0.3), 300, 80),
)

DESCRIPTION = (
    f"The trace is synthetic: {DAYS} days of {LOADS_A_DAY} loads a day at random times, over "
    f"{MODELS} models of Zipf popularity (exponent 1). Each day a new model enters at a random "
    "rank, and the last one leaves. Sizes are log-uniform: "
    + ", ".join(f"{share:.0%} from {low} to {high} GB" for (low, high), share in SIZES.items())
    + f". {WITH_ENGINES:.0%} of the models have one to three engines, which take "
    f"{THROUGH_ENGINES:.0%} of their loads: "
    + "; ".join(
        f"{t.share:.0%} by {t.name} ({t.seconds} s + {t.seconds_a_gb} s/GB, "
        f"{t.shrinks_to[0]}x to {t.shrinks_to[1]}x the size)"
        for t in TOOLS
    )
    + f". Build times vary by about 30%. Each tool is upgraded every {UPGRADE_DAYS} days, which "
    "orphans its engines. A build first fetches its model, if that is gone."
)


@dataclass(frozen=True, eq=False)
class Thing:
    """A model, or with `source` an engine."""

    size: int
    build_seconds: float = 0
    source: Thing | None = None


class _Family:
    """A model and its engines."""

    def __init__(self, chance: random.Random) -> None:
        [(low, high)] = chance.choices(list(SIZES), list(SIZES.values()))
        self._model = Thing(int(GB * math.exp(chance.uniform(math.log(low), math.log(high)))))
        count = chance.randint(1, 3) if chance.random() < WITH_ENGINES else 0
        self._tools = chance.choices(TOOLS, [tool.share for tool in TOOLS], k=count)
        self._engines: dict[tuple[int, int], Thing] = {}

    def pick(self, chance: random.Random, versions: dict[Tool, int]) -> Thing:
        if not self._tools or chance.random() >= THROUGH_ENGINES:
            return self._model
        tool = self._tools[number := chance.randrange(len(self._tools))]
        if (key := (number, versions[tool])) not in self._engines:
            size = self._model.size
            seconds = (tool.seconds + tool.seconds_a_gb * size / GB) * chance.lognormvariate(0, 0.3)
            shrunk = int(size * chance.uniform(*tool.shrinks_to))
            self._engines[key] = Thing(shrunk, seconds, self._model)
        return self._engines[key]


def loads(seed: int) -> Iterator[tuple[float, Thing]]:
    """Each load's time in seconds, and what it reads."""
    chance = random.Random(seed)
    ranking = [_Family(chance) for _ in range(MODELS)]
    popularity = list(accumulate(1 / rank for rank in range(1, MODELS + 1)))
    phases = {tool: chance.randrange(UPGRADE_DAYS) for tool in TOOLS}
    for day in range(DAYS):
        versions = {tool: (day + phase) // UPGRADE_DAYS for tool, phase in phases.items()}
        for moment in sorted(chance.random() for _ in range(LOADS_A_DAY)):
            [family] = chance.choices(ranking, cum_weights=popularity)
            yield (day + moment) * DAY, family.pick(chance, versions)
        ranking.insert(chance.randrange(MODELS), _Family(chance))
        ranking.pop()
