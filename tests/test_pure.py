"""Properties of the decisions that need no mount: ranges, eviction, listings, names and ids."""

import tempfile
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfs import names
from modelfs.cache import eviction, open_cache
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.errors import Corrupt
from modelfs.journal import Journal
from modelfs.kernel.nodes import Nodes, Stale, inode_number
from modelfs.listing import ROOT, Item, Listing
from modelfs.transfer import plan
from modelfs.tree.models import Reading, readings
from modelfs.tree.place import Place

# Ranges

block_maps = st.lists(st.integers(0, 1), min_size=1, max_size=40).map(bytearray)
range_sizes = st.sampled_from([1, 2, 4, 8])


@given(block_maps, range_sizes, st.data())
def test_a_range_is_the_longest_free_run_in_its_window(taken, size, data):
    block = data.draw(st.integers(0, len(taken) - 1))
    taken[block] = 0
    blocks = plan.around(taken, block, size)
    window = [n for n in range(len(taken)) if n // size == block // size]
    assert block in blocks and set(blocks) <= set(window)
    assert not any(taken[n] for n in blocks)
    assert all(taken[n] for n in (blocks.start - 1, blocks.stop) if n in window)


@given(block_maps, st.data())
def test_ranges_ask_for_each_missing_block_once_in_any_order(taken, data):
    missing, asked = [n for n, here in enumerate(taken) if not here], []
    for block in data.draw(st.permutations(missing)):
        if not taken[block]:
            blocks = plan.around(taken, block, data.draw(range_sizes))
            taken[blocks.start : blocks.stop] = b"\1" * len(blocks)
            asked += blocks
    assert sorted(asked) == missing


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 256), st.floats(0, 2e10))
def test_ranges_shrink_as_the_work_runs_out(remaining, more, connections, rate):
    small, large = (plan.range_size(n, connections, rate) for n in (remaining, remaining + more))
    assert plan.MIN_RANGE <= small <= large <= plan.MAX_RANGE
    assert large % small == 0  # so that windows of different sizes line up


def test_ranges_grow_with_the_link():
    sizes = [plan.range_size(100_000, 24, rate) for rate in (1e6, 400e6, 1e9, 12e9)]
    assert sizes == [8, 8, 16, 32]


def test_a_fast_link_fills_several_files_at_once():
    assert [plan.requests_a_file(24, rate) for rate in (4e8, 1.5e9, 5e9, 5e10)] == [24, 8, 3, 1]


@given(block_maps, st.integers(-2, 12), st.data())
def test_a_run_onward_is_free_and_as_long_as_allowed(taken, most, data):
    block = data.draw(st.integers(0, len(taken) - 1))
    taken[block] = 0
    blocks = plan.onward(taken, block, most)
    assert blocks.start == block and 1 <= len(blocks) <= max(1, most)
    assert not any(taken[n] for n in blocks)
    assert len(blocks) >= most or blocks.stop == len(taken) or taken[blocks.stop]


def test_nothing_is_fetched_ahead_of_no_read_and_little_ahead_of_a_header():
    ahead = [plan.look_ahead(blocks) for blocks in range(20)]
    assert ahead == sorted(ahead)
    assert ahead[0] == 0 and ahead[2] <= 16


# Eviction


@st.composite
def caches(draw):
    """Groups, coldest first; each file's size; and the files that something else keeps."""
    sizes = draw(st.lists(st.integers(1, 50), min_size=1, max_size=8))
    files = st.integers(0, len(sizes) - 1)
    groups = draw(st.lists(st.lists(files, unique=True), max_size=6))
    return list(enumerate(groups)), sizes, draw(st.sets(files, max_size=2))


def freed_by(victims, groups, sizes, kept):
    staying = kept.union(*(group[1] for group in groups if group not in victims))
    return {file for _, files in victims for file in files} - staying


@given(caches(), st.integers(0, 200))
def test_eviction_frees_what_it_says_from_the_fewest_coldest_groups(cache, need):
    groups, sizes, kept = cache

    def owners(file):
        return sum(file in files for _, files in groups) + (file in kept)

    def gain(victims):
        return sum(sizes[file] for file in freed_by(victims, *cache))

    victims, freed = eviction.choose(groups, need, sizes.__getitem__, owners)
    prefixes = [groups[:count] for count in range(len(groups) + 1)]
    enough = next((prefix for prefix in prefixes if gain(prefix) >= need), groups)
    assert freed == gain(victims) == gain(enough)
    gone = freed_by(enough, *cache)
    assert victims == [group for group in enough if not group[1] or gone & set(group[1])]


# Listings

components = st.text("ab.é -", min_size=1, max_size=3).filter(lambda part: part not in (".", ".."))
paths = st.lists(components, min_size=1, max_size=3).map("/".join)
digests = st.binary(min_size=32, max_size=32).map(lambda raw: Digest.of("sha256", raw.hex(), 7))


@st.composite
def trees(draw):
    found = draw(st.lists(paths, unique=True, min_size=1, max_size=12))
    leaves = [path for path in found if not any(other.startswith(f"{path}/") for other in found)]
    return [Item(path, 7, draw(st.none() | digests)) for path in leaves]


@given(trees())
def test_a_listing_holds_its_files_and_their_folders_and_no_more(files):
    listing = Listing(files)
    for file in files:
        number = listing.find(file.path.split("/"))
        assert listing.items[number] == file and not listing.is_folder(number)
        assert listing.find([*file.path.split("/"), "a"]) is None
    folders = {str(up) for file in files for up in Path(file.path).parents[:-1]}
    assert {listing.items[n].path for n in listing.children if n != ROOT} == folders
    assert len(listing.items) == 1 + len(folders) + len(files)
    assert listing.masked == any(file.digest is None for file in files)


@given(trees(), st.data())
def test_numbers_outlast_another_order_the_index_and_unmasking(files, data):
    listing = Listing(files)
    assert Listing(data.draw(st.permutations(files))).items == listing.items
    assert Listing.unpack(listing.pack()).items == listing.items
    assert Listing(Item(file.path) for file in files).children == listing.children


@given(trees(), st.sampled_from(["", ".", "..", "a\0", "\udcff", "é" * 128]), st.data())
def test_one_bad_component_refuses_the_listing(files, bad, data):
    parts = data.draw(st.lists(components, max_size=2))
    parts.insert(data.draw(st.integers(0, len(parts))), bad)
    with pytest.raises(Corrupt):
        Listing([*files, Item("/".join(parts))])


@given(trees(), st.sampled_from(["", "/below"]))
def test_a_path_that_means_two_things_refuses_the_listing(files, suffix):
    with pytest.raises(Corrupt):
        Listing([*files, Item(files[0].path + suffix)])


# Names

id_parts = st.text("aB1_.-", min_size=1, max_size=5).filter(names.is_id_part)
repos = st.lists(id_parts, min_size=1, max_size=2).map("/".join)
revs = st.just("main") | st.text("a2F%/@#. é", min_size=1, max_size=6).filter(names.is_rev)


@given(repos, revs)
def test_both_spellings_of_a_revision_read_back(repo, rev):
    for path in (f"{repo}/{names.encode(rev)}", f"{repo}@{names.encode(rev)}"):
        assert Reading(repo, rev) in readings(tuple(path.split("/")))


@given(id_parts, id_parts, revs)
def test_a_full_path_has_one_reading(owner, name, rev):
    assert readings((owner, name, names.encode(rev))) == [Reading(f"{owner}/{name}", rev)]


@given(id_parts, id_parts)
def test_two_names_are_likeliest_a_repo_unless_the_second_is_main_or_a_commit(first, second):
    assert readings((first, second))[0] == Reading(f"{first}/{second}")
    for rev in ("main", "0" * 40):
        assert readings((first, rev))[0] == Reading(first, rev)


junk = st.lists(st.sampled_from(["a", ".", "@", "%2F", "%2e", "%00", "%ff", "\udcff", "?", "-"]))


@given(st.lists(junk.map("".join), min_size=1, max_size=4))
def test_no_reading_could_leave_its_place_in_a_url(parts):
    for reading in readings(tuple(parts)):
        assert names.is_repo_id(reading.name)
        pieces = f"{reading.name}/{reading.rev or 'main'}".encode().split(b"/")
        assert not any(piece in (b"", b".", b"..") or b"\0" in piece for piece in pieces)


@given(id_parts, id_parts, st.sampled_from([".git", ".Trash", ".Trash-1000", ".hidden"]))
def test_dot_names_have_no_reading_at_any_depth(owner, name, dotted):
    assert [readings((*above, dotted)) for above in ((), (owner,), (owner, name))] == [[], [], []]


# Node ids


def meaning(nodes, node):
    anchor, item = nodes.find(node)
    return anchor.place.path, anchor.revision and anchor.revision.key, item


def visit(nodes, revision, rev, pending):
    """The ids that the kernel gets on its way to each item, as the handlers make them."""
    path = ("models", *revision.repo.split("/"), names.encode(rev))
    places = [Place(path[:depth]) for depth in range(1, len(path))] + [Place(path, revision)]
    for place in places:
        if pending:
            nodes.pending(place.path)
        yield (anchor := nodes.of(place)).node()
    yield anchor.node(1)
    yield nodes.file(revision, 2)


@settings(max_examples=20)
@given(st.dictionaries(repos, st.tuples(revs, st.booleans()), min_size=1, max_size=4))
def test_node_ids_mean_the_same_to_the_next_daemon(visits):
    listing = Listing([Item("folder/file")])
    with tempfile.TemporaryDirectory() as folder:
        config = Config(cache_dir=Path(folder), min_free=0)
        with open_cache(config, journal := Journal()) as cache:
            nodes, ids = Nodes(cache.catalog, journal), {}
            for repo, (rev, pending) in visits.items():
                key = f"{repo}@{'0' * 40}"
                revision = trio.run(cache.catalog.add, key, False, 0, listing)
                ids[key] = list(visit(nodes, revision, rev, pending and not ids))
                nodes.retire(ids[key][-1])
                ids[key].append(nodes.file(revision, 2))
                assert inode_number(ids[key][-1]) == ids[key][-2] != ids[key][-1]
            meanings = {node: meaning(nodes, node) for each in ids.values() for node in each}
            for node in meanings:
                nodes.looked_up(node)
            unseen = nodes.pending(("models", "never", "answered")).node()
            nodes.commit()
        for kept in (True, False):
            with open_cache(
                config, again := Journal(journal.descriptor if kept else None)
            ) as cache:
                nodes = Nodes(cache.catalog, again)
                assert not kept or {node: meaning(nodes, node) for node in meanings} == meanings
                for (key, before), (rev, _) in zip(ids.items(), visits.values(), strict=True):
                    after = visit(nodes, cache.catalog.revisions[key], rev, False)
                    assert list(map(inode_number, after)) == before[:-1]
                with pytest.raises(Stale):
                    nodes.find(unseen)
