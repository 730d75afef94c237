"""Every failure that a user can meet: its errno, its exit code and its words."""

import errno as codes
from typing import ClassVar


class ModelfsError(Exception):
    """A failure with a cause and a remedy. Neither ever holds a token or a signed URL."""

    errno: ClassVar[int] = codes.EIO
    exit_code: ClassVar[int] = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


class BadInput(ModelfsError):
    errno = codes.EINVAL
    exit_code = 2


class NotFound(ModelfsError):
    errno = codes.ENOENT
    exit_code = 3


class Absent(NotFound):
    """A name that clients probe for and that will never be there. No failure, so not logged."""


class NoSuchRepo(NotFound):
    pass


class NoSuchRevision(NotFound):
    """The repo exists, and the revision does not."""


class Denied(ModelfsError):
    errno = codes.EACCES
    exit_code = 4


class Blocked(Denied):
    """The config's `allow` or `deny` list keeps the repo off this host."""


class NoSpace(ModelfsError):
    errno = codes.ENOSPC
    exit_code = 5


class Unavailable(ModelfsError):
    """The origin cannot answer now. The one kind of failure that is worth another try."""

    exit_code = 6

    def __init__(self, cause: str, remedy: str = "", retry_after: float = 0) -> None:
        super().__init__(cause, remedy)
        self.retry_after = retry_after


class Offline(ModelfsError):
    exit_code = 6


class Corrupt(ModelfsError):
    """The origin sent bytes or a listing that cannot be right."""

    exit_code = 7


class Busy(ModelfsError):
    errno = codes.EBUSY
    exit_code = 8


class NoDaemon(ModelfsError):
    errno = codes.ENOTCONN
    exit_code = 9


def by_name(name: str) -> type[ModelfsError]:
    """The error class that crossed the control socket under this name."""
    kind = globals().get(name)
    return kind if isinstance(kind, type) and issubclass(kind, ModelfsError) else ModelfsError


def printable(text: str) -> str:
    """Text from a user or an origin, made safe for one line of a log or a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_error(exception: Exception) -> ModelfsError:
    """Any exception as one of ours. One that nobody foresaw is logged with its traceback."""
    if isinstance(exception, ModelfsError):
        return exception
    if isinstance(exception, OSError) and exception.errno in (codes.ENOSPC, codes.EDQUOT):
        return NoSpace("the cache's disk is full", "free some space on it")
    if isinstance(exception, OSError) and exception.strerror:
        return ModelfsError(f"cannot use the cache: {exception.strerror}", "check its disk")
    import logging  # commands start sooner without it

    logging.getLogger(__name__).error("internal error", exc_info=exception)
    return ModelfsError(f"internal error ({type(exception).__name__})", "see the daemon's log")
