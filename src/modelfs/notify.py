"""systemd's readiness and watchdog protocol."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.setblocking(False)
        sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_interval() -> float | None:
    """Seconds between pings, if systemd expects any."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 3e6 if microseconds else None
