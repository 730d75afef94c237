"""Builders that go wrong, and a daemon that dies under one."""

import errno
import os
import time

import pytest

from tests.support.readers import MIB, eventually, fails, python, run
from tests.support.recipes import UPPER, add, builds, recipe, states
from tests.support.tampering import failing

HALF = 'echo half > "$2/partial"; echo last words'
FAULTS = {
    "fails": ("exit 3", "status 3"),
    "hangs": ("sleep 100", "timeout"),
    "is killed": ("kill -9 $$", "killed"),
    "leaves no output": ("true", "engine"),
    "links out": ('ln -s /etc/passwd "$2/engine"', "link"),
    "makes a fifo": ('mkfifo "$2/engine"', "engine"),
    "outgrows": (
        'for n in $(seq 99); do head -c 1M /dev/zero > "$2/$n"; sleep 0.01; done',
        "outgrew",
    ),
    "leaves a vast hole": ('for n in engine 2 3; do truncate -s 20M "$2/$n"; done', "outgrew"),
    "fills its scratch": ('head -c 500M /dev/zero > "$TMPDIR/x"', "outgrew"),
}


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", {"config.json": b"config"})


def assert_nothing_is_left(fs, path):
    assert os.listdir(fs.path / "engines") == ["by-name"]
    assert os.listdir(fs.cache / "staging") == []
    for _ in range(100):
        with fails(errno.EIO):
            (path / "partial").open()
    assert (builds(fs), states(fs)) == (1, {path.name: "failed"})
    status = fs.json("status")
    assert status["used"] < MIB and status["reserved"] == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_builder_is_eio_with_its_log_and_a_back_off(mount, fault):
    script, words = FAULTS[fault]
    config = recipe("bad", f"{HALF}; {script}", outputs=["engine"], timeout="3s")
    fs = mount(limit="30MiB", config=config)
    path = add(fs, "bad")
    with fails(errno.EIO):
        (path / "engine").open()
    assert_nothing_is_left(fs, path)
    cause = fs.json("why", path, check=False)["cause"]
    assert words in cause and "last words" in cause and cause in fs.log()
    assert_nothing_is_left(fs.restart(), path)
    assert fs.json("why", path, check=False)["cause"] == cause


@pytest.mark.parametrize("pieces", [1, 16], ids=["one file", "many files"])
def test_a_build_that_open_files_crowd_out_is_enospc_until_they_close(mount, hub, pieces):
    hub.commit("acme/large", {"model.bin": bytes(20 * MIB)})
    script = f'for n in $(seq {pieces}); do head -c {16 // pieces}M /dev/zero > "$2/$n"; done'
    fs = mount(limit="30MiB", config='build_backoff = "1h"\n' + recipe("big", script))
    path = add(fs, "big")
    with (fs.model("acme/large") / "model.bin").open("rb"):
        until = time.monotonic() + 5  # past the time for which a refusal is remembered
        while time.monotonic() < until:
            with fails(errno.ENOSPC):
                (path / "1").open()
            time.sleep(0.2)
        assert fs.json("why", path, check=False)["errno"] == "ENOSPC"
        assert (builds(fs), states(fs)) == (1, {path.name: "not built"})
    eventually(lambda: os.path.isdir(path))
    assert len(os.listdir(path)) == pieces + 1 and builds(fs) == 2


def test_a_staging_folder_that_cannot_be_cleared_fails_no_build_and_holds_nothing(mount, tmp_path):
    (stuck := tmp_path / "stuck").touch()
    fs = mount(
        config=recipe("upper"), command_prefix=failing("engines.outputs.clear", stuck, errno.EBUSY)
    )
    assert (add(fs, "upper") / "engine").read_bytes() == b"CONFIG"
    eventually(lambda: fs.json("status")["reserved"] == 0)
    assert "resource busy" in fs.log()
    fs.command_prefix = []
    assert os.listdir(fs.restart().cache / "staging") == []


def test_after_the_back_off_a_read_tries_again_and_engine_build_does_at_once(mount):
    fs = mount(config='build_backoff = "1s"\n' + recipe("bad", "exit 1"))
    path = add(fs, "bad")
    assert not os.path.isdir(path)
    eventually(lambda: not os.path.isdir(path) and builds(fs) == 2)
    assert fs.cli("engine", "build", path, check=False).returncode == 1
    assert builds(fs) == 3


def sleepers(marker):
    return run("pgrep", "-fx", f"sleep {marker}").stdout.split()


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_the_builder_dies_with_the_daemon(mount, how):
    marker = f"77.{os.getpid()}"
    fs = mount(config=recipe("slow", f"{HALF}; setsid sleep {marker} & sleep {marker}"))
    path = add(fs, "slow")
    with python("import os, sys; os.path.isdir(sys.argv[1])", path):
        eventually(lambda: len(sleepers(marker)) == 2)
        fs.cli("pin", "acme/tiny")  # waits for the index
        fs.cli("unpin", "acme/tiny")
        getattr(fs, how)()
    eventually(lambda: not sleepers(marker))
    fs.restart()
    if how == "kill":
        assert_nothing_is_left(fs, path)
        assert "daemon died" in fs.json("why", path, check=False)["cause"]
    else:
        assert states(fs) == {path.name: "not built"}


def test_a_failed_rebuild_keeps_the_copy_that_is_there(mount, hub):
    fs = mount(start=False)
    fs.config = recipe("once", f'grep -q config "{fs.model("acme/tiny")}/config.json"; {UPPER}')
    path = add(fs.start(), "once")
    assert (path / "engine").read_bytes() == b"CONFIG"
    hub.commit("acme/tiny", {"config.json": b"changed"})
    fs.cli("refresh", "acme/tiny")
    assert fs.cli("engine", "build", "--force", path, check=False).returncode == 1
    assert (path / "engine").read_bytes() == b"CONFIG"


def test_an_input_that_cannot_be_fetched_is_no_failed_build(mount, hub):
    fs = mount(config='open_timeout = "0.5s"\n' + recipe("upper"))
    path = add(fs, "upper")
    hub.stop()
    with fails(errno.EIO):
        (path / "engine").open()
    assert "cannot reach" in fs.json("why", path, check=False)["cause"]
    hub.start()
    eventually(lambda: os.path.isdir(path))
    assert builds(fs) == 1


def test_a_missing_tool_is_named_when_the_engine_is_added(mount):
    fs = mount(config='[recipes.gone]\ncommand = ["gone", "{model}", "{out}"]\nversion = ["gone"]')
    done = fs.cli("engine", "add", "gone", "acme/tiny", check=False)
    assert done.returncode == 1 and "gone" in done.stderr and states(fs) == {}


def test_a_failed_stage_is_named_and_engine_build_tries_it_again(mount):
    fs = mount(config=recipe("bad", "exit 1") + recipe("next", input="bad"))
    path = add(fs, "next")
    assert not os.path.isdir(path)
    assert add(fs, "bad").name in fs.json("why", path, check=False)["cause"]
    assert fs.cli("engine", "build", path, check=False).returncode == 1
    assert builds(fs) == 2


def test_the_back_off_after_a_crash_counts_from_the_restart(mount):
    fs = mount(config='build_backoff = "3s"\n' + recipe("slow", "sleep 100"))
    path = add(fs, "slow")
    with python("import os, sys; os.path.isdir(sys.argv[1])", path):
        eventually(lambda: builds(fs))
        time.sleep(3)
        fs.kill()
    fs.restart()
    assert not os.path.isdir(path) and builds(fs) == 1
