"""Node ids mean the same to the next daemon, in whatever order it is asked about them."""

import gc
import itertools

import pytest
import trio

from modelfs.cache import open_cache
from modelfs.config import Config
from modelfs.journal import Journal
from modelfs.kernel.nodes import Nodes, Stale
from modelfs.listing import Item, Listing
from modelfs.tree.place import Place

MAIN = ("models", "acme", "tiny", "main")
TEXT = Place(("hub", "version.txt"), text=b"1")


@pytest.fixture
def cache(tmp_path):
    with open_cache(Config(cache_dir=tmp_path, min_free=0), Journal()) as opened:
        yield opened


def revision(cache, digit):
    key = f"acme/tiny@{str(digit) * 40}"
    return trio.run(cache.catalog.add, key, False, 0, Listing([Item("file")]))


def next_daemon(cache):
    return Nodes(cache.catalog, Journal(cache.journal.descriptor))


def give(nodes, node):
    nodes.looked_up(node)
    nodes.commit()
    return node


def test_each_place_keeps_its_id_also_if_an_earlier_one_had_its_path(cache):
    old, new, nodes = revision(cache, 1), revision(cache, 2), next_daemon(cache)
    asks = [
        lambda nodes: nodes.of(Place(MAIN, new)).node(),
        lambda nodes: nodes.file(new, 1),
        lambda nodes: nodes.of(TEXT).node(),
        lambda nodes: nodes.pending(("models", "acme", "unknown")).node(),
    ]
    first = give(nodes, nodes.of(Place(MAIN, old)).node())
    ids = {ask: give(nodes, ask(nodes)) for ask in asks}
    assert next_daemon(cache).find(first)[0].revision is old
    nodes.forget(first, 1)
    nodes.commit()
    for order in itertools.permutations(asks):
        nodes = next_daemon(cache)
        assert nodes.text(ids[asks[2]]) == b"1"
        assert {ask: ask(nodes) for ask in order} == ids
        with pytest.raises(Stale):
            nodes.find(first)


def test_the_kernels_count_of_lookups_outlasts_a_daemon(cache):
    nodes = next_daemon(cache)
    node = give(nodes, give(nodes, nodes.of(TEXT).node()))
    for _ in range(2):
        assert next_daemon(cache).find(node)[0].place == TEXT
        (nodes := next_daemon(cache)).forget(node, 1)
        nodes.commit()
    with pytest.raises(Stale):
        next_daemon(cache).find(node)


def test_a_revision_that_turned_private_and_was_removed_stays_private(cache):
    nodes = next_daemon(cache)
    node = give(nodes, nodes.of(Place(MAIN, revision(cache, 1))).node())
    nodes = next_daemon(cache)
    cache.catalog.restrict("acme/tiny", "1" * 40, True)
    cache.catalog.forget(*cache.catalog.revisions.values())
    gc.collect()
    assert nodes.find(node)[0].place.restricted
