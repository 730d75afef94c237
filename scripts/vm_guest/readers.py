"""Programs that use the mount while something is done to the daemon."""

import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.vm_guest import machine
from scripts.vm_guest.machine import PATIENCE
from tests.support.faults import Fault, Stall
from tests.support.hub import Hub
from tests.support.readers import MIB, content, eventually, hashes, mapper, python, sha

READ = "import hashlib, sys; print(hashlib.sha256(open(sys.argv[1], 'rb').read()).hexdigest())"
LATER = "echo ready; read _; sha256sum < {}"
NAMES = ("read", "faulted", "mapped", "cwd", "bound")


def _cold_model(hub: Hub) -> tuple[Path, dict[str, str]]:
    repo = f"acme/cold-{secrets.token_hex(4)}"
    files = {f"{name}.bin": content(12 * MIB, (repo, name)) for name in NAMES}
    hub.commit(repo, files)
    return Path(f"/models/{repo}/main"), {name: sha(files[f"{name}.bin"]) for name in NAMES}


def _stall(hub: Hub, name: str) -> Fault:
    """The file's first range arrives, and the others stop short until the fault is cleared."""
    return hub.fault("cdn", Stall(100_000), path=f"{name}.bin", after=1)


def _await_hits(*stalls: Fault) -> None:
    eventually(lambda: all(stall.hits for stall in stalls), PATIENCE)
    time.sleep(3)  # for the readers to reach the bytes that do not come


def _shell(*command: object) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def undisturbed(hub: Hub) -> Iterator[None]:
    """Five readers must get the right bytes from the same mount, under a new daemon."""
    machine.start()
    before, daemon = machine.mounts(), machine.show("MainPID")
    folder, wanted = _cold_model(hub)
    stalls = [_stall(hub, name) for name in ("read", "faulted")]
    bind = f'mount --bind "$0" /srv; umount -l {machine.MOUNT}; {LATER.format("/srv/bound.bin")}'
    with (
        python(READ, folder / "read.bin") as read,
        mapper(folder / "faulted.bin", threads=2) as faulted,
        mapper(folder / "mapped.bin", threads=2, gated=True) as mapped,
        _shell("sh", "-ec", f'cd "$0"; {LATER.format("cwd.bin")}', folder) as cwd,
        _shell("unshare", "--mount", "--propagation=private", "sh", "-ec", bind, folder) as bound,
    ):
        for reader in (faulted, mapped, cwd, bound):
            assert reader.stdout.readline()
        _await_hits(*stalls)
        assert read.poll() is None and faulted.poll() is None
        yield
        hub.clear_faults()
        readers = zip(NAMES, (read, faulted, mapped, cwd, bound), strict=True)
        assert {name: hashes(reader)[0] for name, reader in readers} == wanted
    assert machine.mounts() == before and machine.show("MainPID") != daemon
    assert machine.show("NFileDescriptorStore") == "3"


@contextmanager
def released(hub: Hub) -> Iterator[None]:
    """A reader that waits for the Hub must get an error, and no mount may be left."""
    machine.start()
    folder, _ = _cold_model(hub)
    stall = _stall(hub, "read")
    with _shell("sh", "-c", 'exec sha256sum "$0" 2>&1', folder / "read.bin") as waiter:
        try:
            _await_hits(stall)
            assert waiter.poll() is None
            yield
            assert waiter.wait(PATIENCE) == 1
            eventually(lambda: not machine.mounts())
        finally:
            machine.abort_mount()
