"""What is fetched, in which requests and in which order."""

import os
import time
from contextlib import ExitStack

import pytest

from tests.support.hub import Stall
from tests.support.readers import (
    MIB,
    as_user,
    content,
    eventually,
    hashes,
    mapper,
    python,
    run,
    settled,
    sha,
    shards,
)

BIG = content(160 * MIB)


def ranges(hub):
    spans = (request.range[6:].split("-") for request in hub.requests if request.range)
    return [(int(first), int(last) + 1) for first, last in spans]


def test_requests_do_not_follow_scattered_page_faults(mount, hub):
    hub.commit("acme/big", {"model.safetensors": BIG})
    hub.shape(latency=0.05)
    with mapper(mount().model("acme/big") / "model.safetensors") as child:
        assert hashes(child) == [sha(BIG)]
    assert hub.sent() == len(BIG)
    assert hub.count("cdn") < 100  # of 560 pieces in 160 blocks


def test_many_ranks_fetch_each_byte_once_in_bounded_memory(mount, hub):
    files = shards(4, 60 * MIB)
    hub.commit("acme/big", files)
    fs = mount()
    with ExitStack() as stack:
        paths = [fs.model("acme/big") / name for name in files]
        ranks = [stack.enter_context(mapper(*paths, threads=16)) for _ in range(8)]
        for rank in ranks:
            assert hashes(rank) == list(map(sha, files.values()))
    assert hub.sent() == 240 * MIB
    assert (hub.count("api"), hub.count("resolve")) == (2, 4)
    assert fs.peak_rss() < 250e6


@pytest.mark.parametrize(
    "header",
    [
        "open(sys.argv[1], 'rb').read(100_000)",
        "mmap.mmap((f := open(sys.argv[1])).fileno(), 0, prot=mmap.PROT_READ)[:100_000]",
        "f = open(sys.argv[1], 'rb'); f.read(4); f.seek(-100_000, 2); f.read()",
    ],
    ids=["read", "mmap", "zip"],
)
def test_a_header_costs_a_few_mib_and_no_sibling(mount, hub, header):
    files = dict.fromkeys(shards(2, 1), BIG) | {"model-00002-of-00002.safetensors": BIG[1:]}
    hub.commit("acme/big", files)
    fs = mount()
    with python(f"import mmap, sys; {header}", fs.model("acme/big") / next(iter(files))) as child:
        assert child.wait() == 0
    settled(fs)
    assert 0 < hub.sent() <= 16 * MIB
    assert hub.sent("model-00002-of-00002.safetensors") == 0


def test_real_reading_fills_the_file_and_its_siblings_but_no_other_format(mount, hub):
    wanted = shards(3, 40 * MIB)
    others = shards(3, 5 * MIB, "pytorch_model-{:05}-of-{:05}.bin")
    others |= shards(3, 5 * MIB, "model.fp16-{:05}-of-{:05}.safetensors")
    others |= shards(3, 5 * MIB, "original/model-{:05}-of-{:05}.safetensors")
    hub.commit("acme/big", wanted | others | {"consolidated.safetensors": content(5 * MIB)})
    fs = mount()
    with (fs.model("acme/big") / next(iter(wanted))).open("rb") as file:
        file.read(16 * MIB)
    settled(fs)
    assert hub.sent() == 120 * MIB
    hub.stop()
    assert {name: (fs.model("acme/big") / name).read_bytes() for name in wanted} == wanted


def test_small_shards_are_anticipated_from_the_second_one(mount, hub):
    files = shards(20, MIB)
    hub.commit("acme/small", files)
    fs = mount()
    first, second, *_ = (fs.model("acme/small") / name for name in files)
    first.read_bytes()
    settled(fs)
    assert hub.sent() == MIB
    second.read_bytes()
    settled(fs)
    assert hub.sent() == 6 * MIB
    assert {name: (first.parent / name).read_bytes() for name in files} == files
    assert (hub.sent(), hub.count("resolve")) == (20 * MIB, 20)


def test_a_loader_that_holds_small_shards_open_gets_them_whole(mount, hub):
    files, large = shards(12, 12 * MIB), "model-00012-of-00012.safetensors"
    hub.commit("acme/many", files | {large: BIG})
    fs = mount()
    paths = [fs.model("acme/many") / name for name in files]
    with paths[0].open("rb"), paths[1].open("rb"), paths[2].open("rb"):
        eventually(lambda: hub.sent() >= 11 * 12 * MIB)
    settled(fs)
    assert hub.sent() - hub.sent(large) == 11 * 12 * MIB
    assert hub.sent(large) <= MIB
    hub.stop()
    assert [path.read_bytes() for path in paths[:11]] == list(files.values())[:11]


def test_a_scan_of_headers_fills_no_shard(mount, hub):
    files = shards(6, 24 * MIB)
    hub.commit("acme/many", files)
    fs = mount()
    for name, data in files.items():
        with (fs.model("acme/many") / name).open("rb") as file:
            assert file.read(100) == data[:100]
    settled(fs)
    assert max(map(hub.sent, files)) <= 16 * MIB


def test_a_sibling_that_was_due_soon_and_stalls_still_opens(mount, hub):
    files = shards(2, 20 * MIB)
    first, second = files
    hub.commit("acme/pair", files)
    fs = mount()
    stall = hub.fault("cdn", Stall(MIB), path=second)
    assert (fs.model("acme/pair") / first).read_bytes() == files[first]
    with (fs.model("acme/pair") / second).open("rb", buffering=0) as file:
        assert file.read(100) == files[second][:100]
        stall.cleared.set()
        assert file.read() == files[second][100:]


def test_content_is_shared_between_repos_and_revisions(mount, hub):
    weights = content(10 * MIB)
    hub.commit("acme/one", {"model.safetensors": weights})
    hub.commit("acme/one", {"model.safetensors": weights, "README.md": b"v2"}, branch="v2")
    hub.commit("other/two", {"copy.bin": weights})
    fs = mount()
    paths = [fs.model("acme/one", rev) / "model.safetensors" for rev in ("main", "v2")]
    with mapper(*paths, fs.model("other/two") / "copy.bin") as child:
        assert hashes(child) == [sha(weights)] * 3
    assert hub.sent() == len(weights)
    settled(fs)
    assert fs.json("rm", "acme/one")["freed"] == 0
    hub.stop()
    assert (fs.model("other/two") / "copy.bin").read_bytes() == weights


def test_a_reader_goes_ahead_of_a_prefetch(mount, hub):
    urgent = content(30 * MIB)
    hub.commit("acme/big", {"model.safetensors": BIG})
    hub.commit("acme/urgent", {"model.safetensors": urgent})
    hub.shape(total=60e6)
    fs = mount(config="connections = 2")
    script = "import os, sys; os.environ['MODELFS_MOUNT'] = sys.argv.pop(); import modelfs.__main__"
    with python(script, "prefetch", "acme/big", fs.path) as prefetch:
        eventually(hub.sent)
        assert (fs.model("acme/urgent") / "model.safetensors").read_bytes() == urgent
        during = [request.repo for request in hub.requests if request.kind == "cdn"]
        assert prefetch.wait() == 0
    assert during[during.index("acme/urgent") :].count("acme/big") <= 3


def test_the_bandwidth_cap_is_not_exceeded(mount, hub):
    weights = content(20 * MIB)
    hub.commit("acme/tiny", {"model.safetensors": weights})
    fs = mount(config='bandwidth = "10MB/s"')
    began = time.monotonic()
    assert (fs.model("acme/tiny") / "model.safetensors").read_bytes() == weights
    assert len(weights) / (time.monotonic() - began) < 10.5e6


def test_a_second_user_finishes_what_a_killed_one_began(mount, hub):
    weights = content(40 * MIB)
    hub.commit("acme/tiny", {"model.safetensors": weights})
    hub.shape(total=20e6)
    path = mount().model("acme/tiny") / "model.safetensors"
    assert run(*as_user(1234), "timeout", "-sKILL", "0.7", "cat", path).returncode != 0
    assert 0 < hub.sent() < len(weights)
    assert run(*as_user(4321), "sha256sum", path).stdout.split()[0].decode() == sha(weights)
    assert hub.sent() == len(weights)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_download_resumes_after_the_daemon_ends(mount, hub, how):
    hub.commit("acme/big", {"model.safetensors": BIG})
    hub.shape(total=60e6)
    fs = mount(config="connections = 2")
    path = fs.model("acme/big") / "model.safetensors"
    with python("import sys; open(sys.argv[1], 'rb').read()", path):
        eventually(lambda: hub.sent() > 110 * MIB)
        getattr(fs, how)()
    assert os.listdir(fs.cache / "blobs") == []
    hub.shape()
    hub.reset_counts()
    fs.restart()
    assert path.read_bytes() == BIG
    assert 0 < sum(last - first for first, last in ranges(hub)) < 110 * MIB


def test_rm_of_the_repo_that_began_a_shared_download_leaves_nothing_behind(mount, hub):
    weights = content(40 * MIB)
    for repo in ("acme/first", "acme/second"):
        hub.commit(repo, {"model.safetensors": weights})
    fs = mount()
    first = (fs.model("acme/first") / "model.safetensors").open("rb")
    with (fs.model("acme/second") / "model.safetensors").open("rb") as second:
        first.close()
        fs.cli("rm", "acme/first")
        assert second.read() == weights
    settled(fs)
    assert fs.json("rm", "acme/second")["freed"] > len(weights)
    assert os.listdir(fs.cache / "blobs") == []
