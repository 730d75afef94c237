"""The cache with no daemon around it: what its index outlives, and what a start makes of it."""

import hashlib
import itertools
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

from modelfs.cache import catalog, open_cache
from modelfs.cache.blob import BLOCK
from modelfs.cache.catalog import Ref
from modelfs.config import Config
from modelfs.digest import Digest
from modelfs.engines.registry import Registry
from modelfs.engines.spec import Spec, Tools
from modelfs.journal import Journal
from modelfs.listing import Item, Listing
from modelfs.transfer.attempt import Attempt
from tests.support.readers import MIB, content

SPEC = Spec("e" * 64, "upper", {}, Tools("r", "1", "x", None), {}, None, "acme/0", "0" * 40, {})


def digest_of(data):
    return Digest.of("sha256", hashlib.sha256(data).hexdigest(), len(data))


def put(cache, name, *, size=10, private=False, pinned=False):
    """A cached revision of one file."""
    data, key = content(size, name), f"acme/{name}@{'0' * 40}"
    digest = digest_of(data)
    revision = trio.run(cache.catalog.add, key, private, 0, Listing([Item("a", size, digest)]))
    cache.catalog.save(Ref(revision.repo, "main", revision, 1))
    (made := cache.store.folder / "staging/made").write_bytes(data)
    cache.store.adopt(digest, made)
    trio.run(cache.store.save, cache.store.blobs[digest])
    cache.entries.pin(cache.entries.link(key, digest), pinned)
    return revision


def precious(cache):
    found = {}
    for key, revision in cache.catalog.revisions.items():
        listing, entry = cache.catalog.listing(revision), cache.entries.by_key.get(key)
        if revision.restricted or (entry and entry.pinned):
            refs = {(ref.name, ref.rev) for ref in revision.refs}
            safe = [file.digest in cache.entries.protected for file in listing.files]
            found[key] = revision.restricted, listing.files, refs, safe
    engines = Registry(cache).engines.values()
    return found, [(engine.spec, engine.state) for engine in engines], set(cache.store.blobs)


@pytest.fixture
def config(tmp_path):
    return Config(cache_dir=tmp_path / "cache", min_free=0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with open_cache(Config(cache_dir=folder, min_free=0), Journal()) as cache:
        for number in range(40):
            put(cache, number, private=number % 5 == 0, pinned=number % 7 == 0)
        Registry(cache).add(SPEC, True, replace=False)
        trio.run(cache.index.flush)
        return folder, precious(cache)


@pytest.fixture
def expected(original, config):
    shutil.copytree(original[0], config.cache_dir)
    return original[1]


def edit(config, script):
    with closing(sqlite3.connect(config.cache_dir / "index.db")) as index:
        index.executescript(script)


def recovers(config, expected):
    """Gives the number of revisions. The second start finds the index sound again."""
    for _ in range(2):
        with open_cache(config, Journal()) as cache:
            assert precious(cache) == expected
            assert trio.run(cache.index.audit) == 0
            count = len(cache.catalog.revisions)
    return count


@pytest.mark.parametrize("size", [None, 0, 50, 5000, 30_000])
def test_an_index_that_is_garbage_or_cut(config, expected, size):
    index = config.cache_dir / "index.db"
    index.write_bytes(content(70_000) if size is None else index.read_bytes()[:size])
    recovers(config, expected)


def test_any_damaged_page_costs_no_more_than_its_rows(config, expected):
    index, chance = config.cache_dir / "index.db", random.Random(0)
    sound, counts = index.read_bytes(), []
    for start in range(0, len(sound), 4096):
        index.write_bytes(sound[:start] + chance.randbytes(4096) + sound[start + 4096 :])
        counts.append(recovers(config, expected))
    assert counts.count(40) > len(counts) / 2


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE revisions SET listing = x'00'",
        "UPDATE revisions SET listing = 7, size = 'big'",
        "UPDATE revisions SET restricted = 0",
        "UPDATE revisions SET key = CAST(x'ff' AS TEXT) || key",
        "UPDATE entries SET pinned = 0",
        "UPDATE entries SET last_used = 'never'",
        "UPDATE refs SET revision = 'nowhere'",
        "UPDATE engines SET spec = '{}'",
        "UPDATE engines SET state = '{\"restricted\": false}'",
        "INSERT INTO engines VALUES ('x', 'y', 'z', x'')",
        "INSERT INTO uses VALUES (1, x'ff00'), ('a b', 'c d')",
        "INSERT INTO config_pins VALUES (x'ff', 5)",
        "DELETE FROM refs",
        "DELETE FROM entries",
        "DELETE FROM uses",
        "DROP TABLE revisions",
        "PRAGMA user_version = 0",
    ],
)
def test_bad_rows(config, expected, script):
    edit(config, script)
    recovers(config, expected)
    with open_cache(config, Journal()) as cache:
        assert cache.index.read("SELECT * FROM config_pins") == []


def test_damage_that_only_a_later_write_meets(config, expected):
    index = config.cache_dir / "index.db"
    with open_cache(config, Journal()) as cache:
        with index.open("r+b") as file:
            file.seek(4096)
            file.write(content(index.stat().st_size - 4096))
        assert precious(cache) == expected
        put(cache, "late")
        trio.run(cache.index.flush)
        expected = precious(cache)
    assert recovers(config, expected) == 41


def test_lost_records_are_written_again_and_spent_ones_go(config, expected):
    records = sorted((config.cache_dir / "records").iterdir())
    records[0].unlink()
    records[1].write_bytes(b"garbage")
    with open_cache(config, Journal()) as cache:
        assert trio.run(cache.index.audit) == 1
        cache.entries.pin(cache.entries.by_key[f"acme/7@{'0' * 40}"], False)
        expected = precious(cache)
    assert len(os.listdir(config.cache_dir / "records")) == len(records) - 1
    (config.cache_dir / "index.db").unlink()
    recovers(config, expected)


def test_an_index_that_went_back_in_time_opens_nothing_private(config, expected):
    old = (config.cache_dir / "index.db").read_bytes()
    with open_cache(config, Journal()) as cache:
        cache.catalog.restrict("acme/1", "0" * 40, True)
        expected = precious(cache)
    (config.cache_dir / "index.db").write_bytes(old)
    assert recovers(config, expected) == 40


@pytest.mark.parametrize("blocks", [[2], [1], [0, 1, 2], [2, 0]])
def test_blocks_that_outlived_a_crash_count_as_present_and_unsaved(config, blocks):
    data = content(2 * BLOCK + 1)
    with open_cache(config, journal := Journal()) as cache:
        blob = cache.store.begin(digest := digest_of(data))
        with open(blob.path, "r+b") as file:
            file.write(data)
        for block in blocks:
            cache.store.land(blob, block)
    with open_cache(config, Journal(journal.descriptor)) as cache:
        blob, present = cache.store.blobs[digest], set(blocks)
        attempt = Attempt(blob)
        assert (blob.unsaved, attempt.free) == (len(present), 3 - len(present))
        assert not blob.has(range(3)) and not blob.verified
        trio.run(attempt.hash_more)
        assert attempt.matches() == (len(present) == 3)
        attempt.file.close()
    with open_cache(config, Journal()) as cache:
        assert not cache.store.blobs and not os.path.exists(blob.path)


def test_only_resize_evicts_and_it_spares_holds(config):
    with open_cache(config, Journal()) as cache:
        keys = [put(cache, name, size=3 * MIB).key for name in "abc"]
    with open_cache(
        Config(cache_dir=config.cache_dir, limit=5 * MIB, min_free=0), Journal()
    ) as cache:
        assert len(cache.store.blobs) == 3
        cache.entries.hold(keys[0], *cache.entries.by_key[keys[0]].files, "", 0)
        cache.budget.resize(8 * MIB, 0)
        assert (cache.budget.limit, set(cache.entries.by_key)) == (8 * MIB, {keys[0], keys[2]})
        cache.budget.resize(8 * MIB, 1 << 60)
        assert set(cache.entries.by_key) == {keys[0]}


def test_many_entries_are_ranked_once_and_still_go_coldest_first(config, monkeypatch):
    with open_cache(config, Journal()) as cache:
        keys = [put(cache, number).key for number in range(150)]
        trio.run(cache.index.flush)
        monkeypatch.setattr("modelfs.cache.budget._RANKING_LASTS", 60)
        monkeypatch.setattr(cache.store, "overhead", int)
        monkeypatch.setattr("modelfs.telemetry.files.share", lambda _: 0)
        rank, calls = cache.budget.first_to_go, itertools.count()
        cache.budget.first_to_go = lambda entries: (next(calls), rank(entries))[1]
        cache.budget.resize(cache.store.used + MIB, 0)
        cache.entries.touch(keys[5])
        for _ in range(9):
            cache.budget.resize(cache.store.used + MIB, 0)
        assert set(keys) - set(cache.entries.by_key) == set(keys[:11]) - {keys[5]}
        assert next(calls) == 1


def test_only_the_latest_revisions_without_files_are_remembered(config, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_UNUSED", 2)
    with open_cache(config, Journal()) as cache:
        cached, evicted = put(cache, "cached"), put(cache, "evicted")
        cache.entries.clear(cache.entries.by_key[evicted.key])
        for number in range(4):
            trio.run(cache.catalog.add, f"acme/{number}@0", False, 0, Listing([]))
        assert set(cache.catalog.revisions) == {cached.key, "acme/1@0", "acme/2@0", "acme/3@0"}
