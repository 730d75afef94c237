"""Mounts /dev/fuse, and unmounts it."""

import ctypes
import errno
import os
import select
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from modelfs import libc, mounts
from modelfs.errors import BadInput, Busy, ModelfsError

READ_AHEAD = 2 << 20

_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOATIME = 1, 2, 4, 1024
_MNT_FORCE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 1, 2, 8


def prepare(point: Path) -> None:
    """Make `point` an empty folder with nothing mounted on it, clearing a dead mount of ours."""
    while (found := mounts.mount_holding(point)) and found.fs_type == mounts.FS_TYPE:
        if found.point != point:
            raise BadInput(f"{point} is inside the modelfs mount {found.point}")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(f"\0{found.source}") != errno.ECONNREFUSED or _answers(point):
                raise Busy(f"modelfs is already mounted at {point}", "stop that daemon first")
        unmount(point)
    try:
        point.mkdir(parents=True, exist_ok=True)
        hidden = os.listdir(point)
    except OSError as error:
        raise BadInput(f"cannot mount at {point}: {error.strerror}") from None
    if hidden:
        raise BadInput(f"{point} is not empty, and a mount would hide its files")


def mount(point: Path, source: str) -> int:
    """The connection's descriptor. With CAP_SYS_ADMIN, the mount is open to every user."""
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        raise ModelfsError(
            f"cannot open /dev/fuse: {error.strerror}",
            "install fuse3; a container needs --device /dev/fuse --cap-add SYS_ADMIN",
        ) from None
    options = (
        f"fd={device},rootmode=40000,user_id={os.geteuid()},group_id={os.getegid()},"
        "default_permissions,allow_other"
    )
    flags = ctypes.c_ulong(_MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOATIME)
    kind = mounts.FS_TYPE.encode()
    try:
        libc.call("mount", source.encode(), bytes(point), kind, flags, options.encode())
    except OSError as error:
        os.close(device)
        if error.errno != errno.EPERM:
            raise ModelfsError(f"cannot mount at {point}: {error.strerror}") from None
        return _mount_unprivileged(point, source)
    return device


def unmount(point: Path) -> None:
    try:
        libc.call("umount2", bytes(point), _MNT_FORCE | _MNT_DETACH | _UMOUNT_NOFOLLOW)
    except OSError:
        _fusermount(["-u", "-z", "--", str(point)])


def is_aborted(device: int) -> bool:
    poll = select.poll()
    poll.register(device, select.POLLERR)
    return bool(poll.poll(0))


def stack_depth(cache_dir: Path) -> int:
    """The kernel allows two layers. Take only one if we can, so an overlay fits on top."""
    below = mounts.mount_holding(cache_dir)
    return 2 if below and below.fs_type == "overlay" else 1


def raise_read_ahead(device: str) -> None:
    """Fewer, larger served reads. Only root may; the unit file does it for the service."""
    with suppress(OSError):
        Path(f"/sys/class/bdi/{device}/read_ahead_kb").write_text(str(READ_AHEAD >> 10))


def _answers(point: Path) -> bool:
    """A daemon in another network namespace has no socket here, and may be alive all the same."""
    try:
        os.statvfs(point)
    except OSError as error:
        return error.errno not in (errno.ENOTCONN, errno.ECONNABORTED)
    return True


def _mount_unprivileged(point: Path, source: str) -> int:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        options = f"ro,nosuid,nodev,noatime,default_permissions,subtype=modelfs,fsname={source}"
        _fusermount(["-o", options, "--", str(point)], theirs.fileno())
        _, [device], _, _ = socket.recv_fds(ours, 1, 1)
    os.set_inheritable(device, False)
    return device


def _fusermount(arguments: list[str], channel: int | None = None) -> None:
    if not (program := shutil.which("fusermount3")):
        raise ModelfsError("mounting needs root or fusermount3", "install the package fuse3")
    done = subprocess.run(
        [program, *arguments],
        env={} if channel is None else {"_FUSE_COMMFD": str(channel)},
        pass_fds=[] if channel is None else [channel],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ModelfsError(done.stderr.strip() or "fusermount3 failed")
