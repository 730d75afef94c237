"""The three kinds of daemon that start builders, each as a prefix for a Python command."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.readers import as_user

KINDS = ("root", "service", "user")
UID = 4242

_SOURCE = Path(__file__).parents[2] / "src"
_SYSTEM_PYTHON = Path("/usr/bin/python3")
_CAPABILITY = ["--bounding-set=-all,+sys_admin", "--inh-caps=+sys_admin"]
_SERVICE = [*_CAPABILITY, "--ambient-caps=+sys_admin", "--no-new-privs"]

# The checkout may be in a closed folder, so other users get it at a path of their own.
_SHARE = """
mount --bind "$1" "$0/source"; mount --bind "$2" "$0/libraries"; shift 2
PYTHONPATH="$0/source:$0/libraries" exec "$@"
"""


def python_as(kind: str, folder: Path) -> list[str]:
    """`folder` must be open to every user."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    if kind == "root":
        return [sys.executable]
    if _SYSTEM_PYTHON.resolve().name != "python{}.{}".format(*sys.version_info):
        pytest.skip("the system's Python cannot load this environment's libraries")
    for name in ("source", "libraries"):
        (folder / name).mkdir(exist_ok=True)
    share = ["sh", "-ec", _SHARE, str(folder), str(_SOURCE), sysconfig.get_path("purelib")]
    user = [*as_user(UID), *(_SERVICE if kind == "service" else [])]
    return ["unshare", "--mount", *share, *user, str(_SYSTEM_PYTHON)]


def hand_over(kind: str, folder: Path) -> None:
    """Make a tree the daemon's own."""
    uid = 0 if kind == "root" else UID
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, uid, uid)
