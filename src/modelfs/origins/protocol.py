"""What the scheduler needs from any origin. These calls block, and run in worker threads."""

from typing import Protocol

from modelfs.errors import ModelfsError


class RangeIgnored(Exception):
    """The source has just found that it cannot seek. Ask again, from the first missing byte."""


class Changed(ModelfsError):
    """The origin no longer has this version of the file, so no other try can succeed."""

    def __init__(
        self,
        cause: str = "the object was overwritten or deleted while it was being read",
        remedy: str = "open it again",
    ) -> None:
        super().__init__(cause, remedy)


class Stream(Protocol):
    position: int  # of the next byte in the file; before the one asked for if the source can't seek

    def readinto(self, buffer: memoryview) -> int:
        """At least one byte."""

    def abort(self) -> None:
        """Make a blocked read fail. Called from another thread."""


class Source(Protocol):
    """One version of one file."""

    seekable: bool  # if not, it must be read by one stream at a time

    def locate(self, *, afresh: bool = False) -> None:
        """Find out that the file may be read, and from where, unless that was done just now."""

    def open(self, start: int, end: int, seek: bool) -> Stream:
        """`seek` is what `seekable` was when this range was planned."""

    def release(self, stream: Stream, healthy: bool) -> None: ...

    def close(self) -> None: ...
