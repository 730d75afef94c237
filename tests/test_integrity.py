"""Right bytes."""

import errno
import os
import sqlite3
from contextlib import closing

import pytest

from tests.support.hub import Flip, Status
from tests.support.readers import MIB, content, fails, settled

WEIGHTS = content(40 * MIB + 7)


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", {"config.json": b'{"a": 1}', "model.safetensors": WEIGHTS})


@pytest.mark.parametrize("passthrough", [True, False])
@pytest.mark.parametrize("keep_open", [True, False])
def test_a_handle_that_saw_bad_bytes_gets_eio_and_the_next_one_the_right_ones(
    mount, hub, passthrough, keep_open
):
    hub.fault("content", Flip(10), times=1)
    fs = mount(passthrough=passthrough)
    path = fs.model("acme/tiny") / "model.safetensors"
    with path.open("rb", buffering=0) as spoiled:
        assert spoiled.read(100) != WEIGHTS[:100]
        with fails(errno.EIO):
            spoiled.readall()
        if keep_open:
            assert path.read_bytes() == WEIGHTS
            with fails(errno.EIO):
                spoiled.readall()
    assert path.read_bytes() == path.read_bytes() == WEIGHTS
    assert "digest" in fs.log()


def test_a_handle_that_saw_nothing_goes_on_with_the_fresh_copy(mount, hub):
    hub.fault("content", Flip(10), times=1)
    fs = mount()
    with (fs.model("acme/tiny") / "model.safetensors").open("rb") as file:
        fs.cli("prefetch", "acme/tiny", "--include", "model.*")
        assert file.read() == WEIGHTS
    assert hub.sent() == 2 * len(WEIGHTS)


def test_bad_pages_of_a_removed_partial_file_are_not_served_later(mount, hub):
    hub.fault("content", Flip(10), times=1)
    fs = mount(passthrough=False)
    path = fs.model("acme/tiny") / "model.safetensors"
    with path.open("rb") as file:
        assert file.read(100) != WEIGHTS[:100]
    settled(fs)
    fs.cli("rm", "acme/tiny")
    assert path.read_bytes() == WEIGHTS


@pytest.mark.parametrize("offset", [0, 20 * MIB, len(WEIGHTS) - 1])
def test_nobody_reads_a_whole_corrupt_file(mount, hub, offset):
    hub.fault("content", Flip(offset))
    fs = mount()
    path = fs.model("acme/tiny") / "model.safetensors"
    for _ in range(2):
        with fails(errno.EIO):
            path.read_bytes()
    settled(fs)
    assert os.listdir(fs.cache / "blobs") == []
    assert "digest" in fs.json("why", path, check=False)["cause"]
    hub.clear_faults()
    assert path.read_bytes() == WEIGHTS
    assert fs.json("why", path)["ok"]


@pytest.mark.parametrize(
    ("name", "config"), [("config.json", ""), ("model.safetensors", "verify_first = true")]
)
def test_checked_before_open_returns(mount, hub, name, config):
    path = mount(config=config).model("acme/tiny") / name
    always = hub.fault("content", Flip(3))
    with fails(errno.EIO):
        path.open()
    always.clear()
    hub.fault("content", Flip(3), times=1)
    with path.open("rb") as file:
        assert file.read(8) == (b'{"a": 1}' if name == "config.json" else WEIGHTS[:8])


def test_a_login_page_is_not_taken_for_the_file(mount, hub):
    hub.fault("cdn", Status(200, body=b"<html>log in</html>" * 100_000), times=3)
    assert (mount().model("acme/tiny") / "model.safetensors").read_bytes() == WEIGHTS


def test_blocks_that_the_index_never_listed_are_not_trusted(mount, hub):
    """As after a power cut: the partial file is all zeros, and its row never reached the disk."""
    fs = mount()
    path = fs.model("acme/tiny") / "model.safetensors"
    with path.open("rb") as file:
        file.read(100)
    settled(fs)
    fs.stop()
    [partial] = (fs.cache / "partial").iterdir()
    partial.write_bytes(bytes(len(WEIGHTS)))
    with closing(sqlite3.connect(fs.cache / "index.db")) as index, index:
        assert index.execute("DELETE FROM partials").rowcount == 1
    fs.start()
    assert path.read_bytes() == WEIGHTS


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("passthrough", [True, False])
def test_a_cache_file_lost_behind_our_back_is_fetched_again(mount, damage, passthrough):
    fs = mount(passthrough=passthrough)
    path = fs.model("acme/tiny") / "model.safetensors"
    fs.cli("prefetch", "acme/tiny", "--include", "model.*")
    with path.open("rb"):
        damage(next((fs.cache / "blobs").iterdir()))
        assert path.read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    "change",
    [
        {"path": "../../escape"},
        {"path": "/etc/escape"},
        {"path": "a//b"},
        {"path": "a\0b"},
        {"path": "x" * 256},
        {"path": "model.safetensors"},
        {"path": "model.safetensors/inside"},
        {"path": 7},
        {"oid": "../../../escape"},
        {"oid": "abc"},
        {"oid": None},
        {"size": -1},
        {"size": "8"},
        {"lfs": {"oid": "z" * 64, "size": 8, "pointerSize": 1}},
        {"lfs": {}},
    ],
    ids=str,
)
def test_a_bad_listing_is_refused_whole(mount, hub, change):
    hub.edit_tree = lambda tree: [e | change if e["path"] == "config.json" else e for e in tree]
    fs = mount()
    with fails(errno.EIO):
        os.listdir(fs.model("acme/tiny"))
    assert "listing was refused" in fs.json("why", "acme/tiny", check=False)["cause"]
    assert fs.json("ls") == []
    assert hub.count("resolve") == 0
