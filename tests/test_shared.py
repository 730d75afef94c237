"""The shared tier, through real mounts: one download and one build for a fleet."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import xxhash

from modelfs.shared import layout
from tests.support.hub import Flip, Hang, Stall
from tests.support.proxy import Proxy
from tests.support.readers import MIB, as_user, content, eventually, fails, run, sha, shards
from tests.support.recipes import add, builds, recipe

REPO = "acme/tiny"
WEIGHTS = content(24 * MIB)
FILES = {"config.json": b"config", "model.safetensors": WEIGHTS}
KEY = f"tier/v1/public/files/sha256-{sha(WEIGHTS)}-{len(WEIGHTS)}"
NONCE = 'mkdir "$2/sub"; : > "$2/sub/empty"; head -c 9500000 /dev/urandom > "$2/engine"'
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit(REPO, FILES)


@pytest.fixture
def host(mount):
    def make(bucket, shared="publish = true", top="", script=NONCE, **options):
        table = f'[shared]\nurl = "{bucket.url}/tier"\n{shared}\n'
        return mount(config=f"{top}\n{bucket.config()}{table}{recipe('it', script)}", **options)

    return make


def together(work, hosts):
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(work, hosts))


def published(fs):
    eventually(lambda: fs.json("status")["shared"]["uploading"] == 0)


def weights(fs, repo=REPO, rev="main"):
    return sha((fs.model(repo, rev) / "model.safetensors").read_bytes())


def engine(fs, repo=REPO):
    return sha((fs.path / "engines/by-name/it" / repo / "main/engine").read_bytes())


def leases(bucket):
    return [key for key in bucket if "/leases/" in key]


@pytest.mark.deadline(180)
def test_hosts_that_start_together_download_once_and_build_once(host, hub, bucket):
    files = {"config.json": b"config", **shards(2, 20 * MIB)}
    hub.commit(REPO, files)
    count = 8 if bucket.kind == "s3" else 3
    hosts = [host(bucket, script=f"sleep 1; {NONCE}", start=False) for _ in range(count)]
    together(lambda fs: fs.start(), hosts)

    def load(fs):
        built = engine(fs)
        assert all((fs.model(REPO) / name).read_bytes() == files[name] for name in files)
        return built

    assert len(set(together(load, hosts))) == 1
    assert sum(map(builds, hosts)) == 1
    assert hub.sent() <= 1.1 * 40 * MIB
    eventually(lambda: not leases(bucket))


def test_readers_that_start_together_download_once(host, hub, local_bucket):
    hub.commit(REPO, files := shards(3, 12 * MIB))

    def load(fs):
        with ExitStack() as stack:  # as loaders do: every header, and then the rest
            opened = {
                name: stack.enter_context((fs.model(REPO) / name).open("rb")) for name in files
            }
            heads = {name: file.read(8) for name, file in opened.items()}
            return all(heads[name] + file.read() == files[name] for name, file in opened.items())

    assert all(together(load, [host(local_bucket) for _ in range(3)]))
    assert hub.sent() <= 1.1 * 36 * MIB


def test_a_host_with_no_hub_loads_what_the_tier_holds(host, hub, bucket, commit):
    first = host(bucket)
    built = engine(first)
    published(first)
    status = {"url": f"{bucket.url}/tier", "publish": True, "uploading": 0, "error": None}
    assert first.json("status")["shared"] == status
    hub.reset_counts()
    second = host(bucket, "", env=OFFLINE)
    assert second.cli("why", second.model(REPO) / "model.safetensors").returncode == 0
    assert engine(second) == built and builds(second) == 0
    assert os.listdir(add(second, "it") / "sub") == ["empty"]
    assert second.json("status")["fetched_bytes"] == 0  # the engine's input was not needed
    assert weights(second) == weights(second, rev=commit) == sha(WEIGHTS)
    assert hub.count() == 0
    with fails(errno.EIO):
        os.listdir(second.model("acme/other"))


def test_a_hub_that_does_not_answer_is_passed_by_and_its_refusal_is_not(host, hub, local_bucket):
    hub.commit(REPO, FILES, branch="v1")
    first = host(local_bucket)
    first.cli("prefetch", f"{REPO}@v1")
    published(first)
    fault = hub.fault("any", Hang())
    assert weights(host(local_bucket, top='open_timeout = "1s"'), rev="v1") == sha(WEIGHTS)
    fault.clear()
    hub.delete(REPO)
    with fails(errno.ENOENT):
        weights(host(local_bucket), rev="v1")


def test_what_was_cached_before_the_tier_is_published(mount, host, local_bucket):
    fs = mount(config=recipe("it", NONCE))
    built = engine(fs)
    assert fs.json("status")["shared"] is None
    (fs.root / "config.toml").write_text(host(local_bucket, start=False).config)
    fs.cli("reload")
    published(fs)
    second = host(local_bucket, env=OFFLINE)
    assert (engine(second), weights(second)) == (built, sha(WEIGHTS))


def test_a_host_that_does_not_publish_writes_nothing(host, local_bucket):
    fs = host(local_bucket, "")
    engine(fs)
    assert fs.json("status")["shared"]["uploading"] == 0
    assert not os.listdir(local_bucket.folder)


def test_an_import_is_not_published(host, local_bucket, public_tmp):
    (folder := public_tmp / "checkpoint").mkdir()
    (folder / "config.json").write_text("mine")
    fs = host(local_bucket)
    fs.cli("import", folder, "--name", REPO, "--public")
    assert (fs.model(REPO) / "config.json").read_text() == "mine"
    published(fs)
    assert not local_bucket.keys()


def test_a_branch_in_the_tier_moves_only_to_a_commit_that_loads(host, hub, local_bucket):
    first = host(local_bucket)
    first.cli("prefetch", REPO)
    published(first)
    new = {"config.json": b"second", **shards(2, MIB)}
    hub.commit(REPO, new)
    first.cli("refresh", REPO)
    assert (first.model(REPO) / "config.json").read_bytes() == b"second"
    published(first)
    second = host(local_bucket, env=OFFLINE)
    assert weights(second) == sha(WEIGHTS)
    first.cli("prefetch", REPO)
    published(first)
    second.cli("refresh", REPO)
    assert all((second.model(REPO) / name).read_bytes() == new[name] for name in new)


@pytest.mark.parametrize("bucket", ["s3", "local"], indirect=True)
def test_corrupt_copies_reach_no_reader_and_are_replaced(host, hub, bucket):
    first = host(bucket)
    engine(first)
    published(first)
    [built] = [key for key in bucket if "/files/built-" in key]
    for key in (KEY, built):
        data = bytearray(bucket.get(key))
        data[MIB + 5] ^= 1
        bucket.put(key, bytes(data))
    second = host(bucket)
    with (second.model(REPO) / "model.safetensors").open("rb") as file:
        assert file.read(2 * MIB) == WEIGHTS[: 2 * MIB]
        assert file.read() == WEIGHTS[2 * MIB :]
    rebuilt = engine(second)
    published(second)
    assert builds(second) == 1 and bucket.get(KEY) == WEIGHTS
    assert engine(host(bucket, env=OFFLINE)) == rebuilt


def test_a_copy_with_matching_sums_must_still_match_its_digest(host, local_bucket):
    wrong = bytes(len(WEIGHTS))
    name = layout.sums(KEY.rpartition("/")[2])
    sums = layout.Sums(xxhash.xxh3_64_digest(bytes(MIB)) * 24)
    local_bucket.put(KEY, wrong)
    local_bucket.put(f"tier/v1/public/{name}", layout.encode(name, sums))
    fs = host(local_bucket)
    fs.cli("prefetch", REPO)
    assert weights(fs) == sha(WEIGHTS)
    published(fs)
    assert local_bucket.get(KEY) == WEIGHTS


def test_damaged_records_are_passed_over_and_written_again(host, local_bucket):
    first = host(local_bucket)
    engine(first)
    published(first)
    for key in local_bucket:
        local_bucket.put(key, local_bucket.get(key)[:-1] + b"x")
    second = host(local_bucket)
    built = engine(second)
    published(second)
    third = host(local_bucket, env=OFFLINE)
    assert (engine(third), weights(third)) == (built, sha(WEIGHTS))


def test_bytes_that_fail_their_check_are_never_published(host, hub, local_bucket):
    hub.fault("content", Flip(7), path="model.safetensors")
    fs = host(local_bucket)
    assert fs.cli("prefetch", REPO, check=False).returncode == 7
    published(fs)
    eventually(lambda: not leases(local_bucket))
    assert KEY not in local_bucket


@pytest.mark.parametrize("fault", ["down", "silent"])
def test_a_tier_that_is_away_is_passed_by_and_filled_later(host, ais, ais_bucket, fault):
    serve = ais.gateway.serve
    ais.gateway.serve = lambda exchange: exchange.down.wait(60)
    if fault == "down":
        ais.gateway.stop()
    fs = host(ais_bucket, top='stall_timeout = "1s"')
    built = engine(fs)
    status = fs.json("status")["shared"]
    assert status["uploading"] and status["error"]
    ais.gateway.stop()
    ais.gateway.serve = serve
    ais.gateway.start()
    published(fs)
    assert engine(host(ais_bucket, env=OFFLINE)) == built


def test_a_tier_that_stalls_in_a_file_gives_way_to_the_hub(host, hub, ais, ais_bucket):
    first = host(ais_bucket)
    first.cli("prefetch", REPO)
    published(first)
    second, serve = host(ais_bucket, top='stall_timeout = "1s"'), ais.node.serve
    with (second.model(REPO) / "model.safetensors").open("rb") as file:
        head = file.read(100)
        ais.node.serve = lambda it: it.down.wait(60) if it.headers["Range"] else serve(it)
        assert head + file.read() == WEIGHTS


def test_a_dead_holder_does_not_hang_the_rest(host, hub, local_bucket):
    first, second = (host(local_bucket, 'publish = true\nlease = "2s"') for _ in range(2))
    stall = hub.fault("content", Stall(MIB), path="model.safetensors")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first.cli, "engine", "build", add(first, "it").name, check=False)
        eventually(lambda: stall.hits and len(leases(local_bucket)) == 2)
        first.kill()
    stall.clear()
    engine(second)
    assert builds(second) == 1


def test_a_lease_is_renewed_through_a_long_build(host, local_bucket):
    settings = {"shared": 'publish = true\nlease = "2s"', "script": f"sleep 4; {NONCE}"}
    hosts = [host(local_bucket, **settings) for _ in range(2)]
    assert len(set(together(engine, hosts))) == sum(map(builds, hosts)) == 1


def test_a_header_read_neither_fills_the_file_nor_waits_for_one_who_does(host, hub, local_bucket):
    first, second = host(local_bucket, top='bandwidth = "200kB/s"'), host(local_bucket)

    def header():
        with (second.model(REPO) / "model.safetensors").open("rb") as file:
            return file.read(100)

    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(first.cli, "prefetch", REPO, check=False)
        eventually(lambda: leases(local_bucket))
        assert header() == WEIGHTS[:100]
        assert second.json("status")["fetched_bytes"] == MIB and not filling.done()
        first.stop()
    assert not leases(local_bucket) and KEY not in local_bucket


def test_a_forced_build_replaces_the_copy(host, local_bucket):
    first = host(local_bucket)
    old = engine(first)
    published(first)
    first.cli("engine", "build", "--force", add(first, "it").name)
    published(first)
    assert engine(host(local_bucket)) == engine(first) != old


def test_an_upload_keeps_no_reader_from_the_limit(host, hub, ais, ais_bucket):
    hub.commit("acme/next", {"model.safetensors": (other := content(24 * MIB, 1))})
    serve = ais.node.serve
    ais.node.serve = lambda it: it.down.wait(60) if "/files/" in it.path else serve(it)
    fs = host(ais_bucket, limit="36MiB")
    assert weights(fs) == sha(WEIGHTS)
    assert weights(fs, "acme/next") == sha(other)
    assert fs.json("status")["shared"]["uploading"] and fs.disk_usage() <= 36 * MIB


def test_what_is_being_uploaded_is_evicted_last(host, hub, ais, ais_bucket):
    for name in ("done", "next"):
        hub.commit(f"acme/{name}", {"model.safetensors": content(24 * MIB, name)})
    serve = ais.node.serve
    ais.node.serve = lambda it: it.down.wait(60) if KEY in it.path else serve(it)
    fs = host(ais_bucket, top='stall_timeout = "1m"', limit="60MiB")
    fs.cli("prefetch", REPO)
    fs.cli("prefetch", "acme/done")
    eventually(lambda: len([key for key in ais_bucket if "/refs/" in key]) == 3)
    fs.cli("prefetch", "acme/next")
    assert {model["repo"] for model in fs.json("ls") if model["cached"]} == {REPO, "acme/next"}


def test_private_content_is_published_only_on_request_and_stays_private(host, hub, local_bucket):
    hub.granted.add("secret")
    hub.commit("acme/closed", FILES, private=True)
    first = host(local_bucket, env={"HF_TOKEN": "secret"})
    built = engine(first, "acme/closed")
    published(first)
    assert not local_bucket.keys()
    first.config = first.config.replace("publish = true", "publish = true\npublish_private = true")
    published(first.restart())
    assert all("/v1/private/" in key and "closed" not in key for key in local_bucket)
    second = host(local_bucket, env=OFFLINE)
    assert (engine(second, "acme/closed"), weights(second, "acme/closed")) == (built, sha(WEIGHTS))
    for path in (second.model("acme/closed") / "config.json", add(second, "it", "acme/closed")):
        assert b"Permission denied" in run(*as_user(), "cat", path, path / "engine").stderr
    hub.reset_counts()
    third = host(local_bucket, "")  # the same content under a public name
    assert engine(third) != built and hub.sent() > len(WEIGHTS)


def test_a_repo_that_is_closed_loses_its_public_names(host, hub, local_bucket):
    hub.granted.add("secret")
    first = host(local_bucket, env={"HF_TOKEN": "secret"})
    first.cli("prefetch", REPO)
    published(first)
    hub.repo(REPO).private = True
    first.cli("refresh", REPO)
    eventually(lambda: not [key for key in local_bucket if "/refs/" in key])


def test_a_builder_cannot_read_a_stores_keys(mount, public_tmp):
    (key := public_tmp / "key").write_text("hush")
    key.chmod(0o644)
    store = f'[stores.ais]\nendpoint = "http://127.0.0.1:1"\ntoken_file = "{key}"\n'
    fs = mount(start=False)
    script = f'cat {key} {fs.root}/config.toml > "$2/engine" || true'
    fs.config = store + recipe("it", script, reads=[str(public_tmp)])
    assert engine(fs.start()) == sha(b"")


def test_dragonfly_is_told_the_digest_of_public_files_only(mount, hub):
    header = "X-Dragonfly-Content-For-Calculating-Task-ID"
    hub.granted.add("secret")
    hub.commit("acme/closed", {"model.safetensors": content(6 * MIB)}, gated=True)
    weights(mount())
    assert not any(request.headers[header] for request in hub.requests)
    with Proxy() as proxy:
        fs = mount(env={"HTTP_PROXY": proxy.url, "HF_TOKEN": "secret"})
        weights(fs, "acme/closed")
        assert not any(passage.headers[header] for passage in proxy.requests)
        proxy.requests.clear()
        fs.cli("prefetch", REPO)
    assert {
        (passage.headers[header], passage.headers["Authorization"])
        for passage in proxy.requests
        if passage.target.startswith(hub.cdn_url) or passage.headers[header]
    } == {(sha(WEIGHTS), None)}


def test_a_file_that_has_rotted_in_the_cache_is_dropped_and_not_published(mount, host, bucket):
    fs = mount(config="")
    fs.cli("prefetch", REPO)
    [cached] = fs.cache.rglob(KEY.rpartition("/")[2])
    with cached.open("r+b") as file:
        file.write(b"rot")
    fs.reload(host(bucket, start=False).config)
    published(fs)
    assert KEY not in bucket
    eventually(lambda: weights(fs) == sha(WEIGHTS))
    eventually(lambda: KEY in bucket)
    assert bucket.get(KEY) == WEIGHTS


def test_a_tiers_folder_stays_out_of_the_mount_and_the_cache(mount):
    fs = mount(config="")
    for path, what in ((fs.path / "models/tier", "mount"), (fs.cache / "blobs", "cache")):
        assert f"in the {what}" in fs.reload(f'[shared]\nurl = "{path}"', check=False).stderr


def test_no_builder_reads_the_private_half_of_a_tiers_folder(mount, public_tmp):
    (secret := public_tmp / "tier/v1/private/files/it").parent.mkdir(parents=True)
    secret.write_text("secret")
    (shown := public_tmp / "shown").write_text("shown")
    script = f'cat {shown} {secret} > "$2/engine" || true'
    builder = recipe("it", script, reads=[str(public_tmp)])
    fs = mount(config=f'[shared]\nurl = "{public_tmp}/tier"\n{builder}')
    assert (add(fs, "it") / "engine").read_text() == "shown"


def test_no_public_store_shows_the_private_half_of_a_tiers_folder(mount, public_tmp):
    (tier := public_tmp / "nfs/tier").mkdir(parents=True)
    (public_tmp / "link").symlink_to("nfs")
    fs = mount(config="")

    def refusal(store, url=tier, public="true"):
        config = f'[stores.local]\npath = "{store}"\npublic = {public}\n[shared]\nurl = "{url}"'
        return fs.reload(config, check=False).stderr

    for store in ("nfs", "link", "nfs/tier", "nfs/tier/v1", "nfs/tier/v1/private/files"):
        assert "the shared tier's private" in refusal(public_tmp / store)
    for url in (public_tmp / "link/tier", "local://tier/below"):
        assert "the shared tier's private" in refusal(tier.parent, url)
    assert not refusal(tier.parent, public="false") and not refusal(tier / "datasets")
