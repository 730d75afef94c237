"""A lost or damaged index, files that vanish, and a disk that takes no writes."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import disks, tampering
from tests.support.hub import Flip, Stall
from tests.support.readers import MIB, as_user, content, eventually, fails, run, settled
from tests.support.recipes import add, builds, recipe

WEIGHTS = content(12 * MIB + 5)


@pytest.fixture(autouse=True)
def repos(hub):
    hub.commit("acme/tiny", {"config.json": b"tiny", "model.safetensors": WEIGHTS})
    hub.commit("acme/other", {"config.json": b"other"})


def config(fs, name):
    return (fs.model(f"acme/{name}") / "config.json").read_bytes()


def weights(fs):
    return fs.model("acme/tiny") / "model.safetensors"


@pytest.mark.parametrize("running", [False, True], ids=["stopped", "running"])
def test_a_lost_index_costs_no_file_pin_engine_or_privacy(mount, hub, running):
    hub.granted.add("hf_token")
    hub.commit("acme/secret", {"config.json": b"secret"}, private=True)
    fs = mount(config=recipe("upper"), env={"HF_TOKEN": "hf_token"})
    fs.cli("pin", "acme/tiny")
    fs.cli("prefetch", "acme/other")
    built, unbuilt = add(fs, "upper", "acme/secret"), add(fs, "upper", "acme/tiny")
    fs.cli("engine", "build", built)
    if not running:
        fs.stop()
    for file in fs.cache.glob("index.db*"):
        file.unlink()
    if running:
        fs.cli("pin", "acme/tiny")
        assert (fs.cache / "index.db").exists()
        fs.kill()
    hub.stop()
    hub.reset_counts()
    fs.start()
    assert weights(fs).read_bytes() == WEIGHTS
    assert [model["repo"] for model in fs.json("ls") if model["pinned"]] == ["acme/tiny"]
    assert ((built / "engine").read_bytes(), builds(fs)) == (b"SECRET", 1)
    assert (unbuilt / "engine").read_bytes() == b"TINY"
    for private in (built / "engine", fs.model("acme/secret") / "config.json"):
        assert b"Permission denied" in run(*as_user(), "cat", private).stderr
    hub.start()
    assert (config(fs, "other"), hub.sent()) == (b"other", 0)


@pytest.mark.parametrize("names", ["blobs", "partial", "*"])
def test_folders_removed_under_the_daemon_come_back(mount, names):
    fs = mount()
    fs.cli("pin", "acme/tiny")
    for path in list(fs.cache.glob(names)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert (weights(fs).read_bytes(), config(fs, "other")) == (WEIGHTS, b"other")
    fs.cli("prefetch", "acme/tiny")
    fs.restart()
    [tiny] = [model for model in fs.json("ls") if model["repo"] == "acme/tiny"]
    assert tiny["pinned"] and tiny["cached"] == tiny["size"]


DAMAGE = pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: os.truncate(path, 100)], ids=["deleted", "cut"]
)


@DAMAGE
@pytest.mark.parametrize("restart", [False, True])
def test_an_idle_partial_file_that_is_lost_is_fetched_again(mount, damage, restart):
    fs = mount()
    with weights(fs).open("rb") as file:
        file.read(100)
    settled(fs)
    if restart:
        fs.stop()
    damage(next((fs.cache / "partial").iterdir()))
    with fs:
        assert weights(fs).read_bytes() == WEIGHTS


@DAMAGE
def test_a_file_that_is_lost_during_its_download_is_fetched_again(mount, hub, damage):
    """The hash has passed what was cut off, so it alone would not notice."""
    fs = mount(config='connections = 1\nstall_timeout = "2s"')
    stall = hub.fault("cdn", Stall(MIB + 1), times=1, after=1)
    command = [sys.executable, "-m", "modelfs", "prefetch", weights(fs)]
    env = fs.environment() | {"MODELFS_MOUNT": str(fs.path)}
    with subprocess.Popen(command, env=env) as prefetch:
        eventually(lambda: stall.hits)
        damage(next((fs.cache / "partial").iterdir()))
        assert prefetch.wait() == 0
    assert weights(fs).read_bytes() == WEIGHTS


@pytest.mark.parametrize("sound", [True, False])
def test_a_file_that_arrived_whole_before_a_crash_is_hashed_and_not_fetched(mount, hub, sound):
    fs = mount(kept=True, start=False)
    trigger = fs.root / "trigger"
    fs.command_prefix = tampering.killed("transfer.filler:Filler._judge", "before", trigger)
    trigger.touch()
    if not sound:
        hub.fault("content", Flip(10), times=1)
    command = [sys.executable, "-m", "modelfs", "prefetch", weights(fs.start())]
    with subprocess.Popen(command, env=fs.environment() | {"MODELFS_MOUNT": fs.path}) as prefetch:
        assert fs.process.wait(30) == -9
        fs.start()
        assert prefetch.wait(30) == 0
    assert weights(fs).read_bytes() == WEIGHTS
    assert hub.sent() == (1 if sound else 2) * len(WEIGHTS)


def test_an_engine_that_lost_a_file_is_built_again(mount):
    fs = mount(config=recipe("upper"))
    engine = add(fs, "upper")
    fs.cli("pin", engine)
    next((fs.cache / "blobs").glob("built-*-4")).unlink()
    assert ((engine / "engine").read_bytes(), builds(fs)) == (b"TINY", 2)
    assert fs.json("engine", "ls")[0]["pinned"]


@pytest.fixture
def on_disk(request, mount):
    """A daemon with a model and an engine cached, on a disk of its own."""
    fs = mount(start=False, config='min_free = "5MiB"\n' + recipe("upper"))
    with disks.disk(fs.root / "disk", getattr(request, "param", "tmpfs"), 64) as point:
        fs.cache = point / "cache"
        with fs:
            fs.cli("prefetch", "acme/tiny")
            fs.engine = add(fs, "upper")
            fs.cli("engine", "build", fs.engine)
            yield fs


def serves_what_is_cached(fs, hub):
    """Also while names are looked up, each of which is a write to the index."""
    before = len(fs.log().splitlines())
    for number in range(40):
        hub.commit(f"acme/new{number}", {"config.json": b"new"})
        assert os.listdir(fs.model(f"acme/new{number}")) == ["config.json"]
    assert weights(fs).read_bytes() == WEIGHTS
    assert (fs.engine / "engine").read_bytes() == b"TINY"
    for target in ("acme/tiny", fs.engine):
        assert "already cached" in fs.cli("prefetch", target).stdout
    assert add(fs, "upper") == fs.engine
    said = [line for line in fs.log().splitlines()[before:] if not line.startswith("{")]
    assert len(said) <= 3  # two of the index, and one of the usage log


@pytest.mark.parametrize("when", ["running", "stopped", "killed"])
def test_a_full_disk_leaves_cached_models_readable(on_disk, hub, when):
    fs, theirs = on_disk, on_disk.cache.parent / "theirs"
    {"running": int, "stopped": fs.stop, "killed": fs.kill}[when]()
    disks.fill(theirs)
    if when != "running":
        fs.start()
    serves_what_is_cached(fs, hub)
    theirs.unlink()
    fs.cli("pin", "acme/other")
    fs.kill()
    hub.stop()
    fs.start()
    assert config(fs, "other") == b"other"
    assert os.listdir(fs.model("acme/new39")) == ["config.json"]


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_daemon_starts_on_a_read_only_disk(on_disk, hub, how):
    fs = on_disk
    getattr(fs, how)()
    (fs.cache / "staging" / ("0" * 16)).mkdir()
    (fs.cache / "partial" / f"git-{'0' * 40}-1.{'0' * 16}").touch()
    disks.remount(fs.cache.parent, "ro")
    fs.limit = "8MiB"
    fs.start()
    assert weights(fs).read_bytes() == WEIGHTS
    fs.limit = None
    fs.restart()
    serves_what_is_cached(fs, hub)
    with fails(errno.EIO):
        config(fs, "other")
    assert "Read-only" in fs.json("why", "acme/other/main/config.json", check=False)["cause"]
    (elsewhere := fs.root / "elsewhere").mkdir()
    assert fs.cli("mount", elsewhere, "--cache-dir", fs.cache, check=False).returncode == 8
    disks.remount(fs.cache.parent, "rw")
    assert fs.json("pin", "acme/other")["pinned"]


@pytest.mark.parametrize("on_disk", ["ext4"], indirect=True)
def test_a_disk_that_turns_read_only_leaves_cached_models_readable(on_disk, hub):
    disks.fail(on_disk.cache.parent)
    with fails(errno.EROFS):
        (on_disk.cache / "anything").touch()
    serves_what_is_cached(on_disk, hub)
    assert "Read-only" in on_disk.cli("pin", "acme/tiny", check=False).stderr
    assert on_disk.stop() == 0
