"""The cache's disk."""

import os
import shutil
from pathlib import Path

from modelfs import mounts
from modelfs.checks import Check, failed
from modelfs.errors import BadInput, NoSpace
from modelfs.units import MIB, format_size

_NAME = "cache"
_TOO_LITTLE = 2 * MIB
_NEARLY = 0.9  # of the limit
_UNSUITED = {
    "is in memory, so the cache takes RAM and is lost at a reboot": ("tmpfs", "ramfs"),
    "is stacked on another, which rules passthrough out": ("overlay", "ecryptfs"),
    "is not a local disk": ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "9p", "fuse"),
}


def in_use(folder: Path, limit: int, room: int, spare: int) -> Check:
    """A daemon's cache, which can grow to `room`, and could free `spare` bytes by eviction."""
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        return failed(_NAME, BadInput(f"the disk of {folder} is now read-only", "see `dmesg`"))
    if spare < _TOO_LITTLE:
        cause = f"nothing new fits in {folder}: the limit is {format_size(limit)}"
        remedy = "free some disk space, close or unpin a model, or raise the limit"
        return failed(_NAME, NoSpace(f"{cause}, and {_free(folder)}", remedy))
    if room + _TOO_LITTLE < _NEARLY * limit:
        found = f"the disk of {folder} has room for {format_size(room)}"
        remedy = "free some disk space, or set cache_dir to a larger disk"
        return Check(_NAME, "warning", f"{found} of the limit of {format_size(limit)}", remedy)
    return _filesystem(folder)


def unused(folder: Path) -> Check:
    """A cache with no daemon, which may not exist yet."""
    folder = Path(os.path.realpath(folder))
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = f"this user cannot write in {nearest}"
        return failed(_NAME, BadInput(cause, "run as the cache's owner, or set cache_dir"))
    if shutil.disk_usage(nearest).free < _TOO_LITTLE:
        return failed(_NAME, NoSpace(f"the disk of {folder} is full", "free some space on it"))
    return _filesystem(folder, nearest)


def _filesystem(folder: Path, nearest: Path | None = None) -> Check:
    mount = mounts.mount_holding(folder)
    kind = mount.fs_type if mount else "an unknown filesystem"
    for fault, kinds in _UNSUITED.items():
        if kind.partition(".")[0] in kinds:
            found = f"the filesystem of {folder}, {kind}, {fault}"
            return Check(_NAME, "warning", found, "set cache_dir to a local disk, such as ext4")
    return Check(_NAME, "ok", f"{folder} is on {kind}, and {_free(nearest or folder)}")


def _free(folder: Path) -> str:
    return f"the disk has {format_size(shutil.disk_usage(folder).free)} free"
