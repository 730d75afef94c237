"""The blocking client through which commands find a daemon and ask it things."""

import os
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec

from modelfs import errors, mounts, names, targets
from modelfs.control import messages
from modelfs.errors import BadInput, ModelfsError, NoDaemon

SILENCE_TIMEOUT = 30
RESENDS = 5  # a request may be what kills the daemon


_PEER_CREDENTIALS = struct.Struct("iII")
_START = "start it with `systemctl start modelfs` or `modelfs mount MOUNTPOINT`"


@dataclass(frozen=True)
class Client:
    mount: mounts.MountInfo
    patience: float | None = None  # seconds of silence, if not the usual

    def call[T](
        self,
        request: messages.Request,
        answer: type[T],
        on_progress: Callable[[messages.Progress], None] | None = None,
        descriptors: Sequence[int] = (),
    ) -> T:
        """The daemon's answer. Its failures are raised here, as the same kind of error."""
        return cast(T, self._call(request, answer, on_progress, descriptors))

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

    def path_of(self, place: messages.Location, named: bool = False) -> Path:
        """`named`: end in a folder whose name is unique, has no dots and holds the model's."""
        if not place.rev:  # an engine
            parts = [place.repo]
        elif named:
            owner, _, name = place.repo.rpartition("/")
            parts = [names.MODELS, owner, f"{name}@{place.commit}".replace(".", "%2E")]
        else:
            parts = [names.MODELS, place.repo, names.encode(place.rev)]
        return self.folder().joinpath(*parts, place.file)

    def _call(
        self,
        request: messages.Request,
        answer: Any,
        on_progress: Callable[[messages.Progress], None] | None,
        descriptors: Sequence[int] = (),
    ) -> object:
        done = messages.Done[answer]
        decoder = msgspec.json.Decoder(messages.Progress | messages.Failed | done)
        for line in self._lines(request, descriptors):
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
        raise NoDaemon(
            f"the daemon of {self.mount.point} stopped before it answered",
            "see its log" if _is_repeatable(request) else "it may have done the work: look first",
        )

    def _lines(self, request: messages.Request, descriptors: Sequence[int]) -> Iterator[bytes]:
        """A restart closes the connection, and the socket keeps the next one for the new daemon."""
        line = _encode(request)
        for _ in range(1 + RESENDS * _is_repeatable(request)):
            yield from self._exchange(line, descriptors)

    def _exchange(self, request: bytes, descriptors: Sequence[int]) -> Iterator[bytes]:
        daemon, patience = f"the daemon of {self.mount.point}", self.patience or SILENCE_TIMEOUT
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(patience)
                connection.connect(f"\0{self.mount.source}")
                self._check_peer(connection)
                sent = socket.send_fds(connection, [request[:1]], descriptors) if descriptors else 0
                connection.sendall(request[sent:])
                with connection.makefile("rb") as lines:
                    yield from (line for line in lines if line.endswith(b"\n"))
        except ConnectionResetError, BrokenPipeError:
            return
        except ConnectionRefusedError:
            cause = f"{daemon} is not running, or is in another network namespace"
            raise NoDaemon(cause, _START) from None
        except TimeoutError:
            raise NoDaemon(f"{daemon} was silent for {patience} s", "see its log") from None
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
                f"{_START}, or unset the variable",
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
        raise NoDaemon("no modelfs daemon is running", _START)
    if len(daemons) > 1:
        points = ", ".join(sorted(str(mount.point) for mount in daemons.values()))
        raise BadInput(f"there are several mounts: {points}", "set MODELFS_MOUNT to one of them")
    return Client(daemons.popitem()[1])


def at(point: Path) -> Client | None:
    """The daemon that is mounted there now."""
    mount = mounts.mount_holding(point)
    return Client(mount) if mount and mount.fs_type == mounts.FS_TYPE else None


def _is_repeatable(request: messages.Request) -> bool:
    """A forced request would throw away what its first sending has done."""
    return isinstance(request, messages.Repeatable) and not getattr(request, "force", False)


def _encode(request: messages.Request) -> bytes:
    try:
        line = msgspec.json.encode(request) + b"\n"
    except UnicodeEncodeError:
        raise BadInput("an argument is not valid UTF-8") from None
    if len(line) > messages.MAX_REQUEST:
        raise BadInput("the arguments are too long", "use fewer, wider patterns")
    return line
