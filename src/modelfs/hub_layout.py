"""The names in a Hugging Face cache, which hub/ imitates. Pure."""

from collections.abc import Sequence

from modelfs import names

LOCKS = ".locks"
FOLDERS = ("blobs", "refs", "snapshots", "trees", ".no_exist")  # of a repo
BLOBS, REFS, SNAPSHOTS, TREES, NO_EXIST = FOLDERS

PREFIX = "models--"


def folder_of(repo: str) -> str:
    return PREFIX + repo.replace("/", "--")


def repo_of(folder: str) -> str | None:
    repo = folder.removeprefix(PREFIX).replace("--", "/")
    return repo if folder.startswith(PREFIX) and names.is_repo_id(repo) else None


def commit_of(parts: Sequence[str]) -> str | None:
    """The commit that a path below a repo's folder is about."""
    commit = ""
    if len(parts) > 1 and parts[0] in (SNAPSHOTS, NO_EXIST):
        commit = parts[1]
    elif len(parts) == 2 and parts[0] == TREES and parts[1].endswith(".json"):
        commit = parts[1].removesuffix(".json")
    return commit if names.is_commit(commit) else None


def in_models(path: tuple[str, ...]) -> tuple[str, ...]:
    """The path under models/ for the same repo, revision or file. Any other path stays as it is."""
    if len(path) < 2 or path[0] != names.HUB or not (repo := repo_of(path[1])):
        return path
    if len(path) == 2 or (len(path) == 3 and path[2] in FOLDERS):
        return (names.MODELS, *repo.split("/"))
    if not (rev := "/".join(path[3:]) if path[2] == REFS else commit_of(path[2:])):
        return path
    file = () if path[2] == REFS else path[4:]
    return (names.MODELS, *f"{repo}@{names.encode(rev)}".split("/"), *file)
