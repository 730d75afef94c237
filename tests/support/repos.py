"""What the loopback Hub holds: repos, commits and files, with the ids that git would give."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import Any

LFS_THRESHOLD = 1_000_000
LFS_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")
MASK = "*" * 64
FIRST_COMMIT_TIME = datetime(2025, 1, 1, tzinfo=UTC)

Entry = dict[str, Any]


def git_id(algorithm: str, kind: str, content: bytes) -> str:
    return hashlib.new(algorithm, f"{kind} {len(content)}\0".encode() + content).hexdigest()


@dataclass(frozen=True)
class Blob:
    source: bytes | Path = field(repr=False)
    size: int
    oid: str
    lfs_oid: str | None = None
    pointer_size: int = 0

    @classmethod
    def of(cls, name: str, source: bytes | Path, algorithm: str) -> Blob:
        size = source.stat().st_size if isinstance(source, Path) else len(source)
        if size <= LFS_THRESHOLD and not name.endswith(LFS_SUFFIXES):
            content = source.read_bytes() if isinstance(source, Path) else source
            return cls(content, size, git_id(algorithm, "blob", content))
        if isinstance(source, Path):
            with source.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        else:
            digest = hashlib.sha256(source).hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {size}\n"
        return cls(source, size, git_id(algorithm, "blob", pointer.encode()), digest, len(pointer))

    @property
    def etag(self) -> str:
        return f'"{self.lfs_oid or self.oid}"'

    def entry(self, path: str, masked: bool) -> Entry:
        entry: Entry = {"type": "file", "oid": self.oid, "size": self.size, "path": path}
        if self.lfs_oid:
            oid = MASK if masked else self.lfs_oid
            entry["lfs"] = {"oid": oid, "size": self.size, "pointerSize": self.pointer_size}
            if masked:
                entry["xetHash"] = MASK
        return entry


@dataclass(frozen=True)
class Commit:
    sha: str
    files: dict[str, Blob]
    time: datetime

    def tree(self, masked: bool) -> list[Entry]:
        """Every folder, then every file, as the recursive tree endpoint lists them."""
        folders = {str(up) for path in self.files for up in PurePosixPath(path).parents[:-1]}
        return [
            *(
                {"type": "directory", "oid": self._folder_id(path), "size": 0, "path": path}
                for path in sorted(folders)
            ),
            *(self.files[path].entry(path, masked) for path in sorted(self.files)),
        ]

    def _folder_id(self, path: str) -> str:
        return git_id("sha256", "tree", f"{self.sha}/{path}".encode())[: len(self.sha)]


@dataclass
class Repo:
    id: str
    algorithm: str = "sha1"
    private: bool = False
    gated: bool = False
    disabled: bool = False
    commits: dict[str, Commit] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)

    def commit(self, files: Mapping[str, bytes | Path], branch: str) -> str:
        blobs = {name: Blob.of(name, source, self.algorithm) for name, source in files.items()}
        time = FIRST_COMMIT_TIME + timedelta(hours=len(self.commits))
        summary = repr((self.id, time, sorted((name, blob.oid) for name, blob in blobs.items())))
        sha = git_id(self.algorithm, "commit", summary.encode())
        self.commits[sha] = Commit(sha, blobs, time)
        self.refs[branch] = sha
        return sha

    def find(self, revision: str) -> Commit | None:
        """The commit for a branch, a tag, or a full or unambiguous short id."""
        if revision in self.refs:
            return self.commits.get(self.refs[revision])
        matches = [
            commit for commit in list(self.commits.values()) if commit.sha.startswith(revision)
        ]
        return matches[0] if len(matches) == 1 and len(revision) >= 5 else None
