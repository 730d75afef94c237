"""The daemon as a process: what it refuses to start on, and what it outlives."""

import errno
import json
import os
import subprocess
from contextlib import suppress

import pytest

from modelfs.errors import BadInput, Busy
from tests import test_service
from tests.support import tampering
from tests.support.mount import MountError
from tests.support.readers import MIB, content, eventually, fails, sha
from tests.support.system import mount_count
from tests.test_service import AS_NOBODY, MODELFS

host = test_service.host

WEIGHTS = content(6 * MIB)


@pytest.fixture(autouse=True)
def commit(hub):
    hub.commit("acme/tiny", {"config.json": b"{}", "other.json": b"[]", "model.bin": WEIGHTS})


def works(fs):
    return (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"


def refused(fs, error, words):
    """Start a daemon that must not, without the clean-up that would unmount its rival."""
    done = fs.cli("mount", fs.path, "--cache-dir", fs.cache, check=False)
    assert "Traceback" not in done.stderr
    return done.returncode == error.exit_code and words in " ".join(done.stderr.split())


def state(folder):
    return {
        path: (path.stat().st_mode, path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.mark.parametrize("where", ["mnt", "mnt/cache", "link/cache"])
def test_a_cache_inside_the_mount_is_refused(mount, where):
    fs = mount(start=False)
    (fs.root / "link").symlink_to("mnt")
    fs.cache = fs.root / where
    assert refused(fs, BadInput, "inside the mount")
    assert not fs.mounted() and os.listdir(fs.path) == []


def test_a_cache_inside_another_daemons_mount_is_refused(mount):
    first, second = mount(), mount(start=False)
    second.cache = first.path / "engines"
    assert refused(second, BadInput, "inside the mount")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"thesis.tex": "years of work"}, "'thesis.tex'"),
        ({"FORMAT": "A4", "index.db": "theirs"}, "not modelfs's"),
        ({"FORMAT": "modelfs cache 999\n", "index.db": "from the future"}, "upgrade modelfs"),
    ],
    ids=["foreign", "lookalike", "newer"],
)
def test_a_folder_that_is_not_our_cache_is_refused_and_left_untouched(mount, files, words):
    fs = mount(start=False)
    fs.cache.mkdir(mode=0o755)
    for name, text in files.items():
        (fs.cache / name).write_text(text)
    before = state(fs.cache)
    assert refused(fs, BadInput, words)
    assert state(fs.cache) == before and not fs.mounted()


@pytest.mark.parametrize(
    ("shared", "words"), [("cache", "another modelfs daemon"), ("path", "already mounted")]
)
def test_a_second_daemon_is_refused_and_the_first_goes_on(mount, shared, words):
    first, second = mount(), mount(start=False)
    setattr(second, shared, getattr(first, shared))
    assert refused(second, Busy, words)
    assert mount_count(first.path) == 1 and works(first)


def test_a_mount_point_with_files_is_refused(mount):
    fs = mount(start=False)
    (fs.path / "notes").write_text("mine")
    with pytest.raises(MountError, match="not empty"):
        fs.start()
    assert (fs.path / "notes").read_text() == "mine"


def test_the_mount_of_a_killed_daemon_is_cleared(mount, hub):
    fs = mount()
    with (fs.model("acme/tiny") / "config.json").open("rb"):
        fs.kill()
        with fails(errno.ENOTCONN):
            os.statvfs(fs.path)
        fs.start()
    assert mount_count(fs.path) == 1 and works(fs)


def test_two_daemons_share_a_host(mount):
    first, second = mount(limit="50MiB"), mount(limit="60MiB")
    assert works(first) and second.json("ls") == []
    for fs, limit in ((first, 50), (second, 60)):
        status = fs.json("status")
        assert (status["pid"], status["limit"]) == (fs.pid, limit * MIB)
    assert first.stop() == 0
    assert works(second)


def test_systemd_hears_of_the_start_the_pulse_and_the_end(mount):
    fs = mount(env={"WATCHDOG_USEC": "300000"})
    eventually(lambda: fs.notifications.count("WATCHDOG=1") >= 5, 5)
    assert fs.stop() == 0
    eventually(lambda: "STOPPING=1" in fs.notifications, 5)
    assert fs.notifications.count("READY=1") == 1


def test_a_plain_user_mounts_through_fusermount_and_is_told_why_reads_are_served(host, hub):
    user = f"{AS_NOBODY} env HOME=/tmp/home HF_ENDPOINT={hub.url}"
    command = f"{user} {MODELFS} mount /tmp/home/mnt".split()
    with subprocess.Popen([*host.enter, *command], stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert "mounted at" in daemon.stderr.readline()
            weights = "/tmp/home/mnt/models/acme/tiny/main/model.bin"
            sums = host.run(f"{user} sha256sum {weights} {weights}")
            assert sums.split()[::2] == [sha(WEIGHTS)] * 2
            status = json.loads(host.run(f"{user} {MODELFS} status --json"))
            assert (status["read_path"], status["cache_dir"]) == (
                "served",
                "/tmp/home/.cache/modelfs",
            )
            assert status["served_reads"] > 0
            assert any(need in status["read_path_reason"] for need in ("CAP_SYS_ADMIN", "Linux"))
            daemon.terminate()
            assert daemon.wait(30) == 0
            assert "modelfs" not in host.run("findmnt -rno FSTYPE")
        finally:
            daemon.kill()
            host.run("umount -fc /tmp/home/mnt || true")


def open_and_close(path):
    os.close(os.open(path, os.O_RDONLY))


def miss_twice(folder):
    """The second miss makes the kernel forget the node that it got for the first."""
    for _ in range(2):
        with suppress(FileNotFoundError):
            folder.with_name("no-such-branch").stat()


def read_weights(folder):
    (folder / "model.bin").read_bytes()


# What raises, what reaches it, and whether the caller can tell.
FAULTS = {
    "lookup": ("tree.root:Tree.lookup", lambda f: f.with_name("other").stat(), True),
    "getattr": ("tree.root:Tree.settle", lambda f: f.with_name("other").stat(), True),
    "forget": ("kernel.nodes:Nodes.forget", miss_twice, False),
    "listing": ("tree.root:Tree.children", lambda f: os.listdir(f.parent), True),
    "readdir": ("kernel.operations:Operations._listed", os.listdir, True),
    "statfs": ("cache.budget:Budget.available", os.statvfs, True),
    "open": ("tree.files:Files.open", lambda f: open_and_close(f / "other.json"), True),
    "release": ("kernel.handles:Handles.remove", lambda f: open_and_close(f / "other.json"), False),
    "shortcut open": (
        "kernel.handles:Handles.add",
        lambda f: open_and_close(f / "config.json"),
        True,
    ),
    "shortcut release": (
        "kernel.handles:Handles.remove",
        lambda f: open_and_close(f / "config.json"),
        False,
    ),
    "read in the relay": ("kernel.handles:Handles.ready", read_weights, True),
    "read that waits": ("kernel.handles:Handles.wait", read_weights, True),
    "read's reply": ("kernel.reads:Reads._send", read_weights, True),
}


@pytest.mark.parametrize("place", FAULTS)
def test_an_exception_is_logged_and_the_mount_goes_on(mount, tmp_path, place):
    target, reach, is_seen = FAULTS[place]
    trigger = tmp_path / "trigger"
    fs = mount(command_prefix=tampering.raising(target, trigger), tracebacks=True)
    folder = fs.model("acme/tiny")
    fs.cli("prefetch", folder / "config.json")
    folder.stat()

    trigger.touch()
    if is_seen:
        with fails(errno.EIO):
            reach(folder)
    else:
        reach(folder)
    eventually(lambda: "ZeroDivisionError: injected" in fs.log(), 5)
    trigger.unlink()

    assert works(fs) and (folder / "model.bin").read_bytes() == WEIGHTS
    assert sorted(os.listdir(folder)) == ["config.json", "model.bin", "other.json"]
    assert fs.stop() == 0
