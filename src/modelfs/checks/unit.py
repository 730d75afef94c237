"""The systemd unit, read from its files so that this needs no running systemd."""

import os
import re
import shlex
from pathlib import Path

from modelfs.checks import Check, failed
from modelfs.errors import ModelfsError

NAME = "modelfs.service"

_FOLDERS = ("etc/systemd/system", "run/systemd/system", "usr/lib/systemd/system")  # first wins
_OFF = ("", "no", "false", "off", "0", "default", "all")
_REINSTALL = "run `sudo modelfs install`"
# Each gives the service a mount namespace of its own.
_HIDING = re.compile(
    r"Protect(System|Home|KernelTunables|KernelModules|KernelLogs|ControlGroups|Proc)"
    r"|Private(Tmp|Devices|Mounts|Network|IPC|PIDs|Users)|(Network|IPC)NamespacePath"
    r"|(ReadWrite|ReadOnly|Inaccessible)(Paths|Directories)|(Exec|NoExec|Bind|BindReadOnly)Paths"
    r"|Root(Directory|Image)|Mount(APIVFS|Images)|Extension(Images|Directories)"
    r"|TemporaryFileSystem|DynamicUser|ProcSubset|LogNamespace"
)


def find(root: Path = Path("/")) -> Path | None:
    return next(filter(os.path.lexists, (root / folder / NAME for folder in _FOLDERS)), None)


def check(shipped: str, root: Path = Path("/")) -> Check:
    """`shipped` is the unit that this release installs."""
    if not (unit := find(root)):
        return Check("unit", "skipped", "it is not installed", f"for a service, {_REINSTALL}")
    if os.path.realpath(unit) == os.devnull:
        return Check("unit", "warning", "it is masked", "run `systemctl unmask modelfs`")
    try:
        files = {file: _settings(file.read_text(errors="replace")) for file in _files(unit, root)}
    except OSError as error:
        return Check("unit", "skipped", f"cannot read {error.filename}: {error.strerror}")
    last = {key: (value, file) for file, each in files.items() for key, value in each.items()}

    hiding = [
        f"{key} in {file}"
        for key, (value, file) in last.items()
        if _HIDING.fullmatch(key) and value.lower() not in _OFF
    ]
    if hiding:
        cause = f"the host cannot see the service's mount, because of {', '.join(hiding)}"
        remedy = "remove that, then run `systemctl daemon-reload` and `systemctl restart modelfs`"
        return failed("unit", ModelfsError(cause, remedy))
    if (program := _program(last.get("ExecStart", ("", unit))[0])) and not os.path.exists(program):
        return failed("unit", ModelfsError(f"it runs {program}, which is not there", _REINSTALL))
    if lacking := sorted(_settings(shipped).keys() - last.keys()):
        found = f"it lacks {', '.join(lacking)}, which this release's unit has"
        return Check("unit", "warning", found, _REINSTALL)
    if not any((root / _FOLDERS[0]).glob(f"*.wants/{NAME}")):
        remedy = "run `systemctl enable modelfs`"
        return Check("unit", "warning", "it does not start at boot", remedy)
    return Check("unit", "ok", "it is enabled, and no option hides the mount")


def _files(unit: Path, root: Path) -> list[Path]:
    """In the order in which systemd reads them."""
    drop_ins = {
        file.name: file
        for kind in ("service.d", f"{NAME}.d")
        for folder in reversed(_FOLDERS)
        for file in (root / folder / kind).glob("*.conf")
    }
    return [unit, *(drop_ins[name] for name in sorted(drop_ins))]


def _settings(text: str) -> dict[str, str]:
    text = re.sub(r"^[ \t]*[#;].*\n", "", text, flags=re.MULTILINE).replace("\\\n", " ")
    return dict(re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text, re.MULTILINE))


def _program(command: str) -> str | None:
    """None unless it is an absolute path."""
    try:
        program = next(shlex.shlex(command, posix=True, punctuation_chars=True), "")
    except ValueError:
        return None
    return program.replace("%%", "%") if program.startswith("/") else None
