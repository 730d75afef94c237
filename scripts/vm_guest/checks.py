"""What must hold under real systemd, in the order of running. Each check but the first starts
the service itself, so any of them can be run alone."""

import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from scripts.vm_guest import machine
from scripts.vm_guest.machine import MOUNT, PATIENCE, SETTINGS, configure, drop_in, sh, show
from scripts.vm_guest.readers import released, undisturbed
from tests.support.hub import Hub
from tests.support.readers import MIB, as_user, content, eventually, sha
from tests.support.recipes import recipe

ALL: dict[str, Callable[[Hub], None]] = {}

NOBODY = " ".join(as_user())
WEIGHTS = content(12 * MIB)
TINY = Path("/models/acme/tiny/main")
BEFORE_REBOOT = Path("/root/before-reboot.json")


def check(function: Callable[[Hub], None]) -> Callable[[Hub], None]:
    ALL[function.__name__] = function
    return function


def fill(hub: Hub) -> None:
    hub.commit("acme/tiny", {"config.json": b"abc", "model.bin": WEIGHTS})


def assert_readable() -> None:
    assert sh(f"{NOBODY} sha256sum {TINY}/model.bin").split()[0] == sha(WEIGHTS)


def grant(hub: Hub, token: str) -> str:
    """Store a token that alone opens a new private file, and give that file's path."""
    hub.granted = {token}
    hub.commit(f"acme/{token}", {"config.json": b"secret"}, private=True)
    sh(f"umask 077; echo {token} > {SETTINGS}/token")
    return f"/models/acme/{token}/main/config.json"


@check
def install(hub: Hub) -> None:
    sh("modelfs install --no-start")
    (SETTINGS / "environment").write_text(f"HF_ENDPOINT={hub.url}\n")
    assert show("UnitFileState") == "enabled" and show("ActiveState") == "inactive"


@check
def start(hub: Hub) -> None:
    configure()
    sh("modelfs install")
    assert show("SubState") == "running" and show("NFileDescriptorStore") == "3"
    assert sh(f"ps -o user= -p {show('MainPID')}") == "modelfs\n" and len(machine.mounts()) == 1


@check
def read_as_another_user(hub: Hub) -> None:
    machine.start()
    assert_readable()


@check
def read_ahead(hub: Hub) -> None:
    machine.start()
    assert sh(f"cat /sys/class/bdi/$(mountpoint -d {MOUNT})/read_ahead_kb") == "2048\n"


@check
def token_credential(hub: Hub) -> None:
    secret = grant(hub, "hf_first")
    sh("systemctl restart modelfs")
    assert sh(f"cat {secret}") == sh(f"runuser -u nobody -G modelfs -g nogroup cat {secret}")
    assert sh(f"cat {secret}") == "secret"
    sh(f"{NOBODY} cat {secret}", succeeds=False)


@check
def build(hub: Hub) -> None:
    machine.start()
    configure(recipe("upper"))
    sh("systemctl reload modelfs")
    assert sh(f'{NOBODY} cat "$(modelfs engine add upper acme/tiny)/engine"') == "ABC"


@check
def restart(hub: Hub) -> None:
    with undisturbed(hub):
        sh("systemctl restart modelfs")


@check
def kill(hub: Hub) -> None:
    with undisturbed(hub):
        machine.signal_daemon(signal.SIGKILL)


@check
def watchdog(hub: Hub) -> None:
    with drop_in("watchdog", "WatchdogSec=20"):
        sh("systemctl restart modelfs")
        with undisturbed(hub):
            machine.signal_daemon(signal.SIGSTOP)
    assert "Watchdog timeout" in sh("journalctl -b -u modelfs")


@check
def upgrade(hub: Hub) -> None:
    with undisturbed(hub):
        sh("/opt/modelfs/bin/pip install --no-index --no-deps --force-reinstall /root/wheel/*.whl")
        sh("systemctl daemon-reexec; modelfs install; systemctl restart modelfs")


@check
def reload(hub: Hub) -> None:
    machine.start()
    daemon, secret = show("MainPID"), grant(hub, "hf_second")
    configure(recipe("new", 'echo new > "$2/engine"'), limit="900MiB")
    sh("systemctl reload modelfs")
    assert machine.status()["limit"] == 900 * MIB and sh(f"cat {secret}") == "secret"
    assert sh("cat /engines/by-name/new/acme/tiny/main/engine") == "new\n"
    assert show("MainPID") == daemon


@check
def reload_with_a_bad_config(hub: Hub) -> None:
    machine.start()
    daemon, limit = show("MainPID"), machine.status()["limit"]
    configure("limt = 1", limit="800MiB")
    sh("systemctl reload modelfs", succeeds=False)
    assert machine.status()["limit"] == limit and show("MainPID") == daemon


@check
def restart_with_a_bad_config(hub: Hub) -> None:
    with undisturbed(hub):
        limit = machine.status()["limit"]
        configure("limt = 1", limit="800MiB")
        sh("systemctl restart modelfs")
    assert machine.status()["limit"] == limit


def start_dependent(*settings: str) -> str:
    """A service that keeps a model's file open, and its process id."""
    options = " ".join(f"-p {setting}" for setting in (*settings, "Type=exec"))
    script = f"cd {TINY}; exec sleep infinity < model.bin"
    sh(f"systemd-run --collect -u dependent {options} sh -ec '{script}'")
    pid = show("MainPID", "dependent")
    eventually(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n", PATIENCE)
    return pid


@check
def dependent_unit(hub: Hub) -> None:
    machine.start()
    pid = start_dependent("Wants=modelfs.service", "After=modelfs.service", "PrivateTmp=yes")
    try:
        sh("systemctl restart modelfs")
        assert show("MainPID", "dependent") == pid
        assert sh(f"sha256sum /proc/{pid}/fd/0").split()[0] == sha(WEIGHTS)
    finally:
        sh("systemctl stop dependent")


@check
def stop(hub: Hub) -> None:
    with released(hub):
        sh("systemctl stop modelfs")
        assert show("Result") == "success" and not machine.mounts()
    assert show("NFileDescriptorStore") == "0"


@check
def stop_while_frozen(hub: Hub) -> None:
    with drop_in("stop", "TimeoutStopSec=15"), released(hub):
        machine.freeze()
        sh("systemctl stop modelfs")
        assert show("Result") == "timeout" and not machine.mounts()
    assert show("NFileDescriptorStore") == "0"


def cannot_start(hub: Hub, command: str) -> None:
    with released(hub), drop_in("broken", "ExecStart=", f"ExecStart={command}"):
        os.kill(int(show("MainPID")), signal.SIGKILL)
        eventually(lambda: not machine.mounts(), 120)
    machine.start()
    assert_readable()


@check
def start_fails_at_once(hub: Hub) -> None:
    cannot_start(hub, "/nonexistent")


@check
def start_fails_slowly(hub: Hub) -> None:
    """Too slowly for systemd's limit on the rate of starts."""
    cannot_start(hub, "/bin/sh -c 'sleep 11; exit 1'")


@check
def start_is_refused(hub: Hub) -> None:
    cannot_start(hub, "/bin/sh -c 'exit 2'")


@check
def reboot(hub: Hub) -> None:
    """The second half runs at the next boot, when the daemon's Hub is gone."""
    if not BEFORE_REBOOT.exists():
        machine.start()
        assert_readable()
        start_dependent()
        BEFORE_REBOOT.write_text(json.dumps(time.time()))
        sh("systemctl reboot")
        signal.pause()
    since = json.loads(BEFORE_REBOOT.read_text())
    log = sh(f"journalctl -b -1 --since @{since:.0f} -o short-unix")
    assert f"unmounted {MOUNT}" in log and "modelfs.service: Deactivated successfully" in log, log
    assert "timed out" not in log and "Failed unmounting" not in log, log
    assert float(log.splitlines()[-1].split()[0]) - since < 60, log
    assert show("SubState") == "running"
    assert_readable()


@check
def uninstall(hub: Hub) -> None:
    machine.start()
    assert_readable()
    start_dependent()
    sh("modelfs install --uninstall")
    assert show("LoadState") == "not-found" and not machine.mounts()
    assert not any(map(os.path.lexists, (MOUNT, "/models", "/engines")))
    sh("getent passwd modelfs", succeeds=False)
    assert sh("stat -c %U /var/cache/modelfs") == "root\n"
