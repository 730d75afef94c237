"""`import`.

The daemon opens none of the caller's files. The request brings the descriptor of a packet socket,
on which the caller first sends its plan, a `list[Source]` as JSON, in pieces. The daemon then asks
for each file that it needs with a `WANTED`, and gets a descriptor or the reason why there is none.
"""

import struct

from msgspec import Struct

from modelfs.control.messages.protocol import Tagged

MAX_PLAN = 256 << 20
PACKET = 32 << 10
WANTED = struct.Struct("II")  # a position in the plan, and one in that source's files


class Import(Tagged):
    """Answered by `Imported`."""

    plan_size: int
    public: bool = False


class SourceFile(Struct):
    path: str
    size: int
    digests: list[str]  # of which it must match one; none where nobody has said


class Source(Struct):
    folder: str  # for messages only
    repo: str
    commit: str | None  # None for a plain folder
    refs: list[str]
    modified: float
    files: list[SourceFile]


class Skipped(Struct):
    path: str
    reason: str
    exit_code: int  # 0 for what is no model's file, and so no loss


class ImportedModel(Struct):
    repo: str
    commit: str
    refs: list[str]
    files: int
    size: int
    private: bool


class Imported(Struct):
    models: list[ImportedModel]
    skipped: list[Skipped]
    copied: int = 0  # bytes
    reflinked: int = 0
