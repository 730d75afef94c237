"""What crosses the control socket.

A connection carries one request, then any number of `Progress` events, then one `Done` or
`Failed`, each as one line of JSON. Closing the connection cancels the request.

A request's `path` is a target as components below the mount, such as
("models", "owner", "name@main", "config.json"). One that names no revision means `main`,
except for `Unpin` and `Remove`, where it means every revision that the host knows.
"""

from typing import Generic, TypeVar

from msgspec import Struct

from modelfs.control.import_messages import Import
from modelfs.control.usage_messages import CommandRan, GetUsage
from modelfs.control.verify_messages import Verify
from modelfs.errors import BadInput

MAX_REQUEST = 1 << 20

T = TypeVar("T")


class Tagged(Struct, tag=True):
    pass


class Repeatable(Tagged):
    """A request that has the same effect, and as true an answer, when it is sent twice."""


class GetStatus(Repeatable):
    """Answered by `Status`."""


class GetActivity(Repeatable):
    """Answered by `Activity`."""


class Diagnose(Repeatable):
    """Answered by `list[Check]`: the cache's disk, the origin and the token."""


class ListRecipes(Repeatable):
    """Answered by `list[str]`."""


class ListModels(Repeatable):
    """Answered by `list[Model]`, most recently used first."""


class Locate(Repeatable):
    """Answered by `Location`."""

    path: tuple[str, ...]


class Explain(Repeatable):
    """Answered by `Explanation`."""

    path: tuple[str, ...]


class Prefetch(Repeatable):
    """Answered by `Fetched` once the files are checked and on disk, or by `Choice`."""

    path: tuple[str, ...]
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    force: bool = False  # fetch again what is already cached
    dry_run: bool = False
    pin: bool = False


class Unpin(Tagged):
    """Answered by `list[Model]`: the revisions that were pinned."""

    path: tuple[str, ...]


class Remove(Tagged):
    """Answered by `Removed`."""

    path: tuple[str, ...]


class Refresh(Tagged):
    """Answered by `Refreshed`."""

    path: tuple[str, ...]


class Reload(Repeatable):
    """Answered by `Reloaded`."""

    token: str | None = None  # in place of the service's credential


class Reloaded(Struct):
    applied: list[str]
    waiting: list[str]  # for a restart


class AddEngine(Repeatable):
    """Answered by `Engine`. Builds nothing."""

    recipe: str
    path: tuple[str, ...]  # the model
    options: dict[str, str]


class BuildEngine(Repeatable):
    """Answered by `Engine` once it is built."""

    path: tuple[str, ...]
    force: bool = False


class ListEngines(Repeatable):
    """Answered by `list[Engine]`."""


class EngineLog(Repeatable):
    """Answered by `Log`. To follow it, ask again from its `end` for as long as it is `active`."""

    path: tuple[str, ...]
    start: int = 0


class ForgetEngine(Tagged):
    """Answered by `Removed`."""

    path: tuple[str, ...]


Request = (
    GetStatus | ListModels | Locate | Explain | Prefetch | Unpin | Remove | Refresh | Reload
    | AddEngine | BuildEngine | ListEngines | EngineLog | ForgetEngine
    | CommandRan | GetUsage
    | GetActivity | Diagnose | ListRecipes
    | Verify | Import
)  # fmt: skip


class Progress(Tagged):
    done: int  # bytes, counting what was cached before
    total: int


class Done(Tagged, Generic[T]):
    result: T


class Failed(Tagged):
    kind: str  # a class in modelfs.errors
    cause: str
    remedy: str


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


class Ref(Struct):
    name: str
    newer: str | None  # a newer commit that waits


class Model(Struct):
    repo: str
    commit: str
    refs: list[Ref]
    cached: int
    size: int  # of every file in the revision
    last_used: float | None  # Unix time
    pinned: bool
    private: bool  # gated or private
    open_files: int
    blocked: bool = False  # by `allow` or `deny`
    imported: bool = False  # and so never evicted


class Location(Struct):
    repo: str  # as the Hub spells it
    rev: str  # as it was asked for, decoded
    commit: str
    file: str  # below the revision's folder; "" for the folder itself


class Explanation(Struct):
    path: str
    ok: bool
    errno: str | None  # such as "ENOENT"
    cause: str  # what is wrong, or else the path's state
    remedy: str
    exit_code: int


class FetchedFile(Struct):
    path: str
    size: int
    cached: bool  # before this request


class Fetched(Tagged):
    repo: str
    commit: str
    files: list[FetchedFile]
    pinned: bool
    code_repos: list[str] = []  # that its `auto_map` names

    def warnings(self) -> list[str]:
        return [
            f"the auto_map of {self.repo} takes code from {repo}, which a loader asks the Hub for "
            "by name; to load with no network, prefetch that too, and set HF_HUB_CACHE to the "
            "mount's hub folder"
            for repo in self.code_repos
        ]


def name_of(revision: Fetched | Model) -> str:
    """As a target. An engine has no commit."""
    return f"{revision.repo}@{revision.commit}" if revision.commit else revision.repo


class Option(Struct):
    name: str
    size: int
    include: list[str]  # patterns that choose it


class Choice(Tagged):
    """The repo holds several quantisations, and nothing was fetched."""

    options: list[Option]

    def error(self) -> BadInput:
        """For a caller that has nobody to ask."""
        ways = ", ".join(f"{option.include} for {option.name}" for option in self.options)
        return BadInput(
            f"the repo holds {len(self.options)} quantisations", f"set include to one of: {ways}"
        )


class Kept(Struct):
    path: str
    reason: str  # such as "open in python (pid 12)" or "pinned"


class Removed(Struct):
    freed: int
    removed: list[str]  # repo@commit
    kept: list[Kept]


class Refreshed(Struct):
    repo: str
    rev: str
    old: str | None
    new: str
    old_pinned: bool


class Engine(Struct):
    hash: str
    path: str  # below the mount
    recipe: str
    repo: str
    commit: str
    options: dict[str, str | int | float | bool]
    builder: str  # its version
    gpu: str | None
    state: str  # "not built", "queued", "building", "built" or "failed"
    error: str | None
    size: int  # cached
    seconds: float | None  # that the last build took
    last_used: float | None
    pinned: bool
    private: bool


class Log(Struct):
    text: str
    end: int
    active: bool  # the engine is queued or building
