"""The `engine` commands."""

from msgspec import Struct

from modelfs.control.messages.protocol import Repeatable, Tagged


class ListRecipes(Repeatable):
    """Answered by `list[str]`."""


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
