"""The write order of docs/cache-format.md, on a disk that loses all that was not synced."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support import disks, power, tampering
from tests.support.readers import MIB, as_user, content, eventually, run, sha
from tests.support.recipes import add, builds, recipe

WEIGHTS = content(44 * MIB + 3)
SMALL = content(MIB + 1)

STEPS = [
    ("cache.store:Store.land", "after", 20),
    ("cache.store.sync", "before", 1),
    ("cache.store.sync", "after", 1),
    ("cache.store:Store.approve", "after", 1),
    ("cache.store:Store._forget_partial", "before", 1),  # just renamed
    ("cache.store:Store.sync_names", "after", 1),
    ("cache.records:Records._note", "before", 1),  # just renamed
    ("cache.index:Index.flush", "after", 1),
]


@pytest.fixture(autouse=True)
def repos(hub):
    hub.commit("acme/big", {"model.bin": WEIGHTS})
    hub.commit("acme/small", {"config.json": b"small", "model.bin": SMALL})


@pytest.fixture
def fs(mount):
    made = mount(start=False, config="connections = 2\n" + recipe("upper"))
    with disks.disk(made.cache, "ext4", 160):
        yield made
        made.stop()


def reboot(fs):
    if fs.running():
        power.cut(fs.cache)
        fs.kill()
    fs.stop()
    power.restore(fs.cache)
    fs.command_prefix = ()
    return fs.start()


def read(fs, repo, file="model.bin"):
    return (fs.model(repo) / file).read_bytes()


def pins(fs):
    return {model["repo"] for model in fs.json("ls") if model["pinned"]}


def test_the_cut_loses_what_was_not_synced(fs):
    (fs.cache / "unsynced").write_bytes(SMALL)
    power.cut(fs.cache)
    power.restore(fs.cache)
    assert not (fs.cache / "unsynced").exists()


@pytest.mark.parametrize(("step", "when", "count"), STEPS)
def test_a_cut_at_any_step_of_a_pin_costs_only_progress(fs, hub, tmp_path, step, when, count):
    trigger = tmp_path / "trigger"
    fs.command_prefix = tampering.cut_off(step, when, trigger, count, fs.cache)
    fs.start().cli("pin", "acme/small")
    trigger.touch()
    assert fs.cli("pin", "acme/big", check=False).returncode
    assert fs.process.wait(20) == -signal.SIGKILL
    reboot(fs)
    hub.reset_counts()

    assert read(fs, "acme/small") == SMALL and not hub.sent() and "acme/small" in pins(fs)
    assert sha(read(fs, "acme/big")) == sha(WEIGHTS)
    assert "do not match" not in fs.log()
    if step.endswith(("sync_names", "_note", "flush")):
        assert not hub.sent()
    assert "acme/big" in pins(fs) or not step.endswith("flush")


def test_blocks_that_the_index_lists_are_on_the_disk(fs, hub):
    """The cut comes with later blocks written, and not synced."""
    fs.start()
    hub.shape(total=16e6)
    command = [sys.executable, "-m", "modelfs", "prefetch", "acme/big"]
    with subprocess.Popen(command, env=fs.environment() | {"MODELFS_MOUNT": fs.path}):
        eventually(lambda: listed(fs))
        reboot(fs)
    hub.shape()
    hub.reset_counts()
    assert sha(read(fs, "acme/big")) == sha(WEIGHTS)
    assert hub.sent() < 13 * MIB and "do not match" not in fs.log()


def listed(fs):
    with closing(sqlite3.connect(f"file:{fs.cache}/index.db?mode=ro", uri=True)) as index:
        return any(sum(blocks) >= 32 for (blocks,) in index.execute("SELECT blocks FROM partials"))


def test_what_a_command_has_reported_survives_a_cut(fs, hub, public_tmp):
    """Each cut comes straight after its command, as a later one would sync for it."""
    (source := public_tmp / "source").mkdir()
    (source / "model.bin").write_bytes(imported := content(5 * MIB))
    hub.granted.add("hf_token")
    hub.commit("acme/secret", {"config.json": b"secret"}, private=True)
    fs.env["HF_TOKEN"] = "hf_token"
    fs.start().cli("prefetch", "acme/secret")
    reboot(fs).cli("pin", "acme/small")
    assert pins(reboot(fs)) == {"acme/small"}
    hub.reset_counts()
    engine = add(fs, "upper", "acme/small")
    reboot(fs).cli("engine", "build", engine)
    reboot(fs).cli("import", source, "--name", "acme/mine")
    reboot(fs).cli("unpin", "acme/small")
    hub.stop()

    assert not pins(reboot(fs)) and not hub.sent()
    assert (engine / "engine").read_bytes() == b"SMALL" and builds(fs) == 1
    assert read(fs, "acme/mine") == imported and read(fs, "acme/small") == SMALL
    assert read(fs, "acme/secret", "config.json") == b"secret"
    assert b"denied" in run(*as_user(), "cat", fs.model("acme/secret") / "config.json").stderr


@pytest.mark.parametrize(
    ("step", "when", "count"),
    [
        ("cache.drafts._sync", "before", 30),
        ("cache.store:Store.publish", "after", 70),
        ("cache.store:Store.sync_names", "after", 1),
    ],
)
def test_a_cut_in_an_import_leaves_no_false_file(fs, public_tmp, step, when, count):
    """A later import takes what is in blobs/ for whole, and copies only the rest."""
    files = {str(number): content(5000 + number, str(number)) for number in range(150)}
    (source := public_tmp / "source").mkdir()
    for name, data in files.items():
        (source / name).write_bytes(data)
    (trigger := public_tmp / "trigger").touch()
    fs.command_prefix = tampering.cut_off(step, when, trigger, count, fs.cache)
    assert fs.start().cli("import", source, "--name", "acme/mine", check=False).returncode
    assert fs.process.wait(20) == -signal.SIGKILL
    copied = reboot(fs).json("import", source, "--name", "acme/mine")["copied"]
    assert not copied or not step.endswith("sync_names")
    reboot(fs)
    assert {name: read(fs, "acme/mine", name) for name in files} == files


def test_an_engine_that_was_read_but_not_synced_is_built_again(fs, tmp_path):
    slow = tmp_path / "slow"
    fs.command_prefix = tampering.held("cache.store.sync", slow)
    fs.start().cli("prefetch", "acme/small")
    engine = add(fs, "upper", "acme/small") / "engine"
    slow.touch()
    assert engine.read_bytes() == b"SMALL"
    fs.cli("unpin", "acme/small")  # the index is durable, and knows of the build
    reboot(fs)
    assert engine.read_bytes() == b"SMALL" and builds(fs) == 2
