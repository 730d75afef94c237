"""What a released daemon stored opens whole. Add a fixture for each format, and never redo one."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.recipes import builds

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def fs(request, mount, hub):
    made = mount(start=False, config=(request.param / "config.toml").read_text())
    shutil.copytree(request.param / "cache", made.cache)
    with closing(sqlite3.connect(made.cache / "index.db")) as index:
        index.executescript((request.param / "index.sql").read_text())
    hub.stop()
    return made.start()


def test_models_and_pins_need_no_network(fs):
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"config"
    assert (fs.model("tiny", "refs/pr/4") / "sub/model.safetensors").read_bytes() == b"weights 2"
    found = {(m["repo"], m["refs"][0]["name"]): (m["pinned"], m["private"]) for m in fs.json("ls")}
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
