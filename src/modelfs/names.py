"""Repo ids and revisions, and how each is spelled as one component of a path."""

import re
from urllib.parse import unquote

ENGINES = "engines"
HUB = "hub"
MODELS = "models"
STORES = "stores"
DEFAULT_REV = "main"

_ID_PART = re.compile(r"(?![-.])(?!.*(--|\.\.))[\w.-]{1,96}(?<![-.])(?<!\.git)", re.ASCII)
_NOT_IN_A_REV = re.compile(r"^[./]|/\.|\.\.|//|/$|[\x00-\x1f\x7f~^:?*\[\\\ud800-\udfff\ufffd]")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_COMMIT_PREFIX = re.compile(r"[0-9a-fA-F]{7,64}")


def is_id_part(text: str) -> bool:
    """Whether the Hub allows this as an owner or a repo name."""
    return bool(_ID_PART.fullmatch(text))


def is_repo_id(text: str) -> bool:
    parts = text.split("/")
    return len(parts) <= 2 and all(map(is_id_part, parts))


def is_rev(text: str) -> bool:
    return 0 < len(text) <= 255 and not _NOT_IN_A_REV.search(text)


def is_commit(text: str) -> bool:
    return bool(_COMMIT.fullmatch(text))


def abbreviates(rev: str, commit: str) -> bool:
    """Whether `rev` is this commit's id, in full or short."""
    return commit.startswith(rev.lower()) and bool(_COMMIT_PREFIX.fullmatch(rev))


def encode(rev: str) -> str:
    return rev.replace("%", "%25").replace("/", "%2F")


def decode(component: str) -> str:
    return unquote(component)
