"""What a released daemon stored opens whole. Add a fixture for each format, and never redo one."""

import itertools
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from modelfs.cache import open_cache
from modelfs.config import Config
from modelfs.journal import Journal
from tests.support import disks
from tests.support.readers import run
from tests.support.recipes import builds

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


# Opens the cache, and dies at the nth call that changes the disk.
CRASHER = """
import os, sys
from pathlib import Path
from modelfs.cache import open_cache
from modelfs.config import Config
from modelfs.journal import Journal
left = int(sys.argv[2])
def counted(call):
    def wrapper(*arguments, **options):
        global left
        if not (left := left - 1):
            os._exit(9)
        return call(*arguments, **options)
    return wrapper
os.fsync, os.rename, os.unlink = map(counted, (os.fsync, os.rename, os.unlink))
with open_cache(Config(cache_dir=Path(sys.argv[1])), Journal()):
    pass
"""


def lay_out(fixture, cache):
    shutil.copytree(fixture / "cache", cache, dirs_exist_ok=True)
    with closing(sqlite3.connect(cache / "index.db")) as index:
        index.executescript((fixture / "index.sql").read_text())


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def fs(request, mount, hub):
    made = mount(start=False, config=(request.param / "config.toml").read_text())
    lay_out(request.param, made.cache)
    hub.stop()
    return made.start()


def test_models_and_pins_need_no_network(fs):
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"config"
    assert (fs.model("tiny", "refs/pr/4") / "sub/model.safetensors").read_bytes() == b"weights 2"
    fetched = [model for model in fs.json("ls") if not model["imported"]]
    found = {(m["repo"], m["refs"][0]["name"]): (m["pinned"], m["private"]) for m in fetched}
    assert found == {
        ("acme/tiny", "main"): (True, False),
        ("acme/tiny", "refs/pr/4"): (False, False),
        ("acme/secret", "main"): (False, True),
    }


def test_engines_are_read_or_built_again_under_the_same_hash(fs):
    engines = {engine["options"]["n"]: engine for engine in fs.json("engine", "ls")}
    assert (Path(engines[1]["path"]) / "engine").read_bytes() == b"CONFIG"
    assert (engines[1]["pinned"], engines[2]["state"], builds(fs)) == (True, "not built", 0)
    if os.uname().machine == "x86_64":  # where the fixtures were made; the hash covers it
        assert (Path(engines[2]["path"]) / "engine").read_bytes() == b"CONFIG"
        again = fs.json("engine", "add", "upper", "acme/tiny", "-o", "n=2")
        assert again["hash"] == engines[2]["hash"]


def test_pins_engines_and_privacy_outlive_the_index(fs):
    before = fs.json("engine", "ls")
    fs.stop()
    (fs.cache / "index.db").unlink()
    fs.start()
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"config"
    assert [m["private"] for m in fs.json("ls") if m["repo"] == "acme/secret"] == [True]
    assert sorted((e["hash"], e["state"], e["pinned"]) for e in fs.json("engine", "ls")) == sorted(
        (e["hash"], e["state"], e["pinned"]) for e in before
    )


@pytest.mark.parametrize("fs", FIXTURES[1:], indirect=True, ids=lambda path: path.name)
@pytest.mark.parametrize("index", ["kept", "lost"])
def test_imports_stay_imports(fs, index):
    if index == "lost":
        fs.stop()
        (fs.cache / "index.db").unlink()
        fs.start()
    assert (fs.model("me/folder") / "weights").read_bytes() == b"mine"
    assert (fs.model("acme/snapshot", "1" * 40) / "config.json").read_bytes() == b"part"
    found = {m["repo"]: m["private"] for m in fs.json("ls") if m["imported"]}
    assert found == {"me/folder": False, "acme/snapshot": True}


def tables(folder):
    with open_cache(Config(cache_dir=folder), Journal()) as cache:
        names = ("revisions", "refs", "entries", "uses", "engines")
        rows = [set(cache.index.read(f"SELECT * FROM {name}")) for name in names]
    return rows, sorted(path.read_bytes() for path in (folder / "records").iterdir())


def test_a_crash_at_any_step_of_the_migration_loses_nothing(tmp_path):
    lay_out(FIXTURES[0], tmp_path / "whole")
    expected = tables(tmp_path / "whole")
    assert all(expected[0]) and expected[1]
    for step in itertools.count(1):
        lay_out(FIXTURES[0], folder := tmp_path / str(step))
        status = run(sys.executable, "-c", CRASHER, folder, step).returncode
        if (folder / "FORMAT").read_text() == "modelfs cache 1\n":  # the old release may open it
            assert (folder / "index.db").read_bytes()[60:64] == b"\0\0\0\1"
        assert tables(folder) == expected
        if status != 9:
            break
    assert status == 0 and step > 10


def test_an_old_format_is_served_from_a_read_only_disk(mount, hub):
    fs = mount(start=False)
    hub.stop()
    with disks.disk(fs.cache, "tmpfs", 8):
        lay_out(FIXTURES[0], fs.cache)
        disks.remount(fs.cache, "ro")
        with fs:
            assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"config"
