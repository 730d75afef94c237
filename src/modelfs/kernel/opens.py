"""The state of open files, and the part of it that the next daemon needs."""

from dataclasses import dataclass
from io import FileIO

import msgspec

from modelfs.cache.blob import Blob
from modelfs.transfer.reader import Reader


@dataclass(eq=False, slots=True)
class OpenNode:
    """What a node's handles share, as they share its pages in the kernel."""

    id: int
    handles: int = 0
    backing: int | None = None
    source: Blob | None = None  # set once; after `file`, since the relay's threads look
    file: FileIO | None = None
    bad_pages: bool = False  # the kernel may hold pages of a copy that was thrown away

    @property
    def unchecked(self) -> bool:
        return self.source is not None and not self.source.verified

    @property
    def spoiled(self) -> bool:
        """Its readers have seen bytes that will never be checked, or failed the check."""
        return self.source is not None and self.source.discarded and not self.source.verified

    def read_from(self, blob: Blob) -> None:
        if not self.source:
            self.file = blob.open()
            self.source = blob

    def note(self) -> NodeNote:
        return NodeNote(self.backing, self.unchecked, self.spoiled, self.bad_pages)


@dataclass(eq=False, slots=True)
class Handle:
    node: OpenNode
    reader: Reader
    size: int
    pid: int
    closed: bool = False  # a read that the last daemon answered may be served again after that


class NodeNote(msgspec.Struct, array_like=True, gc=False):
    backing: int | None
    unchecked: bool
    spoiled: bool
    bad_pages: bool


class HandleNote(msgspec.Struct, array_like=True, gc=False):
    node: int
    pid: int
    request: int  # the OPEN that it answers
