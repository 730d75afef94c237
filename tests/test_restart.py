"""A mount that systemd keeps: a reader sees a pause, and nothing else."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from modelfs import processes
from modelfs.cache import open_cache
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.journal import Journal
from modelfs.kernel import wire
from tests.support import kept, tampering
from tests.support.hub import Flip, Hang
from tests.support.readers import (
    MIB,
    content,
    eventually,
    fails,
    hashes,
    mapper,
    python,
    run,
    settled,
    sha,
)
from tests.support.recipes import add, builds, recipe
from tests.support.system import mount_count

WEIGHTS = content(48 * MIB)
FILES = {"config.json": b"{}", "sub/note.txt": b"note", "model.bin": WEIGHTS}
PATIENT = 'open_timeout = "1h"\nread_timeout = "1h"\nstall_timeout = "1h"\n'
ENDINGS = {"kill": signal.SIGKILL, "watchdog": signal.SIGABRT, "restart": signal.SIGUSR2}
NO_CORE = ["prlimit", "--core=0"]
READ = "import hashlib, sys; print(hashlib.sha256(open(sys.argv[1], 'rb').read()).hexdigest())"


@pytest.fixture(autouse=True)
def commit(hub):
    hub.commit("acme/tiny", FILES)


def weights(fs):
    return fs.model("acme/tiny") / "model.bin"


@contextmanager
def own_disk(fs):
    fs.cache.mkdir()
    assert run("mount", "-t", "tmpfs", "-o", "size=200m", "cache", fs.cache).returncode == 0
    try:
        yield
    finally:
        fs.stop()
        run("umount", "-l", fs.cache)


def is_at_rest(fs):
    status = fs.json("status")
    return status["open_files"] == status["reserved"] == 0


@pytest.mark.parametrize("passthrough", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_what_is_open_goes_on_working(mount, ending, passthrough):
    fs = mount(kept=True, passthrough=passthrough, command_prefix=NO_CORE)
    folder, bound = fs.model("acme/tiny"), fs.root / "bound"
    bound.mkdir()
    inside = f'mount --bind "$0" {bound}; cd {bound}/sub; echo; read _; cat note.txt ../config.json'
    with ExitStack() as stack:
        cold = stack.enter_context(weights(fs).open("rb"))
        head = cold.read(100)
        warm = stack.enter_context((folder / "config.json").open("rb"))
        listing = stack.enter_context(os.scandir(folder))
        mapped = stack.enter_context(mapper(weights(fs), gated=True))
        container = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--mount", "--propagation=private", "sh", "-ec", inside, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        mapped.stdout.readline(), container.stdout.readline()

        for _ in range(2):
            fs.replace(ENDINGS[ending])

        assert hashes(mapped) == [sha(WEIGHTS)]
        assert sha(head + cold.read()) == sha(WEIGHTS) and warm.read() == b"{}"
        assert sorted(entry.name for entry in listing) == ["config.json", "model.bin", "sub"]
        assert container.communicate(b"\n")[0] == b"note{}"
    eventually(lambda: is_at_rest(fs))
    assert mount_count(fs.path) == 1 and len(fs.supervisor.stored) == 3


@pytest.mark.parametrize("ending", ["kill", "restart"])
@pytest.mark.parametrize("waits_for", ["info", "resolve", "cdn"])
def test_requests_in_flight_are_answered(mount, hub, waits_for, ending):
    fs = mount(kept=True, config=PATIENT)
    hang = hub.fault(waits_for, Hang())
    with python(READ, weights(fs)) as first, mapper(weights(fs)) as second:
        eventually(lambda: hang.hits)
        for _ in range(2):
            fs.replace(ENDINGS[ending])
        hang.clear()
        assert hashes(first) == hashes(second) == [sha(WEIGHTS)]
    eventually(lambda: is_at_rest(fs))


def test_a_waiter_can_be_killed_after_a_restart(mount, hub):
    fs = mount(kept=True, config=PATIENT)
    hang = hub.fault("cdn", Hang())
    with mapper(weights(fs)) as child:
        eventually(lambda: hang.hits)
        fs.replace()
        child.kill()
        assert child.wait(10) == -signal.SIGKILL
    eventually(lambda: is_at_rest(fs))


STEPS = [
    ("kernel.relay:Relay._handle", "before"),
    ("kernel.relay:Relay._handle", "after"),
    ("kernel.passthrough:Passthrough.open", "after"),
    ("kernel.handles:Handles.add", "after"),
    ("kernel.handles:Handles.grant", "after"),
    ("kernel.relay:Relay._answer_open", "after"),
    ("kernel.handles:Handles.withdraw", "before"),
    ("kernel.handles:Handles.withdraw", "after"),
    ("kernel.passthrough:Passthrough.close", "after"),
]


@pytest.mark.parametrize(("step", "when"), STEPS)
def test_a_crash_at_any_step_of_an_open_leaks_no_hold_and_no_space(mount, tmp_path, step, when):
    trigger = tmp_path / "trigger"
    fs = mount(kept=True, command_prefix=tampering.killed(step, when, trigger), start=False)
    with own_disk(fs):
        fs.start().cli("prefetch", weights(fs))
        weights(fs).stat()
        trigger.touch()
        with python(READ, weights(fs)) as child:
            assert fs.process.wait(20) == -signal.SIGKILL
            fs.start()
            assert hashes(child) == [sha(WEIGHTS)]
        eventually(lambda: is_at_rest(fs))
        fs.cli("rm", "acme/tiny")
        eventually(lambda: shutil.disk_usage(fs.cache).used < 4 * MIB, 5)


def test_open_and_mapped_files_stay_safe_from_eviction(mount, hub):
    other = {"model.bin": content(48 * MIB, "other")}
    hub.commit("acme/other", other)
    fs = mount(kept=True, limit="80MiB")
    fs.cli("prefetch", weights(fs))
    for holder in (lambda: weights(fs).open("rb"), lambda: mapper(weights(fs), gated=True)):
        with holder() as held:
            if hasattr(held, "stdout"):
                held.stdout.readline()
                settled(fs)
            fs.limit = "20MiB"
            fs.replace()
            fs.limit = "80MiB"
            fs.replace()
            with fails(errno.ENOSPC):
                (fs.model("acme/other") / "model.bin").open("rb")
            assert fs.json("ls")[0]["cached"] == len(WEIGHTS)
    eventually(lambda: is_at_rest(fs))
    assert (fs.model("acme/other") / "model.bin").read_bytes() == other["model.bin"]


def test_a_download_resumes_with_nobody_reading_and_fetches_nothing_twice(mount, hub):
    fs = mount(kept=True, config="connections = 2")
    hub.shape(total=8e6)
    with weights(fs).open("rb") as file:
        file.read(10 * MIB)
    before = fs.json("status")["fetched_bytes"]
    fs.kill()
    assert hub.sent() < len(WEIGHTS)
    hub.shape()
    fs.start()
    eventually(lambda: fs.json("ls")[0]["cached"] == len(WEIGHTS))
    assert before + fs.json("status")["fetched_bytes"] <= len(WEIGHTS)
    assert sha(weights(fs).read_bytes()) == sha(WEIGHTS)


@pytest.mark.parametrize("crash", ["before the check", "after the check"])
def test_a_bad_byte_that_was_read_is_not_forgotten(mount, hub, crash):
    fs = mount(kept=True)
    hub.fault("content", Flip(10), times=1)
    with weights(fs).open("rb", buffering=0) as file:
        assert file.read(100) != WEIGHTS[:100]
        if crash == "after the check":
            fs.cli("prefetch", weights(fs))
        fs.replace()
        with fails(errno.EIO):
            file.read()
    assert sha(weights(fs).read_bytes()) == sha(WEIGHTS)


def test_bad_pages_of_a_closed_file_are_not_served_again(mount, hub):
    fs = mount(kept=True, passthrough=False)
    hub.fault("content", Flip(10), times=1)
    with weights(fs).open("rb") as file:
        assert file.read(100) != WEIGHTS[:100]
    settled(fs)
    fs.replace()
    fs.cli("prefetch", weights(fs))
    fs.replace()
    assert sha(weights(fs).read_bytes()) == sha(WEIGHTS)


@pytest.mark.parametrize("last", [0, 1, 255, 256, 299])
def test_the_block_that_was_held_back_is_held_back_by_the_next_daemon(tmp_path, last):
    """Or a reader who had all the others would get the whole of a corrupt file."""
    config, journal = Config(cache_dir=tmp_path / "cache"), Journal()
    digest = Digest(f"sha256-{'0' * 64}-{300 * MIB}")
    with open_cache(config, journal) as cache:
        blob = cache.store.begin(digest)
        for block in sorted(range(300), key=lambda block: block == last):
            cache.store.land(blob, block)
    with open_cache(config, Journal(journal.descriptor)) as cache:
        blob = cache.store.blobs[digest]
        assert [n for n in range(300) if not blob.has(range(n, n + 1))] == [last]
        assert not blob.missing and not blob.verified


def test_a_mapped_file_that_is_checked_but_not_yet_synced_stays_held(mount, hub, tmp_path):
    hub.commit("acme/small", {"model.bin": (data := content(2 * MIB))})
    (slow := tmp_path / "slow").touch()
    fs = mount(kept=True, command_prefix=tampering.held("cache.store.sync", slow))
    with mapper(fs.model("acme/small") / "model.bin", gated=True) as child:
        child.stdout.readline()
        settled(fs)
        assert fs.replace().json("status")["reserved"] >= len(data)
        assert hashes(child) == [sha(data)]
    slow.unlink()


def test_a_close_while_the_daemon_leaves_is_answered(mount, tmp_path):
    slow = tmp_path / "slow"
    fs = mount(kept=True, command_prefix=tampering.held("cache.index:Index.close", slow))
    with (fs.model("acme/tiny") / "config.json").open("rb"):
        slow.touch()
        fs.process.send_signal(signal.SIGUSR2)
        eventually(lambda: "leaving" in fs.log())
        time.sleep(0.2)  # for the event loop to end
    with python("import os, sys; os.statvfs(sys.argv[1])", fs.path) as child:
        eventually(lambda: kept.unanswered(fs) == 2)
        slow.unlink()
        assert fs.process.wait(20) == 0
        fs.start()
        assert child.wait(20) == 0
    eventually(lambda: kept.unanswered(fs) == 0, 5)


def test_an_answered_read_of_a_forgotten_node_does_not_kill_every_next_daemon(mount):
    fs = mount(kept=True)
    fs.kill()
    kept.replay(fs, wire.READ, 12345 << 24, wire.READ_IN.pack(wire.TEXT_HANDLE, 0, 4096))
    fs.start()
    eventually(lambda: kept.notes(fs, "requests") == {"requests": 0}, 5)
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"


def test_an_open_that_nobody_waits_for_does_not_clear_bad_pages(mount, hub):
    fs = mount(kept=True, passthrough=False)
    hub.fault("content", Flip(10), times=1)
    with weights(fs).open("rb") as file:
        assert file.read(100) != WEIGHTS[:100]
    settled(fs)
    fs.cli("prefetch", weights(fs))
    node = weights(fs).stat().st_ino
    fs.kill()
    kept.replay(fs, wire.OPEN, node, bytes(8))
    settled(fs.start())
    assert sha(weights(fs).read_bytes()) == sha(WEIGHTS)


@pytest.mark.parametrize("flips", [1, 2])
def test_a_bad_copy_gives_its_space_back_under_its_handles(mount, hub, flips):
    fs = mount(kept=True, start=False)
    hub.fault("content", Flip(10), times=flips)
    with own_disk(fs), weights(fs.start()).open("rb", buffering=0) as file:
        assert file.read(100) != WEIGHTS[:100]
        assert bool(fs.cli("prefetch", weights(fs), check=False).returncode) == (flips == 2)
        with fails(errno.EIO):
            file.read()
        eventually(lambda: shutil.disk_usage(fs.cache).used < fs.disk_usage() + MIB, 5)


def test_the_journal_forgets_a_node_when_the_kernel_does(mount, hub):
    fs = mount(kept=True)
    hub.fault("content", Flip(10), times=1)
    with weights(fs).open("rb") as file:
        file.read(100)
        fs.cli("prefetch", weights(fs))
        weights(fs).open("rb").close()
    settled(fs)
    assert kept.notes(fs, "variants", "open") == {"variants": 1, "open": 1}
    kept.forget_names(fs)
    eventually(lambda: not any(kept.notes(fs, "variants", "open", "anchors").values()), 5)
    assert sha(weights(fs).read_bytes()) == sha(WEIGHTS)


def test_a_restart_does_not_bring_a_removed_model_back(mount):
    fs = mount(kept=True)
    with weights(fs).open("rb") as file:
        file.read(100)
    settled(fs)
    fs.cli("rm", "acme/tiny")
    assert os.listdir(fs.replace().path / "models") == []


def test_a_folder_outlives_its_removal_and_a_restart(mount):
    fs = mount(kept=True)
    folder = os.open(fs.model("acme/tiny"), os.O_RDONLY)
    try:
        fs.cli("rm", "acme/tiny")
        fs.replace()
        with open("sub/note.txt", "rb", opener=lambda *a: os.open(*a, dir_fd=folder)) as file:
            assert file.read() == b"note"
    finally:
        os.close(folder)


@pytest.mark.parametrize("ending", ["kill", "restart"])
def test_a_build_starts_again_for_its_waiter(mount, ending):
    fs = mount(kept=True, config=recipe("slow", 'sleep 2; echo done > "$2/engine"'))
    with python("import sys; print(open(sys.argv[1]).read())", add(fs, "slow") / "engine") as child:
        eventually(lambda: builds(fs) == 1)
        fs.replace(ENDINGS[ending])
        assert hashes(child) == ["done"]


def test_a_new_engine_that_is_open_survives(mount):
    script = 'head -c 30000000 /dev/zero > "$2/engine"'
    fs = mount(kept=True, config=recipe("zeros", script), passthrough=False)
    with (add(fs, "zeros") / "engine").open("rb") as file:
        fs.replace()
        assert file.read() == bytes(30_000_000)


def test_a_command_waits_for_the_next_daemon(mount):
    fs = mount(kept=True)
    fs.kill()
    command = [sys.executable, "-m", "modelfs", "prefetch", "acme/tiny"]
    with subprocess.Popen(command, env=fs.environment() | {"MODELFS_MOUNT": fs.path}) as child:
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(1)
        fs.start()
        assert child.wait(30) == 0


@pytest.mark.parametrize("moment", ["running", "starting"])
def test_a_stop_releases_every_waiter_and_leaves_no_mount(mount, hub, moment):
    fs = mount(kept=True, config=PATIENT)
    hang = hub.fault("cdn", Hang())
    with python(READ, weights(fs)) as child:
        eventually(lambda: hang.hits)
        if moment == "starting":
            fs.kill()
            fs.start(wait=False)
            eventually(
                lambda: int(processes.status(fs.pid)["SigBlk"], 16) >> signal.SIGUSR2 - 1 & 1
            )
        fs.process.terminate()
        assert fs.process.wait(20) == 0 and child.wait(10) == 1
    assert not fs.mounted()
    eventually(lambda: not fs.supervisor.stored, 5)


def test_a_mount_that_was_aborted_meanwhile_is_made_anew(mount):
    fs = mount(kept=True)
    fs.kill()
    fs.abort()
    assert (fs.start().model("acme/tiny") / "config.json").read_bytes() == b"{}"
    assert mount_count(fs.path) == 1 and len(fs.supervisor.stored) == 3


def test_a_bad_config_does_not_cost_the_mount(mount):
    fs = mount(kept=True, config='limit = "70MiB"')
    with weights(fs).open("rb") as file:
        fs.config = "limit = plenty"
        fs.replace()
        assert sha(file.read()) == sha(WEIGHTS)
    assert fs.json("status")["limit"] == 70 * MIB and "keeping the earlier settings" in fs.log()


def test_a_daemon_that_cannot_go_on_ends_the_mount(mount, hub):
    fs = mount(kept=True, config=PATIENT)
    hang = hub.fault("cdn", Hang())
    with python(READ, weights(fs)) as child:
        eventually(lambda: hang.hits)
        fs.kill()
        fs.env["HF_ENDPOINT"] = "nonsense"
        assert fs.start(wait=False).process.wait(20) == 2
        assert child.wait(10) == 1 and not fs.mounted()
