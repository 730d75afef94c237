"""Many files, many revisions and huge files behave as few and small ones do, up to the limits."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from modelfs import mounts
from modelfs.cache.unpacked import Unpacked
from modelfs.control import client, messages
from modelfs.digest import MAX_SIZE
from modelfs.errors import Corrupt
from modelfs.listing import MAX_FILES, MAX_ITEMS, Item, Listing
from tests.support import crowd, tampering
from tests.support.disks import disk
from tests.support.readers import MIB, fails, run, settled

FILES = 5000
REVISIONS = 300


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
def test_a_repo_of_thousands_of_files_is_an_ordinary_folder(mount, hub, flat):
    hub.commit("acme/many", files := crowd.small_files(FILES, flat=flat))
    fs = mount()
    folder = fs.model("acme/many")
    found = run("find", folder, "-type", "f", "-printf", "%P %s\n").stdout.decode().splitlines()
    assert sorted(found) == sorted(f"{path} {len(data)}" for path, data in files.items())
    assert hub.sent() == 0

    paths = list(files)[100:130]
    assert [(folder / path).read_bytes() for path in paths] == [files[path] for path in paths]
    settled(fs)
    fetched = {request.file for request in hub.requests if request.file}
    assert len(paths) <= len(fetched) <= 5 * len(paths)  # four shards ahead for each
    for holder in (folder, (folder / paths[0]).parent):
        assert int(os.getxattr(holder, "user.modelfs.cached")) == hub.sent()
    if not flat:  # its name begins with that of the folder that was read
        assert os.getxattr(folder / "folder-10", "user.modelfs.cached") == b"0"


def test_many_revisions_are_listed_read_and_evicted_coldest_first(mount, hub):
    fs = mount(start=False, kept=True, config="")
    crowd.fill_cache(fs.cache, REVISIONS)
    fs.start()
    repos = [crowd.repo_name(number) for number in range(REVISIONS)]
    found = run("find", fs.path / "models", "-name", "vocab.json", "-printf", "%P\n").stdout
    assert sorted(found.decode().split()) == sorted(f"{repo}/main/vocab.json" for repo in repos)
    assert len(os.listdir(fs.path / "hub")) == REVISIONS

    fs.replace(signal.SIGKILL)
    fs.cli("pin", repos[0])
    fs.reload(f"limit = {fs.json('status')['used'] * 3 // 4}")
    left = {model["repo"] for model in fs.json("ls") if model["cached"] == model["size"]}
    assert 1 < len(left) < REVISIONS
    assert left == {repos[0], *repos[REVISIONS - len(left) + 1 :]}
    for name in crowd.FILES:
        assert (fs.model(repos[0]) / name).read_bytes() == crowd.content(0, name)
    assert hub.count() == 0

    for repo in repos[10:20]:
        fs.cli("rm", repo)
    assert "owner-1" not in os.listdir(fs.path / "models")
    assert len(os.listdir(fs.path / "models/owner-2")) == 10


def test_a_shared_file_is_reserved_for_as_long_as_any_owner_is_pinned(mount):
    fs = mount(start=False)
    crowd.fill_cache(fs.cache, 20)
    fs.start()
    reserved = []
    for command, number in (("pin", 3), ("pin", 7), ("unpin", 3), ("unpin", 7)):
        fs.cli(command, crowd.repo_name(number))
        (fs.model(crowd.repo_name(12)) / "vocab.json").read_bytes()
        settled(fs)
        reserved.append(fs.json("status")["reserved"] // 8192)
    assert reserved == [5, 9, 5, 0]


def test_evicted_revisions_that_share_a_pinned_file_leave_the_index(mount):
    fs = mount(start=False, config="")
    crowd.fill_cache(fs.cache, REVISIONS)
    fs.start().cli("pin", crowd.repo_name(0))
    for name in set(crowd.FILES) - {"vocab.json"}:
        fs.cli("rm", fs.model(crowd.repo_name(1)) / name)
    fs.reload(f"limit = {fs.json('status')['used'] * 3 // 4}")
    whole = [model for model in fs.json("ls") if model["cached"] == model["size"]]
    assert fs.json("status")["models"] == len(whole) < REVISIONS - 1
    assert (fs.model(crowd.repo_name(0)) / "vocab.json").read_bytes() == b"vocab.json of 0"


def test_cached_reads_do_not_load_the_hubs_client(mount, hub):
    fs = mount(start=False, env={"PYTHONPROFILEIMPORTTIME": "1"})
    crowd.fill_cache(fs.cache, 1)
    fs.start()
    assert (fs.model(crowd.repo_name(0)) / "vocab.json").read_bytes()
    assert "trio" in fs.log()
    assert "huggingface_hub.utils" not in fs.log() and "httpx2" not in fs.log()
    hub.commit("acme/tiny", {"config.json": b"{}"})
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"
    assert "httpx2" in fs.log()


@pytest.mark.parametrize("size", [500 * 10**9, MAX_SIZE], ids=["500 GB", "the most"])
def test_a_huge_file_costs_what_is_read_of_it(mount, hub, size):
    fs = mount(start=False, limit="5TB", kept=True)
    marks = crowd.commit_sparse(hub, "acme/huge", fs.root / "model.bin", size)
    with disk(fs.cache, "tmpfs", 8 << 20), fs, open(fs.model("acme/huge") / "model.bin") as file:
        assert os.fstat(file.fileno()).st_size == size
        for at, mark in marks.items():
            assert os.pread(file.fileno(), len(mark), at) == mark
            fs.replace(signal.SIGUSR2)
        assert hub.sent() < 48 * MIB and fs.disk_usage() < 64 * MIB and fs.peak_rss() < 200 * MIB


def test_a_file_that_cannot_fit_is_refused_before_any_fetch(mount, hub):
    fs = mount(limit="1GB")
    crowd.commit_sparse(hub, "acme/huge", fs.root / "model.bin", 500 * 10**9)
    with fails(errno.ENOSPC):
        open(fs.model("acme/huge") / "model.bin").close()
    assert "no room for 500" in fs.log() and hub.count("resolve") == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": MAX_SIZE + 1}, "a file over 4 TiB"),
        ({"path": "a/" * 1024 + "b"}, "a path over 2,048 bytes"),
        ({"path": "é" * 128}, "a name over 255 bytes"),
    ],
)
def test_a_listing_past_a_limit_is_refused_with_the_limit(mount, hub, change, words):
    hub.commit("acme/odd", {"config.json": b"{}"})
    hub.edit_tree = lambda entries: [entry | change for entry in entries]
    fs = mount()
    with fails(errno.EIO):
        os.listdir(fs.model("acme/odd"))
    assert words in fs.cli("why", "acme/odd", check=False).stdout


@pytest.mark.deadline(300)
def test_a_listing_is_not_read_past_the_most_files(mount, hub):
    hub.commit("acme/odd", {"config.json": b"{}"})
    entries, hub.page_size = [], MAX_FILES // 2 + 1
    hub.edit_tree = lambda tree: entries or tree
    [entry] = next(iter(hub.repo("acme/odd").commits.values())).tree(masked=False)
    entries += (entry | {"path": str(number)} for number in range(3 * hub.page_size))
    fs = mount()
    with fails(errno.EIO):
        os.stat(fs.model("acme/odd"))
    assert "over 250,000 files" in fs.log() and hub.count("tree") == 2


def test_a_listing_of_too_many_folders_is_refused():
    with pytest.raises(Corrupt, match="over 1,048,575 files and folders"):
        Listing(Item(f"{number}/{'a/' * 50}b") for number in range(MAX_ITEMS // 50))


def test_a_large_listing_is_not_unpacked_again_after_a_hundred_small_ones():
    unpacked = Unpacked()
    large, small = Listing(Item(str(n)) for n in range(FILES)).pack(), Listing([Item("a")]).pack()
    first = unpacked.get("large", large)
    for number in range(100):
        unpacked.get(str(number), small)
    assert unpacked.get("large", large) is first
    assert unpacked.get("large", small).files == [Item("a")]


def test_the_daemon_answers_during_a_long_removal(mount, hub):
    hub.commit("acme/many", files := crowd.small_files(100, flat=True))
    fs = mount(command_prefix=tampering.slowed("cache.store:Store.remove", 0.05))
    fs.cli("prefetch", "acme/many")
    folder, seen = os.open(fs.model("acme/many"), os.O_RDONLY), set()
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(fs.cli, "rm", "acme/many")
        while not wait([removal], 0.1).done:
            seen.add(int(os.getxattr(folder, "user.modelfs.cached")))
        removal.result()
    os.close(folder)
    assert seen - {0, sum(map(len, files.values()))} and fs.json("ls") == []


def test_the_daemon_answers_while_a_prefetch_takes_its_holds(mount, hub):
    hub.commit("acme/many", crowd.small_files(300, flat=True))
    fs = mount(command_prefix=tampering.slowed("cache.entries:Entries.hold", 0.01))
    daemon, seen = client.Client(mounts.mount_holding(fs.path)), set()
    with ThreadPoolExecutor(1) as pool:
        prefetch = pool.submit(fs.cli, "pin", "acme/many")
        while not wait([prefetch], 0.02).done:
            status = daemon.call(messages.GetStatus(), messages.Status)
            if not status.fetched_bytes:
                seen.add(status.reserved)
        prefetch.result()
    assert seen - {0, fs.json("status")["reserved"]}
