"""Ways for the loopback Hub to misbehave, and the choice of the requests that they hit."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from tests.support.messages import Answer, Request


@dataclass(frozen=True)
class Status:
    """Send this answer instead of the right one."""

    code: int
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass(frozen=True)
class Hang:
    """Send nothing until the fault is cleared, then answer."""


@dataclass(frozen=True)
class Stall:
    """Go silent after this much of a longer body, until the fault is cleared."""

    after_bytes: int = 0


@dataclass(frozen=True)
class Trickle:
    """Send one byte of the body every `interval` seconds, until the fault is cleared."""

    interval: float = 0.2


@dataclass(frozen=True)
class Reset:
    """Reset the connection after this much of a longer body."""

    after_bytes: int = 0


@dataclass(frozen=True)
class Flip:
    """Invert the byte at this offset of the file, in answers that cover it."""

    offset: int


Action = Status | Hang | Stall | Trickle | Reset | Flip

KINDS = ("info", "tree", "resolve", "cache", "cdn", "content", "api", "any")


class Fault:
    """`hits` counts the requests that it changed."""

    def __init__(self, kind: str, action: Action, times: int | None, path: str | None, after: int):
        if kind not in KINDS:
            raise ValueError(f"kind is {kind!r}, not one of {KINDS}")
        self.action = action
        self.hits = 0
        self.cleared = threading.Event()
        self._kind, self._times, self._path, self._skip = kind, times, path, after
        self._lock = threading.Lock()

    def clear(self) -> None:
        """Hit no more requests, and let the held ones go on."""
        self.cleared.set()

    def claim(self, request: Request, answer: Answer) -> bool:
        """Whether the fault hits this request. A hit is counted."""
        if self.cleared.is_set() or not self._selects(request, answer):
            return False
        with self._lock:
            if self._skip:
                self._skip -= 1
                return False
            if self.hits == self._times:
                return False
            self.hits += 1
            return True

    def _selects(self, request: Request, answer: Answer) -> bool:
        groups = {
            "any": True,
            "api": request.kind in ("info", "tree"),
            "content": answer.content and request.method == "GET",
        }
        if not groups.get(self._kind, self._kind == request.kind):
            return False
        names = (request.file or "", request.path, unquote(request.path))
        if self._path and not any(self._path in name for name in names):
            return False
        body = answer.span if request.method == "GET" else range(0)
        match self.action:
            case Flip(offset):
                return answer.content and offset in body
            case Stall(after_bytes) | Reset(after_bytes):
                return after_bytes < len(body)
            case Trickle():
                return bool(body)
        return True
