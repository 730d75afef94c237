"""The hard limit, and what eviction takes."""

import errno
import os
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.disks import disk, free
from tests.support.hub import Status
from tests.support.readers import (
    MIB,
    content,
    eventually,
    fails,
    hashes,
    mapper,
    run,
    settled,
    sha,
    shards,
)


def publish(hub, **sizes):
    for name, size in sizes.items():
        files = {"config.json": name.encode(), "model.safetensors": content(size * MIB, name)}
        hub.commit(f"acme/{name}", files)


def weights(fs, name):
    return fs.model(f"acme/{name}") / "model.safetensors"


def load(fs, name):
    assert (fs.model(f"acme/{name}") / "config.json").read_text() == name
    data = weights(fs, name).read_bytes()
    assert data == content(len(data), name)


def cached(fs):
    return {model["repo"].removeprefix("acme/") for model in fs.json("ls") if model["cached"]}


@contextmanager
def never_over(fs, limit):
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            first = fs.disk_usage()  # one walk may count an evicted file and its successor
            samples.append(first if first <= limit else min(first, fs.disk_usage()))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert limit // 2 < max(samples) <= limit


def test_whole_models_go_coldest_first_by_last_use(mount, hub):
    publish(hub, a=30, b=30, c=30, d=30)
    fs = mount(limit="100MiB")
    with never_over(fs, 100 * MIB):
        for name in "abca":
            load(fs, name)
        run("ls", "-lR", fs.model("acme/b"))
        fs.restart()
        load(fs, "d")
    assert cached(fs) == {"a", "c", "d"}
    load(fs, "b")


def test_a_file_that_cannot_fit_is_refused_at_open_with_nothing_evicted(mount, hub):
    publish(hub, held=80, cold=10, next=50, huge=101)
    fs = mount(limit="100MiB")
    load(fs, "cold")
    with never_over(fs, 100 * MIB):
        with weights(fs, "held").open("rb") as held:
            held.read()
            for name in ("next", "huge"):
                with fails(errno.ENOSPC):
                    weights(fs, name).open()
            assert cached(fs) == {"held", "cold"}
            assert "open or pinned" in fs.json("why", weights(fs, "next"), check=False)["cause"]
        load(fs, "next")
    assert "ENOSPC" in fs.log()


def test_room_promised_to_an_open_file_is_kept_for_it(mount, hub):
    publish(hub, old=50, new=80)
    fs = mount(limit="100MiB")
    load(fs, "old")
    with weights(fs, "new").open("rb") as promised:
        with fails(errno.ENOSPC):
            weights(fs, "old").open()
        assert promised.read() == content(80 * MIB, "new")


def test_a_header_read_evicts_nothing_for_bytes_that_it_does_not_fetch(mount, hub):
    publish(hub, old=70, new=90)
    fs = mount(limit="100MiB")
    load(fs, "old")
    with weights(fs, "new").open("rb") as file:
        file.read(1000)
    settled(fs)
    assert cached(fs) == {"old", "new"}


@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.parametrize(
    ("kind", "fault", "code"),
    [
        ("resolve", Status(403, {"X-Error-Code": "GatedRepo"}), errno.EACCES),
        ("cdn", Status(503), errno.EIO),
    ],
)
def test_a_file_that_never_comes_evicts_nothing(mount, hub, size, kind, fault, code):
    publish(hub, old=6, new=size)
    fs = mount(limit="9MiB", config='open_timeout = "0.5s"\nread_timeout = "0.5s"')
    load(fs, "old")
    hub.fault(kind, fault)
    with fails(code):
        weights(fs, "new").read_bytes()
    assert cached(fs) == {"old"}


@pytest.mark.parametrize("passthrough", [True, False])
@pytest.mark.parametrize("warm", [True, False])
def test_a_mapping_outlives_its_descriptor_eviction_and_an_outage(mount, hub, passthrough, warm):
    publish(hub, mapped=40, a=40, b=40)
    fs = mount(limit="100MiB", passthrough=passthrough)
    if warm:
        load(fs, "mapped")
    with mapper(weights(fs, "mapped"), gated=True) as child:
        assert child.stdout.readline() == "mapped\n"
        for name in "abab":
            load(fs, name)
        assert fs.cli("rm", "acme/mapped", check=False).returncode == 8
        outage = hub.fault("any", Status(503))
        threading.Timer(2, outage.clear).start()
        assert hashes(child) == [sha(content(40 * MIB, "mapped"))]
    assert (outage.hits > 0) != warm
    eventually(lambda: fs.json("rm", "acme/mapped", check=False)["freed"] > 40 * MIB)


def test_a_pin_outlives_pressure_and_a_restart(mount, hub):
    publish(hub, pinned=40, a=40, b=40, large=70)
    fs = mount(limit="100MiB")
    fs.cli("pin", "acme/pinned")
    fs.kill()
    fs.restart()
    for name in "ab":
        load(fs, name)
    assert cached(fs) == {"pinned", "b"}
    with fails(errno.ENOSPC):
        weights(fs, "large").open()
    fs.cli("unpin", "acme/pinned")
    load(fs, "large")


def test_a_model_larger_than_the_limit_streams_shard_by_shard(mount, hub):
    files = shards(8, 25 * MIB)
    hub.commit("acme/large", files)
    fs = mount(limit="70MiB")
    with never_over(fs, 70 * MIB):
        for name, data in files.items():
            assert (fs.model("acme/large") / name).read_bytes() == data
    assert hub.sent() < 1.5 * 200 * MIB


def test_readers_of_many_models_stay_under_the_limit_together(mount, hub):
    names = [f"m{number}" for number in range(9)]
    publish(hub, **dict.fromkeys(names, 20))
    fs = mount(limit="90MiB")
    with never_over(fs, 90 * MIB):
        for _ in range(2):
            for start in range(0, 9, 3):
                group = names[start : start + 3]
                with mapper(*(weights(fs, name) for name in group)) as child:
                    assert hashes(child) == [sha(content(20 * MIB, name)) for name in group]
    settled(fs)
    assert fs.json("status")["reserved"] == 0


def test_a_lower_limit_applies_at_start_and_spares_files_that_are_not_ours(mount, hub):
    publish(hub, a=30, b=30)
    fs = mount()
    load(fs, "a")
    load(fs, "b")
    fs.stop()
    theirs = [fs.cache / folder / "notes.txt" for folder in (".", "blobs", "partial")]
    for file in theirs:
        file.write_text("mine")
    fs.limit = "40MiB"
    fs.start()
    assert cached(fs) == {"b"}
    assert [file.read_text() for file in theirs] == ["mine"] * 3


@pytest.fixture
def small_disk(mount):
    fs = mount(start=False, config='min_free = "10MiB"')
    with disk(fs.cache, "tmpfs", 100), fs:
        yield fs


def test_the_default_limit_fits_the_disk_and_keeps_the_floor(small_disk, hub):
    publish(hub, a=35, b=35, c=35)
    fs = small_disk
    assert fs.json("status")["limit"] == 90 * MIB
    for name in "abc":
        load(fs, name)
        assert free(fs.cache) >= 10 * MIB
    assert cached(fs) == {"b", "c"}


def test_rm_gives_the_disk_its_space_back(small_disk, hub):
    publish(hub, a=50)
    fs = small_disk
    load(fs, "a")
    load(fs, "a")
    settled(fs)
    fs.cli("rm", "acme/a")
    eventually(lambda: free(fs.cache) > 98 * MIB)


def test_a_disk_that_somebody_else_fills_refuses_new_files_and_serves_old_ones(small_disk, hub):
    publish(hub, old=10, new=30)
    fs = small_disk
    load(fs, "old")
    os.listdir(fs.model("acme/new"))
    settled(fs)
    with suppress(OSError):  # the daemon may write a little meanwhile
        (fs.cache / "theirs").write_bytes(bytes(free(fs.cache)))
    with fails(errno.ENOSPC):
        weights(fs, "new").open()
    assert "disk" in fs.json("why", weights(fs, "new"), check=False)["cause"]
    load(fs, "old")
    (fs.cache / "theirs").unlink()
    load(fs, "new")
