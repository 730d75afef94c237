"""What is fetched ahead of a reader of many files."""

import os
import random

import pytest

from modelfs.listing import Item, Listing
from modelfs.selection import siblings
from modelfs.tree.in_order import InOrder
from modelfs.tree.shard_sets import Load
from tests.support.readers import MIB, content, run, settled, shards

TINY = {f"part{n // 70}/{n:04}.json": content(1000, n) for n in range(200)}


def fetched(hub):
    return {request.file for request in hub.requests if request.kind == "resolve"}


def test_files_are_fetched_ahead_of_a_reader_who_goes_in_order(mount, hub):
    hub.commit("acme/data", TINY)
    fs = mount(config="connections = 12")
    folder, names = fs.model("acme/data"), list(TINY)
    assert run("find", folder, "-ls").returncode == 0
    assert not fetched(hub)
    for done, ahead in [(15, 0), (16, 16), (100, None)]:
        for name in names[:done]:
            assert (folder / name).read_bytes() == TINY[name]
        settled(fs)
        assert fetched(hub) == set(names[: len(fetched(hub))])
        assert len(fetched(hub)) - done in (range(18, 25) if ahead is None else [ahead])
    assert run("cat", *(folder / name for name in names)).stdout == b"".join(TINY.values())
    assert hub.count("resolve") == len(TINY)


def test_a_reader_in_another_order_gets_only_what_it_opens(mount, hub):
    hub.commit("acme/data", TINY)
    fs = mount()
    names = random.Random(0).sample(list(TINY), 60)
    for name in names:
        (fs.model("acme/data") / name).read_bytes()
    settled(fs)
    assert fetched(hub) == set(names)


def test_small_shards_stay_ahead_of_cached_opens_and_bring_no_other_file(mount, hub):
    wanted = shards(40, 1000)
    hub.commit("acme/small", wanted | shards(40, 1000, "other-{:05}-of-{:05}.safetensors"))
    fs = mount()
    paths = [fs.model("acme/small") / name for name in wanted]
    for path in paths[:4]:
        os.close(os.open(path, os.O_RDONLY))
        settled(fs)
    assert len(fetched(hub)) == 4 + 12
    assert [path.read_bytes() for path in paths] == list(wanted.values())
    settled(fs)
    assert fetched(hub) == set(wanted)


def windows(sizes, order, cold=True):
    """For each open, all that has been opened and all that has entered a window."""
    listing, runs = Listing(Item(path, size) for path, size in sizes.items()), InOrder(48)
    opened, ahead = set(), []
    for path in order:
        opened.add(path)
        number = listing.find(path.split("/"))
        ahead += [item.path for item in runs.opened("r", listing, number, cold=cold)]
        yield opened, ahead


@pytest.mark.parametrize("seed", range(10))
def test_waste_is_bounded_by_what_was_read(seed):
    numbers = random.Random(seed)
    choices = [0, 100, 5000, MIB, 5 * MIB]
    sizes = {
        f"{n // 9:03}/{n:04}.txt": numbers.choices(choices, [5, 50, 50, 3, 1])[0]
        for n in range(400)
    }
    for opened, ahead in windows(sizes, sizes):
        waste = set(ahead) - opened
        assert len(waste) <= min(48, len(opened))
        assert sum(map(sizes.get, waste)) <= sum(map(sizes.get, opened))
    assert len(ahead) == len(set(ahead)) > 300
    assert max(map(sizes.get, ahead)) <= MIB


def test_a_window_takes_no_other_kind_of_file_and_no_warm_reader_has_one():
    sizes = dict.fromkeys([*(f"{n:02}.json" for n in range(20)), "20.bin", "21.json"], 10)
    *_, (_, ahead) = windows(sizes, list(sizes)[:20])
    assert ahead == list(sizes)[16:20]
    *_, (_, ahead) = windows(sizes, sizes, cold=False)
    assert ahead == []


def test_two_readers_and_second_opens_do_not_break_a_run():
    names = [f"{n:03}.json" for n in range(200)]
    order = [name for n in range(16) for name in (names[n], names[100 + n], names[n])]
    *_, (_, ahead) = windows(dict.fromkeys(names, 10), order)
    assert ahead == names[16:32] + names[116:132]


def test_a_set_has_the_same_shards_as_selection_finds():
    shapes = ["m-{}-of-12.bin", "m-{}-of-12.pt", "m-{}-of-13.bin", "a/m-{}-of-12.bin", "{}of12"]
    paths = [shape.format(n) for shape in shapes for n in range(1, 13)]
    listing, load = Listing(map(Item, [*paths, "m-x", "m-1.bin"])), Load()
    for path in paths:
        assert load.set_of(path, listing).after(path, 99) == siblings(path, paths)
    assert load.set_of("m-1.bin", listing) is None


def test_each_of_very_many_shards_is_anticipated_once():
    paths = [f"m-{n:06}-of-100000.bin" for n in range(100_000)]
    listing, load = Listing(map(Item, paths)), Load()
    order = paths[-10:] + paths[:-10]
    ahead = [it for path in order for it in load.set_of(path, listing).opened(path, indexed=False)]
    assert ahead == order[2:]
