"""Objects as paths: real MinIO, a real folder, and a fake AIStore."""

import errno
import io
import os
import tarfile
import time
from dataclasses import replace

import pytest

from tests.support.ais import Ais, Stored
from tests.support.mount import MountError
from tests.support.readers import (
    MIB,
    absent,
    as_user,
    content,
    eventually,
    fails,
    hashes,
    mapper,
    python,
    run,
    settled,
    sha,
    shards,
)
from tests.support.stores import AisBucket, LocalBucket, folder

ODD_KEYS = ["a b+c", "100%25", "é/模型 @1.bin", "q?x#y", "line\nbreak", "empty"]
STREAM = """
import hashlib, sys, webdataset
for sample in webdataset.WebDataset(sys.argv[1], shardshuffle=False):
    print(sample["__key__"], hashlib.sha256(sample["bin"]).hexdigest())
"""


def test_objects_are_files_and_prefixes_are_folders(mount, bucket):
    weights = content(20 * MIB)
    files = {key: b"" if key == "empty" else key.encode() for key in ODD_KEYS}
    for key, data in (files | {"run/1/model.bin": weights}).items():
        bucket.put(key, data)
    fs = mount(config=bucket.config())
    top = folder(fs, bucket)
    with mapper(top / "run/1/model.bin") as child:
        assert hashes(child) == [sha(weights)]
    assert {key: (top / key).read_bytes() for key in files} == files
    assert os.listdir(fs.path / "stores") == [bucket.kind]
    assert bucket.name in os.listdir(top.parent)
    walked = {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}
    assert walked == {*files, "run/1/model.bin"}
    for missing in (top / "no", top / "run/no", top.parent / "no-bucket", fs.path / "stores/no"):
        with fails(errno.ENOENT):
            missing.stat()

    settled(fs)
    before = fs.json("status")
    assert before["fetched_bytes"] == len(weights) + sum(map(len, files.values()))
    assert (top / "run/1/model.bin").read_bytes() == weights
    after = fs.json("status")
    assert after["fetched_bytes"] == before["fetched_bytes"]
    assert after["read_path"] == "served" or after["served_reads"] == before["served_reads"]


@pytest.mark.parametrize("others", [0, 1500])
def test_keys_that_clash_or_can_have_no_path(mount, ais_bucket, others):
    keys = ["both", "both/inner", "marked/inner", "a//b", "../out", "dir/../up", "dir/ok"]
    for key in [*keys, *(f"both.{number}" for number in range(others))]:
        ais_bucket.put(key, b"data")
    ais_bucket.put("marked", b"")
    top = folder(mount(config=ais_bucket.config()), ais_bucket)
    assert (top / "both").read_bytes() == (top / "marked/inner").read_bytes() == b"data"
    names = sorted(name for name in os.listdir(top) if not name.startswith("both."))
    assert names == ["a", "both", "dir", "marked"]
    assert (os.listdir(top / "a"), os.listdir(top / "dir")) == ([], ["ok"])
    with fails(errno.ENOENT):
        os.stat(os.fsencode(top) + b"/\xff")


def test_wrong_credentials_are_refused(mount, s3_bucket, ais_bucket):
    s3_bucket.put("dir/key", b"secret")
    ais_bucket.put("dir/key", b"secret")
    fs = mount(
        config=s3_bucket.config(secret_key="wrong")
        + s3_bucket.config("anonymous", access_key=None, secret_key=None)
        + ais_bucket.config(token="wrong")
        + s3_bucket.config("right")
    )
    assert (folder(fs, s3_bucket, "right") / "dir/key").read_bytes() == b"secret"
    for top in (folder(fs, s3_bucket), folder(fs, s3_bucket, "anonymous"), folder(fs, ais_bucket)):
        with fails(errno.EACCES):
            (top / "dir/key").read_bytes()
        assert fs.json("why", top / "dir/key", check=False)["errno"] == "EACCES"


def test_cached_objects_outlast_a_login(mount, ais_bucket):
    for key in ("dir/cached", "dir/other"):
        ais_bucket.put(key, b"data")
    top = folder(mount(config=ais_bucket.config(ttl="2s")), ais_bucket)
    assert (top / "dir/cached").read_bytes() == b"data"
    ais_bucket.server.token = "renewed"
    for pause in (2.1, 1.1):
        time.sleep(pause)
        assert (top / "dir/cached").read_bytes() == b"data"
    with fails(errno.EACCES):
        (top / "dir/other").read_bytes()


def test_a_bucket_that_may_be_read_but_not_listed(mount, s3_bucket):
    s3_bucket.put("a/b/key", b"data")
    s3_bucket.make_public(listing=False)
    fs = mount(config=s3_bucket.config(access_key=None, secret_key=None))
    top = folder(fs, s3_bucket)
    with fails(errno.EACCES):
        (top / "a").stat()
    fs.cli("path", f"{s3_bucket.url}/a/b/key")
    assert (top / "a/b/key").read_bytes() == b"data"
    with fails(errno.EACCES):
        os.listdir(top / "a")


def test_a_login_for_one_prefix_reaches_it(mount, s3_bucket):
    for key in ("teams/ours/model.bin", "teams/theirs/model.bin"):
        s3_bucket.put(key, b"data")
    top = folder(mount(config=s3_bucket.config(**s3_bucket.login_for("teams/ours"))), s3_bucket)
    assert os.listdir(top / "teams/ours") == ["model.bin"]
    assert (top / "teams/ours/model.bin").read_bytes() == b"data"
    with fails(errno.EACCES):
        (top / "teams/theirs/model.bin").read_bytes()


def test_a_store_with_a_login_is_closed_to_outsiders(mount, s3_bucket):
    s3_bucket.put("key", b"data")
    s3_bucket.make_public()
    anonymous = s3_bucket.config("open", access_key=None, secret_key=None)
    fs = mount(config=s3_bucket.config() + anonymous)
    private, public = folder(fs, s3_bucket), folder(fs, s3_bucket, "open")
    assert (private / "key").read_bytes() == b"data"
    assert run(*as_user(), "cat", public / "key").stdout == b"data"
    for command in (["cat", private / "key"], ["ls", private.parent], ["stat", private / "key"]):
        assert b"Permission denied" in run(*as_user(), *command).stderr
    fs.reload(s3_bucket.config() + s3_bucket.config("open"))
    eventually(lambda: b"Permission denied" in run(*as_user(), "cat", public / "key").stderr)


def test_endpoints_are_kept_apart_and_reloads_take_effect(mount, ais_bucket):
    with Ais() as second:
        other = AisBucket(second)
        ais_bucket.server.buckets[ais_bucket.name]["key"] = Stored(b"first", 1, "")
        second.buckets[ais_bucket.name] = {"key": Stored(b"other", 1, "")}
        fs = mount(config="")
        key = folder(fs, ais_bucket) / "key"
        assert absent(key)
        fs.reload(ais_bucket.config())
        assert key.read_bytes() == b"first"
        fs.reload(other.config())
        eventually(lambda: key.read_bytes() == b"other")
    fs.reload("")
    eventually(lambda: not key.exists())
    assert fs.json("rm", ais_bucket.url)["freed"] > 0


def test_a_checksum_that_does_not_match_fails_the_open(mount, ais_bucket):
    ais_bucket.put("key", b"right")
    objects = ais_bucket.server.buckets[ais_bucket.name]
    objects["key"] = replace(objects["key"], data=b"wrong")
    fs = mount(config=ais_bucket.config())
    with fails(errno.EIO):
        (folder(fs, ais_bucket) / "key").read_bytes()
    assert "do not match" in fs.json("why", f"{ais_bucket.url}/key", check=False)["cause"]


def test_an_overwrite_gives_one_version_or_an_error(mount, bucket):
    old, new = content(24 * MIB, "old"), content(24 * MIB, "new")
    for name in ("read", "seen"):
        bucket.put(name, old)
    bucket.put("cached", b"old")
    fs = mount(config=bucket.config(ttl="1h"))
    top = folder(fs, bucket)
    assert (top / "cached").read_bytes() == b"old"
    with open(top / "read", "rb", buffering=0) as file:
        assert file.read(4096) == old[:4096]
        bucket.put("read", new)
        with fails(errno.EIO):
            os.pread(file.fileno(), 4096, 23 * MIB)
        assert (top / "read").read_bytes() == new

    bucket.put("seen", b"shorter")
    assert (top / "seen").read_bytes() == b"shorter"
    bucket.put("cached", b"newer")
    assert (top / "cached").read_bytes() == b"old"
    moved = fs.json("refresh", top / "cached")
    assert moved["old"] and moved["old"] != moved["new"]
    assert (top / "cached").read_bytes() == b"newer"


def test_changes_appear_after_the_ttl(mount, ais_bucket):
    ais_bucket.put("dir/model.bin", b"old")
    top = folder(mount(config=ais_bucket.config(ttl="0.5s")), ais_bucket)
    key = top / "dir/model.bin"
    with key.open("rb") as held:
        ais_bucket.put("dir/model.bin", b"newer")
        eventually(lambda: key.read_bytes() == b"newer", 10)
        assert held.read() == b"old"
    ais_bucket.put("dir/added", b"at once")
    assert (top / "dir/added").read_bytes() == b"at once"
    ais_bucket.delete("dir/model.bin")
    eventually(lambda: not key.exists(), 10)


def test_a_checkpoint_holds_still_under_a_load(mount, ais_bucket):
    first, second, third = names = list(shards(3, 1))

    def save(step):
        for name in names:
            ais_bucket.put(f"run/{name}", f"{step} {name}".encode())

    def step_of(name):
        return int((top / name).read_text().split()[0])

    save(1)
    fs = mount(config='branch_hold = "0.5s"\n' + ais_bucket.config(ttl="0.2s"))
    top = folder(fs, ais_bucket) / "run"
    fs.cli("prefetch", top, "--exclude", third)
    with (top / first).open("rb"):
        save(2)
        time.sleep(1.3)
        assert sorted(os.listdir(top)) == names
        assert step_of(second) == 1
        with fails(errno.EIO):
            step_of(third)
    assert list(map(step_of, names)) == [2, 2, 2]
    save(3)
    time.sleep(2)
    assert list(map(step_of, names)) == [3, 3, 3]


def test_sibling_shards_are_fetched_ahead(mount, s3_bucket):
    files = shards(3, 32 * MIB)
    for name, data in (files | {"optimizer.pt": content(MIB)}).items():
        s3_bucket.put(f"run/{name}", data)
    fs = mount(config=s3_bucket.config())
    (folder(fs, s3_bucket) / "run" / min(files)).read_bytes()
    settled(fs)
    cached = {row["repo"].rpartition("/")[2]: row["cached"] for row in fs.json("ls")}
    assert cached == dict.fromkeys(files, 32 * MIB)


def test_a_storm_of_failed_stats_costs_few_requests(mount, ais_bucket):
    ais_bucket.put("run/config.json", b"{}")
    fs = mount(config=ais_bucket.config())
    top = folder(fs, ais_bucket) / "run"
    assert (top / "config.json").exists()
    ais_bucket.server.requests.clear()
    assert all(absent(top / f"missing-{number % 40}") for number in range(200))
    assert len(ais_bucket.server.requests) <= 6
    assert fs.json("ls") == []


def test_what_is_cached_needs_no_store_and_an_outage_is_no_miss(mount, ais_bucket):
    files = {"config.json": b"{}", "model.bin": b"weights", "optimizer.pt": b"state"}
    for name, data in files.items():
        ais_bucket.put(f"run/1/{name}", data)
    fs = mount(config=ais_bucket.config(ttl="0.2s"))
    top = folder(fs, ais_bucket)
    fs.cli("prefetch", top / "run/1", "--exclude", "optimizer.pt")
    ais_bucket.server.gateway.stop()
    ais_bucket.put("late", b"late")
    for _ in range(2):
        assert (top / "run/1/model.bin").read_bytes() == b"weights"
        assert sorted(os.listdir(top / "run/1")) == sorted(files)
        assert absent(top / "run/1/adapter_config.json")
        with fails(errno.EIO):
            (top / "late").stat()
        fs.restart()
    assert fs.cli("refresh", top / "run/1", check=False).returncode == 6
    assert (top / "run/1/config.json").read_bytes() == b"{}"
    ais_bucket.server.gateway.start()
    eventually(lambda: os.path.exists(top / "late"), 10)


def test_a_slow_store_is_waited_for_unless_the_file_is_cached(mount, ais_bucket):
    ais_bucket.put("cached", b"cached")
    fs = mount(config=ais_bucket.config(ttl="0.2s"))
    top, server = folder(fs, ais_bucket), ais_bucket.server
    assert (top / "cached").read_bytes() == b"cached"
    ais_bucket.put("dir/new", b"new")
    server.answering.clear()
    with python("import sys; print(open(sys.argv[1]).read())", top / "dir/new") as child:
        time.sleep(2)
        assert (top / "cached").read_bytes() == b"cached"
        assert child.poll() is None
        server.answering.set()
        assert child.communicate()[0] == "new\n"

    ais_bucket.put("dir/file", b"file")
    server.answering.clear()
    with python("import sys; print(open(sys.argv[1]).read())", top / "dir/file") as child:
        time.sleep(2.5)
        server.answering.set()
        assert child.communicate()[0] == "file\n"


def test_an_open_object_and_an_open_folder_survive_a_restart(mount, s3_bucket):
    weights = content(24 * MIB)
    s3_bucket.put("a@b/model.bin", weights)
    fs = mount(config=s3_bucket.config(), kept=True)
    top = folder(fs, s3_bucket) / "a@b"
    with mapper(top / "model.bin", gated=True) as child, os.scandir(top) as entries:
        assert child.stdout.readline() == "mapped\n"
        fs.replace()
        assert hashes(child) == [sha(weights)]
        assert [entry.name for entry in entries] == ["model.bin"]


def test_webdataset_streams_more_than_the_limit(mount, s3_bucket):
    expected = []
    for shard in range(8):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
            for key in (f"{shard}-{number}" for number in range(6)):
                member, data = tarfile.TarInfo(f"{key}.bin"), content(MIB, key)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
                expected.append(f"{key} {sha(data)}")
        s3_bucket.put(f"set/shard-{shard:06}.tar", packed.getvalue())
    fs = mount(config=s3_bucket.config(), limit=20 * MIB)
    with python(STREAM, folder(fs, s3_bucket) / "set/shard-{000000..000007}.tar") as child:
        assert child.communicate()[0].splitlines() == expected
    assert fs.disk_usage() <= 20 * MIB
    assert fs.json("status")["fetched_bytes"] == 8 * len(packed.getvalue())


def test_a_huge_folder_is_listed_lazily(mount, ais_bucket):
    names = [f"sample-{number:06}.jpg" for number in range(50_000)]
    for name in names:
        ais_bucket.put(f"set/{name}", name.encode())
    fs = mount(config=ais_bucket.config())
    top, server = folder(fs, ais_bucket) / "set", ais_bucket.server
    with os.scandir(top) as entries:
        assert next(entries).is_file()
    assert (top / names[-1]).read_text() == names[-1]
    assert len(server.requests) <= 10

    before = fs.peak_rss()
    server.requests.clear()
    assert os.listdir(top) == names
    assert len(server.requests) <= 55
    assert fs.peak_rss() - before < 10 * MIB


def test_a_local_store_stays_apart_from_the_mount_and_the_cache(mount, public_tmp):
    good = LocalBucket(public_tmp / "store")
    good.put("key", b"data")
    with pytest.raises(MountError, match="in or above the mount"):
        mount(config=good.config(path=str(public_tmp)))
    fs = mount(config=good.config())
    (public_tmp / "link").symlink_to(fs.path / "models")
    for path, what in (
        (public_tmp / "link/acme", "mount"),
        (fs.root, "mount"),
        (fs.cache / "blobs", "cache"),
    ):
        assert f"above the {what}" in fs.reload(good.config(path=str(path)), check=False).stderr
    assert (folder(fs, good) / "key").read_bytes() == b"data"
