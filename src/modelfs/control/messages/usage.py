"""`usage`, and the event of each command."""

from typing import Annotated

from msgspec import Meta, Struct

from modelfs.control.messages.protocol import Repeatable, Tagged
from modelfs.telemetry.totals import Runs, Tally


class CommandRan(Tagged):
    """Its sender waits for no answer."""

    name: str
    seconds: Annotated[float, Meta(ge=0, le=1e9)]
    error: str | None
    exit_code: Annotated[int, Meta(ge=0, le=255)]


class GetUsage(Repeatable):
    """Answered by `UsageReport`."""


class ModelUsage(Tally):
    model: str
    recipe: str | None  # set for the model's engines
    last_used: float | None  # Unix time


class UsageReport(Struct):
    tracking: bool
    since: float  # Unix time
    starts: int
    total: Tally
    models: list[ModelUsage]  # most used first
    hidden: int  # rows that this user may not see; they are in the total
    commands: dict[str, Runs]
