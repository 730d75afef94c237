"""Finds what there is to import in a folder. It runs as the caller, and changes nothing."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from modelfs import hub_layout, names
from modelfs.control.messages.importing import Skipped, Source, SourceFile
from modelfs.digest import MAX_SIZE
from modelfs.errors import BadInput, Corrupt, printable
from modelfs.hub_layout import BLOBS, PREFIX, REFS, SNAPSHOTS, TREES
from modelfs.listing import MAX_FILES, is_safe_path

_ETAG = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
_TOOLS_OWN = (".git", ".cache/huggingface")


class _TreeFile(msgspec.Struct):
    blob_id: str
    lfs_sha256: str | None = None


class _Tree(msgspec.Struct):
    files: dict[str, _TreeFile]


class Scan:
    def __init__(self) -> None:
        self.plan: list[Source] = []
        self.folders: list[Path] = []  # one for each source
        self.skipped: list[Skipped] = []
        self._linked: set[str] = set()  # names of blobs

    def plain(self, folder: Path, repo: str, rev: str) -> None:
        if _hub_cache(folder) or (folder.name.startswith(PREFIX) and (folder / SNAPSHOTS).is_dir()):
            raise BadInput(f"{folder} is a Hugging Face cache", "leave out --name")
        files = [SourceFile(path, size, []) for path, size in self._files(folder)]
        self._add(folder, repo, None, [rev], files)

    def cache(self, folder: Path) -> None:
        """HF_HOME, a Hub cache, one repo of it, or one snapshot."""
        if folder.name.startswith(PREFIX):
            self._repo(folder)
        elif folder.parent.name == SNAPSHOTS and folder.parent.parent.name.startswith(PREFIX):
            self._repo(folder.parent.parent, only=folder.name)
        elif hub := _hub_cache(folder):
            for name in self._list(hub):
                if name.startswith(PREFIX):
                    self._repo(hub / name)
                elif "--" in name:
                    self._skip(hub / name, "it is not a model", harmless=True)
        else:
            raise BadInput(
                f"{folder} holds no Hugging Face cache of models",
                "to import a plain folder, give --name OWNER/NAME",
            )

    def _repo(self, folder: Path, only: str | None = None) -> None:
        if not (repo := hub_layout.repo_of(folder.name)):
            return self._skip(folder, "no repo has this name")
        refs, self._linked = self._refs(folder / REFS), set()
        for commit in [only] if only else self._list(folder / SNAPSHOTS):
            snapshot = folder / SNAPSHOTS / commit
            if not names.is_commit(commit):
                self._skip(snapshot, "its name is not a commit id", harmless=snapshot.is_file())
                continue
            etags = _etags(folder / TREES / f"{commit}.json")
            found = (self._file(snapshot, *each, etags) for each in self._files(snapshot))
            self._add(snapshot, repo, commit, refs.pop(commit, []), list(filter(None, found)))
        if only:
            return
        for rev in (rev for revs in refs.values() for rev in revs):
            self._skip(folder / REFS / rev, "its commit has no snapshot", harmless=True)
        for name in self._list(folder / BLOBS):
            if name.endswith(".incomplete"):
                self._skip(folder / BLOBS / name, "it is an unfinished download")
            elif name not in self._linked:
                self._skip(folder / BLOBS / name, "no snapshot links to it", harmless=True)

    def _refs(self, folder: Path) -> dict[str, list[str]]:
        """The names of each commit."""
        refs: dict[str, list[str]] = {}
        for rev, _ in self._files(folder):
            commit = _start(folder / rev).decode(errors="replace").strip()
            if names.is_rev(rev) and names.is_commit(commit):
                refs.setdefault(commit, []).append(rev)
            else:
                self._skip(folder / rev, "it does not name a commit")
        return refs

    def _file(
        self, snapshot: Path, path: str, size: int, etags: dict[str, str]
    ) -> SourceFile | None:
        """A link's target is named after the file's hash. Of a copy, only a saved tree tells."""
        etag = etags.get(path, "")
        if (snapshot / path).is_symlink():
            self._linked.add(etag := (snapshot / path).readlink().name)
            if not _ETAG.fullmatch(etag):
                self._skip(snapshot / path, "it is a link to no blob of the cache")
                return None
        kinds = ["sha256"] if len(etag) == 64 else []
        kinds += ["git"] if len(etag) == len(snapshot.name) else []
        return SourceFile(path, size, [f"{kind}-{etag}-{size}" for kind in kinds])

    def _files(self, top: Path) -> Iterator[tuple[str, int]]:
        """Paths and sizes, with links followed."""
        pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
        while pending:
            prefix, above = pending.pop()
            for name in self._list(top / prefix):
                path = f"{prefix}{name}"
                file = top / path
                if path in _TOOLS_OWN:
                    continue
                try:
                    status = file.stat()
                except OSError as error:
                    gone = isinstance(error, FileNotFoundError)
                    self._skip(file, "it is a link to nothing" if gone else unreadable(error))
                    continue
                identity = status.st_dev, status.st_ino
                if fault := _fault(file, path, status):
                    self._skip(file, fault)
                elif stat.S_ISREG(status.st_mode):
                    yield path, status.st_size
                elif identity in above or os.path.samestat(status, top.stat()):
                    self._skip(file, "it is a link to a folder above", harmless=True)
                else:
                    pending.append((f"{path}/", (*above, identity)))

    def _list(self, folder: Path) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except FileNotFoundError:
            pass
        except OSError as error:
            self._skip(folder, unreadable(error))
        return []

    def _add(
        self, folder: Path, repo: str, commit: str | None, refs: list[str], files: list[SourceFile]
    ) -> None:
        if len(files) > MAX_FILES:
            self._skip(folder, f"it has over {MAX_FILES:,} files, the most that modelfs takes")
        elif not files:
            self._skip(folder, "it has no sound file", harmless=commit is not None)
        else:
            modified = min(max(0, folder.stat().st_mtime), (1 << 32) - 1)
            self.plan.append(Source(printable(str(folder)), repo, commit, refs, modified, files))
            self.folders.append(folder)

    def _skip(self, path: Path, reason: str, *, harmless: bool = False) -> None:
        code = 0 if harmless else Corrupt.exit_code
        self.skipped.append(Skipped(printable(str(path)), reason, code))


def unreadable(error: OSError) -> str:
    return f"it cannot be read: {error.strerror}"


def _hub_cache(folder: Path) -> Path | None:
    return next((hub for hub in (folder, folder / "hub") if any(hub.glob(f"{PREFIX}*"))), None)


def _fault(file: Path, path: str, status: os.stat_result) -> str | None:
    if not is_safe_path(path):
        return "its name is not UTF-8, or is too long"
    if stat.S_ISDIR(status.st_mode):
        return None
    if not stat.S_ISREG(status.st_mode):
        return "it is not a regular file"
    if status.st_size > MAX_SIZE:
        return "it is too large"
    if 100 < status.st_size < 200 and _start(file).startswith(_LFS_POINTER):
        return "it is a Git LFS pointer; run git lfs pull"
    return None


def _start(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(200)
    return b""


def _etags(tree: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        files = msgspec.json.decode(tree.read_bytes(), type=_Tree).files
        etags = {path: file.lfs_sha256 or file.blob_id for path, file in files.items()}
        return {path: etag for path, etag in etags.items() if _ETAG.fullmatch(etag)}
    return {}
