"""What the Hub's answers mean."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from modelfs.errors import (
    Denied,
    ModelfsError,
    NoSuchRepo,
    NoSuchRevision,
    NotFound,
    Unavailable,
)

SET_TOKEN = "give the daemon a token with access (HF_TOKEN_PATH or HF_TOKEN)"
GATED = Denied(
    "the repo is gated, and the daemon has no token that was granted access",
    f"accept the model's terms on the Hub, and {SET_TOKEN}",
)


@dataclass(frozen=True)
class Head:
    repo: str  # as the Hub spells it
    commit: str
    restricted: bool
    modified: float


def refusal(status: int, headers: Mapping[str, str], *, content: bool) -> ModelfsError:
    """The error for an answer that is no success. `content`: the request was for a file."""
    code, message = headers.get("X-Error-Code"), headers.get("X-Error-Message", "")[:200]
    answer = f"{status} ({message})" if message else str(status)
    if code == "GatedRepo":
        return Denied(GATED.cause, GATED.remedy)
    if code == "RevisionNotFound":
        return NoSuchRevision(
            "the repo has no such branch, tag or commit",
            "the folder after the repo's name is a revision, such as main or refs%2Fpr%2F4",
        )
    if code == "EntryNotFound" or (content and status == 404 and code is None):
        return NotFound("the Hub lists this file but no longer serves it", "use another revision")
    if status == 401 and message.startswith("Invalid credentials"):
        return Denied("the Hub rejects the daemon's token", "replace it with a valid one")
    if code == "RepoNotFound" or (status == 401 and not content):
        if content:
            return Denied("the repo is now private or deleted", SET_TOKEN)
        return NoSuchRepo(
            "the Hub has no such repo, or it is private",
            f"check the name; for a private repo, {SET_TOKEN}",
        )
    if status == 404:
        return NotFound("the Hub has no such repo or revision", "check both names")
    if status == 402:
        return Denied("the account's download allowance is used up", "see its plan on the Hub")
    if status in (401, 403):
        return Denied(
            f"the Hub refuses access with {answer}",
            f"check the name, and that a mirror carries this repo; or {SET_TOKEN}",
        )
    if status == 429:
        return Unavailable(
            "the Hub is rate limiting this host",
            "wait, or give the daemon a token for a higher limit",
            retry_after(headers),
        )
    if status == 408 or status >= 500:
        return Unavailable(f"the Hub answers {answer}", "try again later", retry_after(headers))
    return ModelfsError(f"the Hub answers {answer}", "check HF_ENDPOINT and the proxy settings")


def retry_after(headers: Mapping[str, str]) -> float:
    """Seconds that the server asks us to wait, up to an hour."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return min(limit.reset_in_seconds + 1, 3600)
    with suppress(InvalidHeader):
        return min(Retry().parse_retry_after(headers.get("Retry-After", "0")), 3600)
    return 0
