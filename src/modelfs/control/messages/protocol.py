"""What every exchange has, whatever its subject."""

from typing import Generic, TypeVar

from msgspec import Struct

MAX_REQUEST = 1 << 20

T = TypeVar("T")


class Tagged(Struct, tag=True):
    pass


class Repeatable(Tagged):
    """A request that has the same effect, and as true an answer, when it is sent twice."""


class Progress(Tagged):
    done: int  # bytes, counting what was cached before
    total: int


class Done(Tagged, Generic[T]):
    result: T


class Failed(Tagged):
    kind: str  # a class in modelfs.errors
    cause: str
    remedy: str
