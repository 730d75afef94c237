"""`prefetch` and `pin`."""

from msgspec import Struct, field

from modelfs.control.messages.models import Model
from modelfs.control.messages.protocol import Repeatable, Tagged
from modelfs.errors import BadInput


class Prefetch(Repeatable):
    """Answered by `Fetched` once the files are checked and on disk, or by `Choice`."""

    path: tuple[str, ...]
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    force: bool = False  # fetch again what is already cached
    dry_run: bool = False
    pin: bool = False


class FetchedFile(Struct):
    path: str
    size: int
    cached: bool  # before this request


class Fetched(Tagged):
    repo: str
    commit: str
    files: list[FetchedFile]
    pinned: bool
    code_repos: list[str] = field(default_factory=list)  # that its `auto_map` names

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
