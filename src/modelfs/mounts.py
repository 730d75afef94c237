"""The mounts that this process can see, read without touching any of them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

FS_TYPE = "fuse.modelfs"


@dataclass(frozen=True)
class MountInfo:
    point: Path
    root: str  # "/" unless this is a bind mount of a folder inside the filesystem
    device: str  # major:minor
    fs_type: str
    source: str  # for modelfs, the name of the daemon's abstract control socket
    options: tuple[str, ...]

    @property
    def owner(self) -> int:
        """The user who made this FUSE mount."""
        return next(int(o.partition("=")[2]) for o in self.options if o.startswith("user_id="))


def all_mounts() -> list[MountInfo]:
    """In the order of mounting, so that a later one hides an earlier one."""
    mounts = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = [_unescape(field) for field in line.split(b" ")]
        fs_type, source, options = fields[fields.index("-", 6) + 1 :][:3]
        point, root, device = Path(fields[4]), fields[3], fields[2]
        mounts.append(MountInfo(point, root, device, fs_type, source, tuple(options.split(","))))
    return mounts


def modelfs_mounts() -> list[MountInfo]:
    """Whole modelfs mounts, leaving out bind mounts of folders inside one."""
    return [mount for mount in all_mounts() if mount.fs_type == FS_TYPE and mount.root == "/"]


def mount_holding(path: Path) -> MountInfo | None:
    """The innermost mount over an absolute path that has no links in it."""
    holding = [mount for mount in reversed(all_mounts()) if path.is_relative_to(mount.point)]
    return max(holding, key=lambda mount: len(mount.point.parts), default=None)


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
