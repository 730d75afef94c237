"""systemd's service protocol: readiness, the watchdog and the descriptor store."""

import array
import os
import signal
import socket
from contextlib import suppress

RESTART = signal.SIGUSR2  # the unit's RestartKillSignal
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, RESTART)

_FIRST_DESCRIPTOR = 3


def is_supervised() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(message: str, descriptor: int | None = None) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    passed = [] if descriptor is None else [array.array("i", [descriptor])]
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in passed]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.settimeout(0 if message == "WATCHDOG=1" else 5)
        sender.connect("\0" + address[1:] if address[0] == "@" else address)
        sender.sendmsg([message.encode()], rights)


def watchdog_interval() -> float | None:
    """Seconds between pings, if systemd expects any."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 3e6 if microseconds else None


def store(name: str, descriptor: int) -> None:
    notify(f"FDSTORE=1\nFDNAME={name}", descriptor)


def unstore(name: str) -> None:
    notify(f"FDSTOREREMOVE=1\nFDNAME={name}")


def take_stored() -> dict[str, int]:
    """The descriptors that the last daemon stored, by name. No child inherits them."""
    pid, names = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDNAMES", "")
    if not os.environ.pop("LISTEN_FDS", "") or pid != str(os.getpid()):
        return {}
    stored = {}
    for descriptor, name in enumerate(names.split(":"), _FIRST_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
        stored[name] = descriptor
    return stored
