"""Adding mounts to a cluster file."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from modelfs.cluster import binds, description, document, files, shell
from modelfs.cluster.nodes import Direct
from modelfs.errors import BadInput, ModelfsError
from modelfs.values import at

_WRITE_SECONDS = 60


def add_mounts(file: Path, entries: Sequence[str]) -> list[str]:
    """The entries that were new. They are written as given, with their variables."""
    given = {binds.parse(entry): entry.strip() for entry in entries}
    with _locked(file):
        content, text = description.read(file)
        cluster = description.parse(text, str(file))
        if not cluster.settings.names():
            raise BadInput(f"{file} is a list of hosts", "make it YAML, with them under `hosts:`")
        known = cluster.mounts()
        new = [given[bind] for bind in binds.distinct([*known, *given]) if bind not in known]
        if new:
            with at(cluster.name):
                changed = document.append(text, "mounts", new)
            byte_order_mark = content.removesuffix(text.encode())
            _replace(file, byte_order_mark + changed.encode())
    return new


def _replace(file: Path, content: bytes) -> None:
    here = Direct({"here": shell.HERE})
    (result,) = files.write(here, str(file.absolute()), content, 0o600, _WRITE_SECONDS).values()
    if isinstance(result, ModelfsError):
        raise ModelfsError(f"cannot change {file}: {result.cause}")


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Whoever held the lock may have replaced the file, and then the new one must be locked."""
    while True:
        try:
            stream = file.open("r+b", buffering=0)
        except OSError as error:
            raise BadInput(f"cannot change {file}: {error.strerror}") from None
        with stream:
            with suppress(OSError):  # Lustre can be mounted with no locks
                fcntl.flock(stream, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(stream.fileno()), file.stat()):
                yield
                return
