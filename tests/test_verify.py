"""`modelfs verify`."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelfs.cache.mapped import is_open_elsewhere
from tests.support import disks, tampering
from tests.support.readers import MIB, content, eventually, fails, settled
from tests.support.recipes import add, builds, recipe

WEIGHTS = content(12 * MIB + 5)


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", {"config.json": b"tiny", "model.safetensors": WEIGHTS})


def spoil(fs, pattern):
    with next((fs.cache / "blobs").glob(pattern)).open("r+b") as file:
        file.write(b"!")


def test_every_kind_of_file_is_checked_and_repaired(mount, hub):
    fs = mount(config=recipe("upper"))
    engine = add(fs, "upper")
    for target in ("acme/tiny", engine):
        fs.cli("pin", target)
    assert fs.cli("verify").stdout.startswith("checked 4 files (12.")
    spoil(fs, "sha256-*")
    spoil(fs, "built-*-4")
    next((fs.cache / "blobs").glob("git-*")).unlink()
    (fs.cache / "index.db").write_bytes(b"garbage")
    found = fs.json("verify", "--repair")
    assert {(os.path.basename(*b["paths"]), b["fault"], b["repaired"]) for b in found["bad"]} == {
        ("model.safetensors", "corrupt", True),
        ("engine", "corrupt", True),
        ("config.json", "missing", True),
    }
    hub.stop()
    fs.restart()
    assert (fs.model("acme/tiny") / "model.safetensors").read_bytes() == WEIGHTS
    assert ((engine / "engine").read_bytes(), builds(fs)) == (b"TINY", 2)
    assert fs.json("verify")["bad"] == []
    assert fs.json("ls")[0]["pinned"] and fs.json("engine", "ls")[0]["pinned"]


@pytest.mark.parametrize("passthrough", [True, False])
@pytest.mark.parametrize("keep_open", [True, False])
def test_a_bad_file_is_never_served_again(mount, passthrough, keep_open):
    fs = mount(passthrough=passthrough)
    path = fs.model("acme/tiny") / "model.safetensors"
    fs.cli("prefetch", path)
    spoil(fs, "sha256-*")
    with path.open("rb", buffering=0) as old:
        assert old.read(1) == b"!"
        if not keep_open:
            old.close()
            settled(fs)
        done = fs.cli("verify", check=False)
        assert done.returncode == 7 and "model.safetensors: corrupt, dropped" in done.stdout
        assert (f"(pid {os.getpid()}) has the bad copy open" in done.stdout) == keep_open
        if keep_open and not passthrough:
            with fails(errno.EIO):
                os.pread(old.fileno(), 1, 10 * MIB)
        assert path.read_bytes() == WEIGHTS
    assert path.read_bytes() == WEIGHTS
    fs.cli("verify")


def test_a_repair_that_failed_can_be_run_again(mount, hub):
    fs = mount(config='open_timeout = "0.3s"')
    fs.cli("pin", "acme/tiny")
    spoil(fs, "git-*")
    hub.stop()
    done = fs.cli("verify", "--repair", check=False)
    assert done.returncode == 7 and "not repaired" in done.stdout
    hub.start()
    assert [bad["repaired"] for bad in fs.json("verify", "--repair")["bad"]] == [True]
    assert len(os.listdir(fs.cache / "blobs")) == 2


def test_a_bad_file_that_cannot_be_deleted_is_not_served(mount):
    fs = mount(start=False)
    with disks.disk(fs.cache, "tmpfs", 64), fs:
        fs.cli("prefetch", "acme/tiny")
        fs.stop()
        spoil(fs, "git-*")
        disks.remount(fs.cache, "ro")
        fs.start()
        assert fs.cli("verify", check=False).returncode == 7
        with fails(errno.EIO):
            (fs.model("acme/tiny") / "config.json").read_bytes()
        disks.remount(fs.cache, "rw")
        fs.restart()
        assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"tiny"


def test_it_goes_on_with_the_next_daemon(mount):
    fs = mount(kept=True, start=False)
    trigger = fs.root / "trigger"
    fs.command_prefix = tampering.killed("cache.hashing:Work.matches", "before", trigger)
    fs.start().cli("prefetch", "acme/tiny")
    trigger.touch()
    with ThreadPoolExecutor() as pool:
        verifying = pool.submit(fs.json, "verify")
        assert fs.process.wait(30) == -9
        fs.start()
        assert verifying.result()["files"] and not verifying.result()["bad"]


def test_a_node_that_the_kernel_forgets_is_closed_before_its_id_is_used_again(mount):
    fs = mount(command_prefix=tampering.replaced("kernel.shortcut._RELEASE_DELAY", 3600))
    path = fs.model("acme/tiny") / "model.safetensors"
    fs.cli("prefetch", path)
    [copy] = fs.cache.glob("blobs/sha256-*")
    assert path.read_bytes() == WEIGHTS
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # for an open during our lease

    def is_closed():
        Path("/proc/sys/vm/drop_caches").write_text("2")
        return not is_open_elsewhere(copy)

    eventually(is_closed, 10)
