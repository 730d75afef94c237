"""One commit for each load."""

import os
import time

import pytest

from tests.support.readers import MIB, content, eventually, settled

EAGER = 'branch_ttl = "0s"\nbranch_hold = "0s"'
PAST_LEASE = 1.2


def version(number):
    return {"one": f"one {number}".encode(), "two": f"two {number}".encode()}


@pytest.fixture(autouse=True)
def first(hub):
    return hub.commit("acme/tiny", version(1))


def test_a_branch_holds_still_during_a_load_and_refresh_moves_it(mount, hub, first):
    fs = mount(config='branch_ttl = "0s"')
    main = fs.model("acme/tiny")
    alias = main.parent.with_name("tiny@main")
    assert (main / "one").read_text() == "one 1"
    second = hub.commit("acme/tiny", version(2))
    time.sleep(PAST_LEASE)
    assert (main / "two").read_text() == "two 1"
    eventually(lambda: fs.json("ls")[0]["refs"] == [{"name": "main", "newer": second}])
    time.sleep(PAST_LEASE)
    assert (main / "two").read_text() == (alias / "two").read_text() == "two 1"
    fs.cli("refresh", "acme/tiny")
    assert (main / "two").read_text() == (alias / "two").read_text() == "two 2"
    assert (fs.model("acme/tiny", first) / "two").read_text() == "two 1"


def test_an_idle_branch_moves_once_its_ttl_has_passed(mount, hub):
    fs = mount(config=EAGER)
    assert (fs.model("acme/tiny") / "one").read_text() == "one 1"
    hub.commit("acme/tiny", version(2))
    time.sleep(PAST_LEASE)
    assert (fs.model("acme/tiny") / "one").read_text() == "one 2"


def test_within_its_ttl_a_branch_costs_no_call(mount, hub):
    fs = mount(config='branch_hold = "0s"')
    (fs.model("acme/tiny") / "one").read_text()
    hub.commit("acme/tiny", version(2))
    hub.reset_counts()
    time.sleep(PAST_LEASE)
    assert (fs.model("acme/tiny") / "one").read_text() == "one 1"
    assert hub.count() == 0


def test_an_open_file_or_a_pin_holds_the_branch(mount, hub):
    fs = mount(config=EAGER)
    main = fs.model("acme/tiny")
    with (main / "one").open():
        hub.commit("acme/tiny", version(2))
        time.sleep(PAST_LEASE)
        assert (main / "two").read_text() == "two 1"
        fs.cli("pin", "acme/tiny", "--include", "*")
    settled(fs)
    time.sleep(PAST_LEASE)
    assert (main / "two").read_text() == "two 1"


def test_a_known_newer_commit_is_not_taken_during_an_outage(mount, hub):
    fs = mount(config=EAGER)
    main = fs.model("acme/tiny")
    with (main / "one").open():
        hub.commit("acme/tiny", version(2))
        eventually(lambda: main.exists() and fs.json("ls")[0]["refs"][0]["newer"])
        hub.stop()
    time.sleep(PAST_LEASE)
    assert (main / "one").read_text() == "one 1"


def test_an_open_folder_stays_on_its_commit(mount, hub):
    fs = mount()
    folder = os.open(fs.model("acme/tiny"), os.O_RDONLY)
    try:
        hub.commit("acme/tiny", version(2))
        fs.cli("refresh", "acme/tiny")
        with open(os.open("two", os.O_RDONLY, dir_fd=folder)) as file:
            assert file.read() == "two 1"
    finally:
        os.close(folder)


def test_a_branch_deleted_upstream_keeps_its_cached_commit(mount, hub):
    fs = mount(config=EAGER)
    (fs.model("acme/tiny") / "one").read_text()
    hub.delete("acme/tiny")
    time.sleep(PAST_LEASE)
    assert (fs.model("acme/tiny") / "one").read_text() == "one 1"


def test_a_branch_holds_still_when_what_its_load_has_read_is_evicted(mount, hub):
    hub.commit("acme/big", {"one": content(6 * MIB), "two": b"two 1"})
    hub.commit("acme/other", {"one": content(6 * MIB, 1)})
    fs = mount(limit="9MiB", config='branch_ttl = "0s"')
    (fs.model("acme/big") / "one").read_bytes()
    (fs.model("acme/other") / "one").read_bytes()
    assert [model["repo"] for model in fs.json("ls") if model["cached"]] == ["acme/other"]
    hub.commit("acme/big", version(2))
    time.sleep(PAST_LEASE)
    assert (fs.model("acme/big") / "two").read_text() == "two 1"
