"""The guest's systemd and its modelfs service, as an administrator handles them."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.readers import eventually

MOUNT = Path("/mnt/modelfs")
SETTINGS = Path("/etc/modelfs")
DROP_INS = Path("/etc/systemd/system/modelfs.service.d")
PATIENCE = 400  # seconds; an emulated CPU is slow


def sh(script: str, succeeds: bool = True) -> str:
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, cwd="/")
    assert (done.returncode == 0) == succeeds, f"{script}: {done.stdout}{done.stderr}"
    return done.stdout


def show(name: str, unit: str = "modelfs") -> str:
    return sh(f"systemctl show --value -p {name} {unit}").strip()


def status() -> dict:
    return json.loads(sh("modelfs status --json"))


def mounts() -> list[str]:
    """The source of each mount at the mount point. A new mount has a new one."""
    rows = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [source for source, point, *_ in rows if point == str(MOUNT)]


def abort_mount() -> None:
    subprocess.run(["umount", "-cf", MOUNT], capture_output=True)


def configure(more: str = "", limit: str = "1GiB") -> None:
    """No wait of a reader ends by a timeout, which would hide a hang."""
    waits = "".join(f'{kind}_timeout = "1h"\n' for kind in ("open", "read", "stall"))
    (SETTINGS / "config.toml").write_text(f'limit = "{limit}"\n{waits}{more}')


def start() -> None:
    """Whatever the last check left, have a daemon with good settings."""
    configure()
    sh("systemctl reset-failed; systemctl start modelfs")


def signal_daemon(number: int) -> None:
    """Send the signal, and wait for the daemon that systemd starts in its place."""
    old = show("MainPID")
    os.kill(int(old), number)
    eventually(lambda: show("MainPID") != old and show("SubState") == "running", PATIENCE)


def freeze() -> None:
    """Unlike SIGSTOP, this outlasts the SIGCONT that systemd sends after each signal."""
    group = Path(f"/sys/fs/cgroup{show('ControlGroup')}/frozen")
    group.mkdir()
    (group / "cgroup.procs").write_text(show("MainPID"))
    (group / "cgroup.freeze").write_text("1")
    eventually(lambda: "frozen 1" in (group / "cgroup.events").read_text())


@contextmanager
def drop_in(name: str, *settings: str) -> Iterator[None]:
    file = DROP_INS / f"{name}.conf"
    DROP_INS.mkdir(exist_ok=True)
    file.write_text("\n".join(["[Service]", *settings, ""]))
    sh("systemctl daemon-reload")
    try:
        yield
    finally:
        file.unlink()
        sh("systemctl daemon-reload")
