"""What makes up a mount and can outlive its daemon: the FUSE device, the journal and the control
socket. systemd keeps them in its descriptor store, and hands them to the next daemon."""

import logging
import os
import secrets
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from modelfs import mounts, notify
from modelfs.journal import Journal
from modelfs.kernel import device, wire

log = logging.getLogger(__name__)

_STORED = ("journal", "control", "fuse")


class Facts(msgspec.Struct):
    asked: bytes  # the mount point as it was given
    point: bytes
    source: str  # the control socket's name
    number: str  # major:minor
    stack_depth: int  # that was asked for; 0 if passthrough was off
    passthrough: bool  # whether the kernel agreed
    mounted: float


@dataclass(frozen=True)
class Connection:
    device: int
    control: socket.socket
    journal: Journal
    facts: Facts

    @property
    def point(self) -> Path:
        return Path(os.fsdecode(self.facts.point))

    def end(self) -> None:
        """Unmount, which fails every call that waits."""
        if (top := mounts.mount_holding(self.point)) and top.source == self.facts.source:
            device.unmount(self.point)
        _unstore()


def inherit(asked: Path) -> Connection | None:
    """The last daemon's mount, if it is alive and the one wanted. Nothing answers it yet, so
    even a `stat` of it would never return."""
    stored = notify.take_stored()
    if stored.keys() >= set(_STORED) and Journal.is_readable(stored["journal"]):
        journal = Journal(stored["journal"])
        facts = journal.notes("mount", Facts).read()[0]
        control = socket.socket(fileno=stored["control"])
        connection = Connection(stored["fuse"], control, journal, facts)
        os.set_blocking(connection.device, True)
        if facts.asked == bytes(asked.absolute()) and _is_mounted(connection):
            return connection
        connection.end()
        control.detach()
    if stored:
        log.warning("the last daemon's mount cannot be taken over")
        _unstore()
    for descriptor in stored.values():
        os.close(descriptor)
    return None


def mount(asked: Path, point: Path, journal: Journal, stack_depth: int) -> Connection:
    """The socket's abstract address is random and bound before the mount names it, so nobody
    can take it."""
    source = f"modelfs:{secrets.token_hex(6)}"
    control = socket.socket(socket.AF_UNIX)
    control.bind(f"\0{source}")
    control.listen(1024)
    fuse = device.mount(point, source)
    try:
        number = next(mount.device for mount in mounts.all_mounts() if mount.source == source)
        agreed = wire.handshake(os.read(fuse, 1 << 17), stack_depth)
        os.write(fuse, agreed.reply)
    except BaseException:
        device.unmount(point)
        raise
    device.raise_read_ahead(number)
    places = bytes(asked.absolute()), bytes(point)
    facts = Facts(*places, source, number, stack_depth, agreed.passthrough, time.time())
    journal.notes("mount", Facts).put(0, facts)
    for name, descriptor in zip(_STORED, (journal.descriptor, control.fileno(), fuse), strict=True):
        notify.store(name, descriptor)
    return Connection(fuse, control, journal, facts)


def _is_mounted(connection: Connection) -> bool:
    top = mounts.mount_holding(connection.point)
    ours = top is not None and top.source == connection.facts.source
    return ours and not device.is_aborted(connection.device)


def _unstore() -> None:
    for name in _STORED:
        notify.unstore(name)
