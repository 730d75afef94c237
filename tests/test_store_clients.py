"""One suite for the three store clients, and then what is special to each."""

import io
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import xxhash

from modelfs.config import Config
from modelfs.errors import Corrupt, Denied, NotFound, Unavailable
from modelfs.origins import tls_pool
from modelfs.origins.protocol import Changed
from modelfs.origins.stores import client
from modelfs.store_settings import AisSettings, S3Settings
from modelfs.units import MIB
from tests.support.ais import Ais
from tests.support.listener import Listener, make_certificate
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio
from tests.support.stores import AIS_TOKEN, AisBucket, S3Bucket

DATA = random.Random(0).randbytes(3 * MIB)
ODD = ["a b", "a+b", "100%", "%2F", "é模型", "a?b#c&d=e", "quote'\"<", "tab\tbell\a", " pad ", "~*"]
ANONYMOUS = {"access_key": None, "secret_key": None}


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AIS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def connect(bucket, **changes):
    return client(bucket.settings(**changes), Config())


def read(source, start, end):
    stream, data = source.open(start, end, True), memoryview(bytearray(end - start))
    try:
        while stream.position < end:
            stream.readinto(data[stream.position - start :])
    finally:
        source.release(stream, healthy=True)
    return bytes(data)


def pages(store, bucket, folder, most=1000):
    yield (page := store.page(bucket, folder, None, most))
    while page.cursor:
        yield (page := store.page(bucket, folder, page.cursor, most))


def listed(store, bucket, folder=""):
    return {e.name: e.info for page in pages(store, bucket, folder) for e in page.entries}


@contextmanager
def serving(answer):
    """A server whose `answer` gives a status, headers and a body. `seen` has the requests."""

    def serve(exchange):
        listener.seen.append(exchange)
        exchange.rfile.read(int(exchange.headers.get("Content-Length", 0)))
        status, headers, body = answer(exchange)
        exchange.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            exchange.send_header(name, str(value))
        exchange.end_headers()
        if exchange.command != "HEAD":
            exchange.wfile.write(body)

    listener = Listener(serve)
    listener.seen = []
    listener.start()
    try:
        yield listener
    finally:
        listener.close()


def test_buckets_keys_and_prefixes(bucket):
    bucket.put("run/step-1/model.bin", DATA)
    bucket.put("empty", b"")
    store = connect(bucket)
    assert store is connect(bucket)
    assert bucket.name in store.buckets() and store.has_bucket(bucket.name)
    assert not any(map(store.has_bucket, ["absent", ".git", "No Such", "..", ""]))
    assert store.stat(bucket.name, "run/step-1/model.bin").size == len(DATA)
    assert listed(store, bucket.name) == {"run": None, "empty": store.stat(bucket.name, "empty")}
    assert store.is_prefix(bucket.name, "run") and store.is_prefix(bucket.name, "run/step-1")
    assert not any(store.is_prefix(bucket.name, key) for key in ("ru", "empty", "run/step"))
    assert not store.is_prefix("absent", "run")
    for place in [(bucket.name, "run"), (bucket.name, ""), (bucket.name, "no"), ("absent", "a")]:
        with pytest.raises(NotFound):
            store.stat(*place)
    with pytest.raises(NotFound):
        store.page("absent", "")


def test_odd_names_work_as_files_and_as_folders(bucket):
    store = connect(bucket)
    for name in ODD:
        bucket.put(f"{name}/{name}", name.encode())
    assert listed(store, bucket.name) == dict.fromkeys(ODD)
    for name in ODD:
        info = store.stat(bucket.name, key := f"{name}/{name}")
        assert listed(store, bucket.name, name) == {name: info}
        assert read(store.source(bucket.name, key, info), 0, info.size) == name.encode()


def test_no_key_leaves_its_bucket(bucket):
    bucket.put("a/b", b"x")
    store = connect(bucket)
    for key in ["a//b", "a/./b", "a/../a/b", f"../{bucket.name}/a/b", "/a/b", "a\0", "\udcff"]:
        with pytest.raises(NotFound):
            store.stat(bucket.name, key)
        with pytest.raises(NotFound):
            store.put(bucket.name, key, io.BytesIO(), 0)
        assert not store.is_prefix(bucket.name, key)


def test_a_listing_comes_in_pages(bucket):
    names = [f"file-{n}" for n in range(20)] + [f"folder-{n}" for n in range(5)]
    for name in names:
        bucket.put(f"top/{name}/x" if name.startswith("folder") else f"top/{name}", b"x")
    found = list(pages(connect(bucket), bucket.name, "top", most=7))
    assert max(len(page.entries) for page in found) <= 7
    assert sorted(entry.name for page in found for entry in page.entries) == sorted(names)


@pytest.mark.parametrize("change", ["overwrite", "shorten", "delete"])
def test_a_source_gives_one_version(bucket, change):
    bucket.put("model", DATA)
    store = connect(bucket)
    source = store.source(bucket.name, "model", store.stat(bucket.name, "model"))
    source.locate()
    assert read(source, 5, MIB) == DATA[5:MIB]
    assert read(source, 0, len(DATA)) == DATA
    if change == "delete":
        bucket.delete("model")
    else:
        bucket.put("model", DATA[::-1] if change == "overwrite" else b"short")
    for call in (
        source.locate,
        lambda: read(source, MIB, 2 * MIB),
        lambda: read(source, 0, 3 * MIB),
    ):
        with pytest.raises(Changed):
            call()


@pytest.mark.parametrize("size", [0, 100, 17 * MIB])
def test_put_get_and_delete(bucket, size):
    store, data, key = connect(bucket), (DATA * 6)[:size], "new folder/a+b%é"
    store.put(bucket.name, key, io.BytesIO(data), size)
    assert bucket.keys() == [key] and bucket.get(key) == data
    assert store.get(bucket.name, key, size) == (data, store.stat(bucket.name, key).version)
    if size:
        with pytest.raises(Corrupt):
            store.get(bucket.name, key, size - 1)
    for _ in range(2):
        store.delete(bucket.name, key)
    assert bucket.keys() == []
    with pytest.raises(NotFound):
        store.put("absent", key, io.BytesIO(data), size)


def test_one_of_many_conditional_writes_wins(bucket):
    store, version = connect(bucket), None

    def swap(data):
        return store.swap(bucket.name, "leases/one", data, version)

    for turn in range(2):
        offers = [b"%d %d" % (turn, number) for number in range(8)]
        with ThreadPoolExecutor(8) as pool:
            results = zip(offers, list(pool.map(swap, offers)), strict=True)
        [won] = [result for result in results if result[1]]
        assert store.get(bucket.name, "leases/one", 100) == won
        assert swap(b"late") is None
        version = won[1]


def test_wrong_credentials_are_denied_and_not_shown(s3_bucket, ais_bucket):
    for bucket, wrong in [(s3_bucket, "secret_key"), (ais_bucket, "token")]:
        store = connect(bucket, **{wrong: "hush-hush"})
        assert "hush" not in repr(bucket.settings(**{wrong: "hush-hush"}))
        for call, *arguments in [
            (store.buckets,),
            (store.has_bucket, bucket.name),
            (store.stat, bucket.name, "a"),
            (store.page, bucket.name, ""),
            (store.put, bucket.name, "a", io.BytesIO(b"x"), 1),
        ]:
            with pytest.raises(Denied) as caught:
                call(*arguments)
            assert "hush" not in str(caught.value)


@pytest.mark.parametrize("kind", [S3Settings, AisSettings])
@pytest.mark.parametrize("fault", ["down", "503", "silent", "web page"])
def test_an_outage_is_never_not_found(kind, fault):
    def answer(exchange):
        if fault == "silent":
            exchange.down.wait(30)
        return 503 if fault == "503" else 200, {}, b"<html>Welcome</html>"

    with serving(answer) as server:
        if fault == "down":
            server.stop()
        store = client(kind(endpoint=server.url), Config(stall_timeout=0.3))
        with pytest.raises(Unavailable, match="store"):
            store.page("bucket", "")


def test_a_secret_file_is_read_as_saved_and_can_be_replaced(s3_bucket, ais_bucket, tmp_path):
    file = tmp_path / "secret"
    for bucket, name, text in [
        (s3_bucket, "secret_key", SECRET_KEY),
        (ais_bucket, "token", AIS_TOKEN),
        (ais_bucket, "token", json.dumps({"token": AIS_TOKEN}, indent=2)),
    ]:
        store = connect(bucket, **{name: None, f"{name}_file": str(file)})
        with pytest.raises(Denied, match="cannot read"):
            store.buckets()
        file.write_text(f"\ufeff{text}\r\n")
        assert bucket.name in store.buckets()
        file.unlink()


def test_s3_asks_for_a_role_only_when_told_to(s3_bucket, monkeypatch, tmp_path):
    def role(exchange):
        keys = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY, "Token": ""}
        keys["Expiration"] = time.strftime("%FT%TZ", time.gmtime(time.time() + 3600))
        return 200, {}, json.dumps(keys).encode() if exchange.path.endswith("/r") else b"r"

    s3_bucket.put("a", b"x")
    (tmp_path / "keys").write_text(
        f"[mine]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n[bare]\n"
    )
    with serving(role) as metadata:
        for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, metadata.url)
        monkeypatch.setenv("HOME", str(tmp_path))
        anonymous = connect(s3_bucket, **ANONYMOUS)
        with pytest.raises(Denied):
            anonymous.stat(s3_bucket.name, "a")
        s3_bucket.make_public()
        assert anonymous.stat(s3_bucket.name, "a").size == 1 and anonymous.buckets() == []
        with pytest.raises(Denied):
            anonymous.put(s3_bucket.name, "b", io.BytesIO(DATA * 3), 9 * MIB)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        assert connect(s3_bucket, **ANONYMOUS, profile="mine").buckets()
        with pytest.raises(Denied, match="profile bare"):
            connect(s3_bucket, **ANONYMOUS, profile="bare").buckets()
        assert not metadata.seen
        assert connect(s3_bucket, **ANONYMOUS, credentials="instance").buckets()
        assert metadata.seen


def test_s3_uploads_heed_no_variable_of_another_store(s3_bucket, monkeypatch):
    store = connect(s3_bucket)
    with serving(lambda _: (500, {}, b"")) as other:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, other.url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            monkeypatch.setenv(name, "other")
        store.put(s3_bucket.name, "a", io.BytesIO(DATA * 3), 9 * MIB)
    assert s3_bucket.get("a") == DATA * 3 and not other.seen


def test_a_failed_s3_upload_leaves_no_object_and_no_parts(s3_bucket, minio):
    class Rotten(io.BytesIO):
        def read(self, size):
            if self.tell() > 20 * MIB:
                raise ZeroDivisionError
            return super().read(size)

    with pytest.raises(ZeroDivisionError):
        connect(s3_bucket).put(s3_bucket.name, "a b+", Rotten(DATA * 12), 36 * MIB)
    assert not minio.api.list_objects_v2(Bucket=s3_bucket.name).get("Contents")
    assert not minio.api.list_multipart_uploads(Bucket=s3_bucket.name, Prefix="a b+").get("Uploads")
    data = os.urandom(33 * MIB + 1)
    connect(s3_bucket).put(s3_bucket.name, "a b+", io.BytesIO(data), len(data))
    assert s3_bucket.get("a b+") == data


def test_s3_repeats_a_part_and_hears_of_a_failure_that_comes_with_200():
    methods, busy = [], [503]

    def answer(exchange):
        methods.append(exchange.command)
        if exchange.command == "PUT":
            return busy.pop() if "partNumber=1&" in exchange.path and busy else 200, {}, b""
        if "uploads" in exchange.path:
            return 200, {}, b"<R><UploadId>a/b</UploadId></R>"
        return 200, {}, b"  <Error><Code>InternalError</Code></Error>"

    with serving(answer) as server, pytest.raises(Unavailable, match="could not finish"):
        store = client(S3Settings(endpoint=server.url, access_key="a", secret_key="b"), Config())
        store.put("bucket", "a", io.BytesIO(DATA * 3), 9 * MIB)
    assert methods == ["POST", "PUT", "PUT", "PUT", "POST", "DELETE"]


def test_s3_finds_the_region_and_skips_keys_that_are_no_paths():
    """MinIO refuses such keys, and AWS takes them."""
    item = "<Size>1</Size><ETag>e</ETag><LastModified>2026-01-01T00:00:00.5Z</LastModified>"
    files = ["d/", "d/..", "d/a%00", f"d/{'x' * 300}", "d/good+one", "elsewhere"]
    body = "".join(f"<Contents><Key>{key}</Key>{item}</Contents>" for key in files)
    for folder in ("d//", "d/../", "d/./", "d/sub/"):
        body += f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"
    body = f"<ListBucketResult><EncodingType>url</EncodingType>{body}</ListBucketResult>"

    def answer(exchange):
        if "/eu-west-1/" not in exchange.headers["Authorization"]:
            return 301, {"x-amz-bucket-region": "eu-west-1"}, b""
        return 200, {}, body.encode()

    with serving(answer) as server:
        store = client(S3Settings(endpoint=server.url, access_key="a", secret_key="b"), Config())
        assert set(listed(store, "bucket", "d")) == {"good one", "sub"}


def test_ais_keeps_the_token_from_nodes_and_gives_checksums(ais_bucket, ais):
    ais.range_checksums = True
    store = connect(ais_bucket)
    store.put(ais_bucket.name, "a", io.BytesIO(DATA), len(DATA))
    for key in ("/x", "../x", "."):
        ais_bucket.put(key, b"x")
    [info] = listed(store, ais_bucket.name).values()
    assert info.xxh64 == xxhash.xxh64_hexdigest(DATA)
    source = store.source(ais_bucket.name, "a", info)
    assert read(source, 1, 9) == DATA[1:9]
    ais_bucket.delete("a")
    ais_bucket.put("a", DATA[::-1])  # version 1 again
    with pytest.raises(Changed):
        read(source, 1, 9)
    assert {(seen.server, seen.authorization) for seen in ais.requests} == {
        ("gateway", f"Bearer {AIS_TOKEN}"),
        ("node", None),
    }


@pytest.mark.usefixtures("minio")
def test_s3_believes_the_environments_authorities_for_uploads_of_any_size(tmp_path, monkeypatch):
    tls = make_certificate(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[0]))
    monkeypatch.setattr(tls_pool.POOL, "size", 1)
    monkeypatch.setattr(tls_pool, "IDLE", 1)
    with Minio(tmp_path / "minio", tls) as server:
        store = connect(bucket := S3Bucket(server))
        for data in (DATA * 2, DATA * 3):
            store.put(bucket.name, "a", io.BytesIO(data), len(data))
            source = store.source(bucket.name, "a", store.stat(bucket.name, "a"))
            assert read(source, 1, len(data)) == data[1:]


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_ais_checks_certificates(tmp_path):
    certificate, key = make_certificate(tmp_path)
    with Ais(tls=(certificate, key)) as server:
        bucket = AisBucket(server)
        with pytest.raises(Unavailable):
            connect(bucket).buckets()
        assert connect(bucket, ca_file=str(certificate)).buckets() == [bucket.name]
        assert connect(bucket, skip_verify=True).buckets() == [bucket.name]


def test_the_official_client_accepts_the_fake_aistore(ais_bucket, ais):
    from aistore.sdk import Client
    from aistore.sdk.errors import AISError

    official = Client(ais.url, token=AIS_TOKEN)
    bucket = official.bucket(ais_bucket.name)
    for number in range(5):
        bucket.object(f"d/a b{number}").get_writer().put_content(DATA[: number * 100])
    entries = bucket.list_all_objects(prefix="d/", page_size=2, props="name,size")
    assert [(e.name, e.size) for e in entries] == [(f"d/a b{n}", n * 100) for n in range(5)]
    assert [found.name for found in official.cluster().list_buckets()] == [ais_bucket.name]
    reader = bucket.object("d/a b4").get_reader(byte_range="bytes=10-19")
    assert reader.read_all() == DATA[10:20]
    assert reader.attributes.checksum_value == xxhash.xxh64_hexdigest(DATA[:400])
    assert reader.attributes.obj_version == "1"
    bucket.object("d/a b4").delete()
    with pytest.raises(AISError):
        bucket.object("d/a b4").get_reader().read_all()


def test_a_folder_shows_only_files_and_folders_inside_it(local_bucket, tmp_path):
    folder, name, store = local_bucket.folder, local_bucket.name, connect(local_bucket)
    local_bucket.put("step-2/model", b"inside")
    (tmp_path / "model").write_text("outside")
    good = {"latest": "step-2", "absolute": folder / "step-2", "round": f"../{name}/step-2"}
    bad = {
        "out": tmp_path,
        "up": os.path.relpath(tmp_path, folder),
        "file": tmp_path / "model",
        "here": ".",
        "loop": "loop",
    }
    for link, target in (good | bad).items():
        (folder / link).symlink_to(target)
    os.mkfifo(folder / "fifo")
    assert set(listed(store, name)) == {"step-2", *good}
    for link in good:
        assert store.get(name, f"{link}/model", 100)[0] == b"inside"
    for key in [*bad, *(f"{link}/model" for link in bad), "fifo"]:
        with pytest.raises(NotFound):
            store.get(name, key, 100)
    with pytest.raises(NotFound):
        store.put(name, "out/new", io.BytesIO(b"x"), 1)
    assert os.listdir(tmp_path) == ["model"]


def test_a_file_that_is_rewritten_under_a_stream_ends_it(local_bucket):
    local_bucket.put("model", DATA)
    store = connect(local_bucket)
    source = store.source(local_bucket.name, "model", store.stat(local_bucket.name, "model"))
    stream, buffer = source.open(0, len(DATA), True), memoryview(bytearray(MIB))
    stream.readinto(buffer)
    local_bucket.put("model", DATA[::-1])
    with pytest.raises(Changed):
        stream.readinto(buffer)
    source.release(stream, healthy=False)


def test_a_missing_folder_is_an_outage(local_bucket, tmp_path):
    with pytest.raises(Unavailable, match="not there"):
        connect(local_bucket, path=str(tmp_path / "unmounted")).has_bucket("a")
