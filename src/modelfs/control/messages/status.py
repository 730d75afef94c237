"""The daemon as a whole: `status`, `top`, `doctor` and `reload`."""

from msgspec import Struct

from modelfs.control.messages.protocol import Repeatable


class GetStatus(Repeatable):
    """Answered by `Status`."""


class GetActivity(Repeatable):
    """Answered by `Activity`."""


class Diagnose(Repeatable):
    """Answered by `list[Check]`: the cache's disk, the origin and the token."""


class Reload(Repeatable):
    """Answered by `Reloaded`."""

    token: str | None = None  # in place of the service's credential


class Transfer(Struct):
    path: str
    size: int
    cached: int
    waiting: int  # reads and opens that wait for it
    error: str | None


class ConfigPin(Struct):
    target: str
    state: str  # "waiting", "fetching", "failing", "pinned", or "unpinned" by a user
    error: str | None  # of the last try


class Shared(Struct):
    url: str
    publish: bool
    uploading: int  # 0 when all is published
    error: str | None  # the tier's last fault, if it is recent


class Status(Struct):
    version: str
    pid: int
    mount: str
    cache_dir: str
    endpoint: str
    offline: bool
    read_path: str  # "passthrough" or "served"
    read_path_reason: str
    limit: int
    used: int
    reserved: int  # the full size of what is open or pinned
    models: int
    open_files: int
    served_reads: int  # since the daemon started
    fetched_bytes: int  # since the daemon started
    transfers: list[Transfer]
    shared: Shared | None = None
    pins: list[ConfigPin] = []  # none for users outside the group


class Build(Struct):
    name: str
    state: str  # "building" or "queued"
    seconds: float | None  # since the builder started
    last_line: str  # of its log


class Holder(Struct):
    name: str
    process: str | None  # None for a pin
    files: int
    size: int


class Idle(Struct):
    name: str
    size: int
    last_used: float


class Activity(Struct):
    status: Status
    builds: list[Build]
    holders: list[Holder]
    next_out: list[Idle]  # the first that eviction would take, in its order


class Reloaded(Struct):
    applied: list[str]
    waiting: list[str]  # for a restart
