"""What every exchange has, whatever its subject."""

from msgspec import Struct

MAX_REQUEST = 1 << 20


class Tagged(Struct, tag=True):
    pass


class Repeatable(Tagged):
    """A request that has the same effect, and as true an answer, when it is sent twice."""


class Progress(Tagged):
    done: int  # bytes, counting what was cached before
    total: int


class Done[T](Tagged):
    result: T


class Failed(Tagged):
    kind: str  # a class in modelfs.errors
    cause: str
    remedy: str
