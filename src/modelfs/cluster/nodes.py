"""A set of nodes that run one script together. A node's failure is its result."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from modelfs.cluster import shell
from modelfs.errors import ModelfsError

AT_ONCE = 128


type Results[T] = dict[str, T | ModelfsError]


class Nodes(Protocol):
    @property
    def names(self) -> list[str]: ...

    def run(self, names: Sequence[str], script: str, seconds: float) -> Results[shell.Output]: ...


@dataclass(frozen=True)
class Direct:
    """Nodes that each have a command that leads to a shell on them."""

    shells: Mapping[str, Sequence[str]]

    @property
    def names(self) -> list[str]:
        return list(self.shells)

    def run(self, names: Sequence[str], script: str, seconds: float) -> Results[shell.Output]:
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            runs = {
                name: pool.submit(shell.run, self.shells[name], script, seconds) for name in names
            }
            return each(runs, lambda run: run.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def each[T, U](results: Mapping[str, T | ModelfsError], step: Callable[[T], U]) -> Results[U]:
    """Take the nodes that have not failed one step further."""
    after: Results[U] = {}
    for name, result in results.items():
        try:
            after[name] = result if isinstance(result, ModelfsError) else step(result)
        except ModelfsError as error:
            after[name] = error
    return after


def succeeded[T](results: Results[T]) -> dict[str, T]:
    return {name: got for name, got in results.items() if not isinstance(got, ModelfsError)}
