"""Where a download's requests go, and when."""

from modelfs.errors import ModelfsError
from modelfs.origins.protocol import Source


class Route:
    """Straight to the origin. The shared tier's route may find a copy, or wait for one."""

    copy: Source | None = None  # read in place of the origin

    def is_waiting(self) -> bool:
        return False

    def admit(self) -> bool:
        """Whether a request may go out now. If not, the caller must `consult`."""
        return True

    async def consult(self) -> None:
        """Take one short look at what other hosts have, or are fetching."""

    def absorbs(self, source: Source, error: ModelfsError) -> bool:
        """Told of each failed request. True if the download need not count it as a fault."""
        return False

    def mismatched(self) -> None:
        """All of the file is here, and it is wrong."""

    def verified(self) -> None:
        """All of the file is here, and it is right."""

    def close(self) -> None:
        """The download has ended, or has another route."""
