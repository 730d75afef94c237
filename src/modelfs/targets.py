"""What a command's TARGET means: a repo id, a URL, an engine's hash or a path in a mount."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from modelfs import hub_layout, links, mounts, names
from modelfs.errors import BadInput

SHORT_HASH = 12

_FORMS = (
    "write owner/name[@rev], a Hub URL, s3://…, ais://…, an engine's hash or a path in the mount"
)
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_HUB_HOST = re.compile(r"(www\.)?(huggingface|hf)\.co/|[\w.-]+:\d+/", re.IGNORECASE)
_OTHER_HOST = re.compile(r"[\w.-]+\.[a-z]{2,}/[^/@]+/[^/]", re.IGNORECASE)
_ENGINE_HASH = re.compile(rf"[0-9a-fA-F]{{{SHORT_HASH},64}}")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "buckets")
_PAGES_OF_A_REV = ("tree", "blob", "resolve", "raw", "blame", "commit", "commits")
_PAGES = (*_PAGES_OF_A_REV, "discussions")
_STORE_SCHEMES = ("s3", "ais")  # each is also the name of its store
_PATH = re.compile(r"/|(\.\.?|~)(/|$)")


@dataclass(frozen=True)
class Target:
    path: tuple[str, ...]  # components below the mount
    mount: mounts.MountInfo | None = None  # if the target was a path in one


def parse(text: str) -> Target:
    if "\0" in text or re.search(r"[\ud800-\udfff]", text):
        raise BadInput("the target is not valid text", _FORMS)
    text = text.strip()
    if not _PATH.match(text):
        return Target(parse_name(text, os.environ.get("HF_ENDPOINT", "")))
    if not (target := in_mount(os.path.expanduser(text))):
        raise BadInput(f"{text} is not in a modelfs mount", _FORMS)
    return Target(hub_layout.in_models(target.path), target.mount)


def is_local(text: str) -> bool:
    """Whether this is a path that leads into no modelfs mount."""
    text = text.strip()
    return bool(_PATH.match(text)) and "\0" not in text and not in_mount(os.path.expanduser(text))


def parse_name(text: str, endpoint: str = "") -> tuple[str, ...]:
    """The path below the mount for a repo id, a URL, an engine or an object."""
    scheme = match[1].lower() if (match := _SCHEME.match(text)) else None
    rest = _SCHEME.sub("", text, count=1) if scheme else text
    base = _SCHEME.sub("", endpoint.strip()).rstrip("/")
    if scheme == "hf":
        return _from_hf_uri(rest)
    if scheme in _STORE_SCHEMES:
        return _in_store(scheme, rest)
    if scheme not in (None, "http", "https"):
        raise BadInput(f"{scheme}:// targets are not supported", _FORMS)
    if base and rest.startswith(f"{base}/"):
        return _from_url_path(rest.removeprefix(base))
    if scheme or _HUB_HOST.match(rest) or _OTHER_HOST.match(rest):
        return _from_url_path(rest.partition("/")[2])
    match _components(text):
        case [hash_] if _ENGINE_HASH.fullmatch(hash_):
            return (names.ENGINES, hash_.lower())
        case [names.ENGINES, top, *below] if top == "by-name" or _ENGINE_HASH.fullmatch(top):
            return (names.ENGINES, top.lower(), *_file(below))
        case [names.STORES, store, _, *_] if "@" not in store and store not in (".", ".."):
            return _in_store(store, re.split("/+", text.lstrip("/"), maxsplit=2)[2])
        case [names.HUB, folder, *below] if "--" in folder:
            return hub_layout.in_models((names.HUB, folder, *_file(below)))
    return _from_id(text)


def in_mount(text: str) -> Target | None:
    """Follow links as far as a modelfs mount, and go by name inside it, where a stat may fetch."""
    try:
        path = Path(text).absolute()
    except OSError as error:
        raise BadInput(f"cannot find the current folder: {error.strerror}") from None
    here, _ = links.follow(path, lambda step: not _modelfs_holding(step), by_name=True)
    if not here:
        raise BadInput(f"{text} has too many levels of symbolic links")
    if not (mount := _modelfs_holding(here)):
        return None
    root = _components(mount.root.removesuffix("//deleted"))
    return Target((*root, *here.relative_to(mount.point).parts), mount)


def _modelfs_holding(path: Path) -> mounts.MountInfo | None:
    mount = mounts.mount_holding(path)
    return mount if mount and mount.fs_type == mounts.FS_TYPE else None


def _components(text: str) -> list[str]:
    return [part for part in text.split("/") if part]


def _in_store(store: str, text: str) -> tuple[str, ...]:
    """A key is taken as it is written, as the stores' own tools take it."""
    parts = text.removesuffix("/").split("/")
    if not parts[0]:
        raise BadInput("this names no bucket", "write s3://BUCKET/KEY or ais://BUCKET/KEY")
    if any(part in ("", ".", "..") for part in parts):
        raise BadInput(f"{text!r} has no path, since a name in it is empty, '.' or '..'")
    return (names.STORES, store, *parts)


def _from_id(text: str) -> tuple[str, ...]:
    repo, at, rev = text.rstrip("/").partition("@")
    parts = _after_repo_type(_components(repo))
    if at:
        return _path(parts, names.decode(rev))
    return (*_path(parts[:2]), *_file(parts[2:]))


def _from_hf_uri(text: str) -> tuple[str, ...]:
    parts = _after_repo_type(_components(text))
    for index, part in enumerate(parts[:2]):
        name, at, rev = part.partition("@")
        if at:
            rev, file = _split_rev([rev, *parts[index + 1 :]])
            return _path([*parts[:index], name], rev, file)
    return _path(parts[:2], names.DEFAULT_REV if parts[2:] else None, parts[2:])


def _from_url_path(text: str) -> tuple[str, ...]:
    parts = _after_repo_type(_components(re.split(r"[?#]", text)[0]))
    ownerless = len(parts) > 2 and parts[1] in _PAGES and parts[2] not in _PAGES
    repo, page = (parts[:1], parts[1:]) if ownerless else (parts[:2], parts[2:])
    repo = [part.removesuffix(".git") for part in repo]
    match page:
        case [kind, *rest] if kind in _PAGES_OF_A_REV and rest:
            rev, file = _split_rev(rest)
            return _path(repo, rev, [unquote(part) for part in file])
        case ["discussions", number, *_] if number.isdecimal():
            return _path(repo, f"refs/pr/{number}")
        case [kind, *_] if kind not in _PAGES:
            raise BadInput(f"{kind!r} in this URL names no revision or file", _FORMS)
    return _path(repo)


def _after_repo_type(parts: list[str]) -> list[str]:
    if len(parts) > 1 and parts[0] in _NOT_MODELS:
        raise BadInput(f"{parts[0]} are not supported", "modelfs mounts model repos only")
    return parts[1:] if len(parts) > 1 and parts[0] == names.MODELS else parts


def _split_rev(parts: list[str]) -> tuple[str, list[str]]:
    """The Hub leaves the slashes of these two kinds of ref unencoded, and of no other."""
    length = 3 if parts[:2] in (["refs", "pr"], ["refs", "convert"]) else 1
    return names.decode("/".join(parts[:length])), parts[length:]


def _path(repo: list[str], rev: str | None = None, file: Sequence[str] = ()) -> tuple[str, ...]:
    repo_id = "/".join(repo)
    if not names.is_repo_id(repo_id):
        name, colon, tag = repo_id.partition(":")
        if colon and tag and names.is_repo_id(name):
            remedy = f"write {name}@REV for a revision, or --include '*{tag}*' for a quantisation"
            raise BadInput(f"{repo_id!r} is not a repo id", remedy)
        raise BadInput(f"{repo_id!r} is not a repo id", _FORMS)
    if rev is None:
        return (names.MODELS, *repo)
    if not names.is_rev(rev):
        raise BadInput(f"{rev!r} is not a revision", "write a branch, a tag or a commit")
    return (names.MODELS, *repo[:-1], f"{repo[-1]}@{names.encode(rev)}", *_file(file))


def _file(parts: Sequence[str]) -> list[str]:
    components = _components("/".join(parts))
    if any(part in (".", "..") or "\0" in part for part in components):
        raise BadInput(f"{'/'.join(parts)!r} is not a file's path in a repo")
    return components
