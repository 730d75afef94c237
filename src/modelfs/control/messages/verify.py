"""`verify`."""

from msgspec import Struct

from modelfs.control.messages.protocol import Repeatable


class Verify(Repeatable):
    """Answered by `Verified`."""

    repair: bool = False


class BadFile(Struct):
    digest: str
    fault: str  # "corrupt", "unreadable", or "missing" for one that was deleted or cut
    paths: list[str]  # below the mount
    holders: list[str]  # processes that had it open
    repaired: bool = False
    error: str | None = None  # why the repair failed


class Verified(Struct):
    files: int
    size: int
    bad: list[BadFile]
    index_files_mended: int
    size_only: int = 0  # of the files: objects whose store gives no hash
