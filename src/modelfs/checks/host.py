"""What a daemon would find if this user started one here; and updatedb."""

import importlib
import os
import re
import shutil
from pathlib import Path

from modelfs import mounts, processes
from modelfs.checks import Check, failed
from modelfs.errors import ModelfsError

DEVICE = "/dev/fuse"
UPDATEDB_FILE = Path("/etc/updatedb.conf")
SLOWER = "reads work, through the daemon; for disk speed, "

_CAP_SYS_ADMIN = 21


def fuse() -> Check:
    try:
        importlib.import_module("pyfuse3")
    except ImportError as error:
        return failed("fuse", no_pyfuse3(error))
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except OSError as error:
        remedy = (
            "run `modprobe fuse`, and give the device its usual mode of 0666; "
            "a container needs --device /dev/fuse --cap-add SYS_ADMIN"
        )
        return failed("fuse", ModelfsError(f"cannot open {DEVICE}: {error.strerror}", remedy))
    if not _may_mount() and not shutil.which("fusermount3"):
        return failed("fuse", ModelfsError("there is no fusermount3", "install the package fuse3"))
    return Check("fuse", "ok", f"pyfuse3 loads, and {DEVICE} opens")


def no_pyfuse3(error: ImportError) -> ModelfsError:
    return ModelfsError(
        f"mounting needs pyfuse3, which cannot be loaded ({error})",
        "run `apt install fuse3 libfuse3-dev pkg-config gcc`, then `pip install pyfuse3`",
    )


def passthrough(release: str) -> Check:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < (6, 9):
        found = f"Linux {release} has no FUSE passthrough"
        return Check("passthrough", "warning", found, f"{SLOWER}upgrade to Linux 6.9 or later")
    if not _may_mount():
        remedy = f"{SLOWER}mount as root, or run `sudo modelfs install`"
        return Check("passthrough", "warning", "this user lacks CAP_SYS_ADMIN", remedy)
    return Check("passthrough", "ok", f"Linux {release} and CAP_SYS_ADMIN should allow it")


def updatedb(point: Path | None) -> Check:
    try:
        text = UPDATEDB_FILE.read_text(errors="replace")
    except FileNotFoundError:
        return Check("updatedb", "ok", f"there is no {UPDATEDB_FILE}")
    except OSError as error:
        return Check("updatedb", "skipped", f"cannot read {UPDATEDB_FILE}: {error.strerror}")
    settings = dict(re.findall(r'^\s*(\w+)\s*=\s*"([^"]*)"', text, re.MULTILINE))
    by_type = mounts.FS_TYPE in settings.get("PRUNEFS", "").lower().split()
    by_path = point and any(map(point.is_relative_to, settings.get("PRUNEPATHS", "").split()))
    if by_type or by_path:
        return Check("updatedb", "ok", "it leaves the mount out")
    return Check(
        "updatedb",
        "warning",
        "it walks the mount, which fetches nothing but puts every model's name in its database",
        f"add {mounts.FS_TYPE} to PRUNEFS in {UPDATEDB_FILE}",
    )


def _may_mount() -> bool:
    return bool(int(processes.status(os.getpid()).get("CapEff", "0"), 16) >> _CAP_SYS_ADMIN & 1)
