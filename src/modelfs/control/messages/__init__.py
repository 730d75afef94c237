"""What crosses the control socket.

A connection carries one request, then any number of `Progress` events, then one `Done` or
`Failed`, each as one line of JSON. Closing the connection cancels the request.

A request's `path` is a target as components below the mount, such as
("models", "owner", "name@main", "config.json"). One that names no revision means `main`,
except for `Unpin` and `Remove`, where it means every revision that the host knows.
"""

from modelfs.control.messages.engines import (
    AddEngine,
    BuildEngine,
    Engine,
    EngineLog,
    ForgetEngine,
    ListEngines,
    ListRecipes,
    Log,
)
from modelfs.control.messages.fetch import Choice, Fetched, FetchedFile, Option, Prefetch, name_of
from modelfs.control.messages.importing import Import
from modelfs.control.messages.models import (
    Explain,
    Explanation,
    Kept,
    ListModels,
    Locate,
    Location,
    Model,
    Ref,
    Refresh,
    Refreshed,
    Remove,
    Removed,
    Unpin,
)
from modelfs.control.messages.protocol import MAX_REQUEST, Done, Failed, Progress, Repeatable
from modelfs.control.messages.status import (
    Activity,
    Build,
    ConfigPin,
    Diagnose,
    GetActivity,
    GetStatus,
    Holder,
    Idle,
    Reload,
    Reloaded,
    Shared,
    Status,
    Transfer,
)
from modelfs.control.messages.usage import CommandRan, GetUsage
from modelfs.control.messages.verify import Verify

__all__ = [
    "MAX_REQUEST",
    "Activity",
    "AddEngine",
    "Build",
    "BuildEngine",
    "Choice",
    "CommandRan",
    "ConfigPin",
    "Diagnose",
    "Done",
    "Engine",
    "EngineLog",
    "Explain",
    "Explanation",
    "Failed",
    "Fetched",
    "FetchedFile",
    "ForgetEngine",
    "GetActivity",
    "GetStatus",
    "GetUsage",
    "Holder",
    "Idle",
    "Import",
    "Kept",
    "ListEngines",
    "ListModels",
    "ListRecipes",
    "Locate",
    "Location",
    "Log",
    "Model",
    "Option",
    "Prefetch",
    "Progress",
    "Ref",
    "Refresh",
    "Refreshed",
    "Reload",
    "Reloaded",
    "Remove",
    "Removed",
    "Repeatable",
    "Request",
    "Shared",
    "Status",
    "Transfer",
    "Unpin",
    "Verify",
    "name_of",
]

Request = (
    GetStatus | ListModels | Locate | Explain | Prefetch | Unpin | Remove | Refresh | Reload
    | AddEngine | BuildEngine | ListEngines | EngineLog | ForgetEngine
    | CommandRan | GetUsage
    | GetActivity | Diagnose | ListRecipes
    | Verify | Import
)  # fmt: skip
