"""The usage log's bounds and arithmetic, with no daemon."""

import json
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfs.telemetry import facts, files, hooks
from modelfs.telemetry.recorder import Recorder, Subject
from modelfs.telemetry.settings import is_tracking
from modelfs.telemetry.totals import Totals
from modelfs.units import GB, MIB

LOGS = (files.EVENTS, files.COMMANDS, files.OUTSIDERS)


def record(*happened):
    emitted = []
    recorder = Recorder(Totals(), lambda key: Subject(key.partition("@")[0], True), emitted.append)
    facts.queue.clear()
    facts.queue.extend(happened)
    recorder.catch_up(stopping=True)
    return recorder.totals, emitted


def block(digest, size, requested, arrived, entry="a/b@1"):
    return facts.Landed(entry, digest, f"{digest}.gguf", size, requested, arrived, awaited=True)


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in (folder, *folder.iterdir()))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(LOGS), st.integers(1, 200), st.integers(0, 600))))
def test_the_folder_keeps_within_its_share_and_keeps_the_newest_lines(batches):
    with tempfile.TemporaryDirectory() as cache:
        log, folder, written = files.Files(Path(cache)), Path(cache, files.FOLDER), []
        for name, count, width in batches:
            new = [[name, len(written) + number, "x" * width] for number in range(count)]
            written += new
            lines = [json.dumps(line).encode() + b"\n" for line in new]
            log.write(4 * MIB, {name: lines}, bytes(files.totals_room(4 * MIB)))
            assert on_disk(folder) + files.totals_room(4 * MIB) <= files.share(4 * MIB)
            text = "".join(path.read_text() for path in sorted(folder.glob(f"{name}*")))
            found = [json.loads(line) for line in text.splitlines()]
            assert found and found == [line for line in written if line[0] == name][-len(found) :]


def test_a_lower_limit_cuts_the_logs_and_keeps_the_totals_and_the_most_used(tmp_path):
    loads = [facts.Used(f"acme/model-{n}@1", 0, True) for n in (7, 7, *range(5000))]
    evictions = [facts.Evicted("a/b@1", {str(n): 5}) for n in range(5000)]
    totals, _ = record(*loads, *evictions)
    log, lines = files.Files(tmp_path), [b'{"n":%d}\n' % n for n in range(50_000)]
    log.write(100 * GB, dict.fromkeys(LOGS, lines), totals.pack(files.totals_room(100 * GB)))
    assert len(log.load().rows) == 5001

    log.shrink(4 * MIB, totals.pack(files.totals_room(4 * MIB)))
    assert on_disk(tmp_path / files.FOLDER) <= files.share(4 * MIB)
    left = (tmp_path / files.FOLDER / "events.jsonl").read_bytes().splitlines(keepends=True)
    assert left and left == lines[-len(left) :]
    kept = log.load()
    assert (kept.host.loads, kept.host.evicted_bytes) == (5002, 25_000)
    assert kept.rows["acme/model-7"].loads == 3


def test_requests_that_overlap_count_once_and_pauses_not_at_all():
    blocks = [block("x", 100, 0, 2), block("y", 100, 0, 3), block("x", 100, 10, 11)]
    totals, [fetch] = record(*blocks, facts.Used("a/b@1", 150, True))
    assert msgspec.structs.astuple(fetch) == ("a/b", "gguf", 2, 300, 4, 0)
    assert totals.host.saved_seconds == 2


def test_a_small_fetch_says_nothing_about_a_large_file():
    slow_config, weights = block("config", 10, 0, 1), facts.Used("a/b@1", 1000, True)
    assert record(slow_config, weights)[0].host.saved_seconds == 0
    other = block("weights", 1990, 0, 3, entry="c/d@1")
    assert record(slow_config, other, weights)[0].host.saved_seconds == 2


def test_only_the_bytes_that_were_evicted_come_back():
    evicted = facts.Evicted("a/b@1", {"header-only": 100})
    blocks = [block("header-only", 80, 0, 1), block("header-only", 80, 1, 2), block("new", 9, 2, 3)]
    totals, _ = record(evicted, *blocks)
    assert (totals.host.returns, totals.host.returned_bytes, totals.gone) == (1, 100, {})


def test_a_fault_in_a_hook_is_logged_once_and_reaches_no_caller(caplog):
    for _ in range(2):
        hooks.opened("a/b@1", "not a digest", 1, None)
    assert [record.message for record in caplog.records] == ["internal error in telemetry"]


@pytest.mark.parametrize("value", ["1", "on", "YES", "True", " true\r", "0", "false", "no", ""])
def test_the_words_that_turn_events_off(monkeypatch, value):
    monkeypatch.setenv("DO_NOT_TRACK", value)
    monkeypatch.setenv("MODELFS_DO_NOT_TRACK", "0")
    assert is_tracking() is (value in ("0", "false", "no", ""))
