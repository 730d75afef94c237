"""systemd's end of the notify socket, with its descriptor store. scripts/vm tries the real one."""

import fcntl
import os
import select
import socket
import tempfile
import threading
from contextlib import suppress


class Supervisor:
    """With `keeps`, it is a unit with FileDescriptorStoreMax."""

    def __init__(self, keeps: bool):
        self.keeps = keeps
        self.messages: list[str] = []
        self.stored: list[tuple[str, int]] = []
        self.ready = threading.Event()
        self._folder = tempfile.TemporaryDirectory(prefix="notify-")
        self.address = os.path.join(self._folder.name, "socket")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.address)
        os.chmod(self._folder.name, 0o711)  # the daemon may be another user
        os.chmod(self.address, 0o666)
        self._lock = threading.Lock()
        self._closed = False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def launch(self) -> tuple[list[str], list[int]]:
        """A prefix for the daemon's command, and the descriptors that it must inherit."""
        self._receive()
        self.ready.clear()
        self._drop(lambda _, descriptor: _has_hung_up(descriptor))
        if not self.stored:
            return [], []
        names, descriptors = zip(*self.stored, strict=True)
        moves = " ".join(f"{to}<&{it} {it}<&-" for to, it in enumerate(descriptors, 3))
        variables = f"LISTEN_PID=$$ LISTEN_FDS={len(names)} LISTEN_FDNAMES={':'.join(names)}"
        return ["bash", "-c", f'{variables} exec "$@" {moves}', "-"], list(descriptors)

    def close(self) -> None:
        """The service has stopped for good."""
        self._closed = True
        self._socket.sendto(b"", self.address)
        self._listener.join()
        self._receive()
        self._drop(lambda *_: True)
        self._socket.close()
        self._folder.cleanup()

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while not self._closed:
            poll.poll()
            self._receive()

    def _receive(self) -> None:
        with self._lock, suppress(BlockingIOError):
            while True:
                data, rights, _, _ = self._socket.recvmsg(4096, 256, socket.MSG_DONTWAIT)
                lines = data.decode().splitlines()
                fields = dict(line.split("=", 1) for line in lines)
                for descriptor in (
                    each for *_, raw in rights for each in memoryview(raw).cast("i")
                ):
                    if self.keeps and fields.get("FDSTORE") == "1":
                        kept = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 100)
                        self.stored.append((fields["FDNAME"], kept))
                    os.close(descriptor)
                if fields.get("FDSTOREREMOVE") == "1":
                    self._drop(lambda name, _, wanted=fields["FDNAME"]: name == wanted)
                self.messages += lines
                if fields.get("READY") == "1":
                    self.ready.set()

    def _drop(self, chosen) -> None:
        for name, descriptor in list(self.stored):
            if chosen(name, descriptor):
                self.stored.remove((name, descriptor))
                os.close(descriptor)


def _has_hung_up(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, 0)
    return bool(poll.poll(0))
