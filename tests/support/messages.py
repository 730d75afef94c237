"""A request as the loopback Hub records it, and an answer before it is sent."""

from dataclasses import dataclass, field
from email.message import Message
from pathlib import Path


@dataclass
class Request:
    """`kind` is info, tree, resolve, cache, cdn or other. `path` includes the query."""

    kind: str
    method: str
    path: str
    headers: Message = field(repr=False)
    repo: str | None = None
    file: str | None = None
    status: int | None = None

    @property
    def range(self) -> str | None:
        """The Range header as sent, such as `bytes=0-99`."""
        return self.headers.get("Range")


@dataclass
class Answer:
    """`span` is the part of `body` to send. `content` says that the body is a repo's file."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Path = b""
    span: range = range(0)
    content: bool = False

    @classmethod
    def whole(cls, status: int, headers: dict[str, str], body: bytes = b"") -> Answer:
        return cls(status, headers, body, range(len(body)))
