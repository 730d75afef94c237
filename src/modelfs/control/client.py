"""The blocking client through which commands find a daemon and ask it things."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from modelfs import errors, mounts, targets
from modelfs.control import messages
from modelfs.errors import BadInput, ModelfsError, NoDaemon

SILENCE_TIMEOUT = 30

T = TypeVar("T")

_PEER_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class Client:
    mount: mounts.MountInfo

    def call(
        self,
        request: messages.Request,
        answer: type[T],
        on_progress: Callable[[messages.Progress], None] | None = None,
    ) -> T:
        """The daemon's answer. Its failures are raised here, as the same kind of error."""
        return cast(T, self._call(request, answer, on_progress))

    def prefetch(
        self, request: messages.Prefetch, on_progress: Callable[[messages.Progress], None]
    ) -> messages.Fetched | messages.Choice:
        answer = messages.Fetched | messages.Choice
        return cast(messages.Fetched | messages.Choice, self._call(request, answer, on_progress))

    def tell(self, request: messages.Request) -> None:
        """Send, and wait for nothing. Raises if the daemon cannot take it at once."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(f"\0{self.mount.source}")
            self._check_peer(connection)
            connection.sendall(_encode(request))

    def folder(self) -> Path:
        """Where this process sees the whole filesystem."""
        if self.mount.root != "/":
            raise BadInput(f"only a part of the filesystem is mounted here, at {self.mount.point}")
        return self.mount.point

    def _call(
        self,
        request: messages.Request,
        answer: Any,
        on_progress: Callable[[messages.Progress], None] | None,
    ) -> object:
        done = messages.Done[answer]
        decoder = msgspec.json.Decoder(messages.Progress | messages.Failed | done)
        for line in self._exchange(_encode(request)):
            try:
                event = decoder.decode(line)
            except msgspec.DecodeError as error:
                raise ModelfsError(
                    f"the daemon's answer is not understood ({error})",
                    "restart it if modelfs was upgraded",
                ) from None
            if isinstance(event, messages.Failed):
                raise errors.by_name(event.kind)(event.cause, event.remedy)
            if isinstance(event, messages.Done):
                return event.result
            if on_progress:
                on_progress(event)
        raise NoDaemon(f"the daemon of {self.mount.point} stopped before it answered")

    def _exchange(self, request: bytes) -> Iterator[bytes]:
        daemon = f"the daemon of {self.mount.point}"
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(SILENCE_TIMEOUT)
                connection.connect(f"\0{self.mount.source}")
                self._check_peer(connection)
                connection.sendall(request)
                with connection.makefile("rb") as lines:
                    yield from (line for line in lines if line.endswith(b"\n"))
        except ConnectionRefusedError:
            raise NoDaemon(
                f"{daemon} is not running, or is in another network namespace",
                "start it again with `systemctl start modelfs` or `modelfs mount`",
            ) from None
        except TimeoutError:
            raise NoDaemon(f"{daemon} was silent for {SILENCE_TIMEOUT} s", "see its log") from None
        except OSError as error:
            raise NoDaemon(f"cannot talk to {daemon}: {error.strerror or error}") from None

    def _check_peer(self, connection: socket.socket) -> None:
        """Anybody can take an abstract address that a dead daemon has left."""
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        _, uid, _ = _PEER_CREDENTIALS.unpack(raw)
        if uid != self.mount.owner:
            raise NoDaemon(
                f"the socket of {self.mount.point} is held by user {uid}, "
                f"and the mount belongs to user {self.mount.owner}",
                "mount it again",
            )


def find(holding: mounts.MountInfo | None = None) -> Client:
    """The daemon of MODELFS_MOUNT, else of the mount that a target is in, else the only one."""
    if named := os.environ.get("MODELFS_MOUNT"):
        if not (place := targets.in_mount(named)) or not place.mount:
            raise NoDaemon(
                f"MODELFS_MOUNT is {named}, which is not a modelfs mount",
                "start the daemon, or unset the variable",
            )
        if holding and holding.device != place.mount.device:
            raise BadInput(
                f"the target is in {holding.point}, and MODELFS_MOUNT is {named}",
                "unset the variable, or name the model as owner/name",
            )
        holding = place.mount
    whole = mounts.modelfs_mounts()
    if holding:
        same = (mount for mount in (holding, *whole) if mount.device == holding.device)
        return Client(next((mount for mount in same if mount.root == "/"), holding))

    daemons = {mount.device: mount for mount in reversed(whole)}
    if not daemons:
        raise NoDaemon(
            "nothing is mounted", "run `modelfs mount MOUNTPOINT`, or `systemctl start modelfs`"
        )
    if len(daemons) > 1:
        points = ", ".join(sorted(str(mount.point) for mount in daemons.values()))
        raise BadInput(f"there are several mounts: {points}", "set MODELFS_MOUNT to one of them")
    return Client(*daemons.values())


def _encode(request: messages.Request) -> bytes:
    try:
        line = msgspec.json.encode(request) + b"\n"
    except UnicodeEncodeError:
        raise BadInput("an argument is not valid UTF-8") from None
    if len(line) > messages.MAX_REQUEST:
        raise BadInput("the arguments are too long", "use fewer, wider patterns")
    return line
