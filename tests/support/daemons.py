"""The three kinds of daemon that start builders, each as a prefix for a Python command."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.readers import as_user

KINDS = ("root", "service", "user")
UID = 4242
PYTHON = Path(sys.executable).resolve()  # outside any virtual environment
PREFIX = PYTHON.parents[1]

_SOURCE = Path(__file__).parents[2] / "src"
_CAPABILITY = ["--bounding-set=-all,+sys_admin", "--inh-caps=+sys_admin"]
_SERVICE = [*_CAPABILITY, "--ambient-caps=+sys_admin", "--no-new-privs"]

# The checkout and Python may be in closed folders, so other users get them at paths of their own.
_SHARE = """
mount --bind "$1" "$0/source"; mount --bind "$2" "$0/libraries"; mount --bind "$3" "$0/python"
shift 3
PYTHONPATH="$0/source:$0/libraries" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-$0/python/lib}" exec "$@"
"""


def python_as(kind: str, folder: Path) -> list[str]:
    """`folder` must be open to every user."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    if kind == "root":
        return [sys.executable]
    for name in ("source", "libraries", "python"):
        (folder / name).mkdir(exist_ok=True)
    shared = str(_SOURCE), sysconfig.get_path("purelib"), str(PREFIX)
    share = ["sh", "-ec", _SHARE, str(folder), *shared]
    user = [*as_user(UID), *(_SERVICE if kind == "service" else [])]
    return ["unshare", "--mount", *share, *user, str(folder / "python/bin" / PYTHON.name)]


def hand_over(kind: str, folder: Path) -> None:
    """Make a tree the daemon's own."""
    uid = 0 if kind == "root" else UID
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, uid, uid)
