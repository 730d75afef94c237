"""The loopback Hub satisfies the real client, and its link and faults do what they say."""

import http.client
import random
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import urllib3
from huggingface_hub import HfApi, errors

from tests.support.hub import Flip, Hang, Hub, Reset, Stall, Status, Trickle, make_certificate
from tests.support.mount import clean_environment
from tests.support.proxy import Proxy

WEIGHTS = random.Random(0).randbytes(3_000_000)
FILES = {"config.json": b"{}", "empty": b"", "a b/c#d.txt": b"odd", "model.safetensors": WEIGHTS}
RESOLVE = "/acme/tiny/resolve/main/model.safetensors"


@pytest.fixture
def origin():
    with Hub() as hub:
        hub.commit("acme/tiny", FILES)
        yield hub


def get(url, *, redirect=True, timeout=5.0, **headers):
    retries = urllib3.Retry(connect=0, read=False, other=0, redirect=5)
    with urllib3.PoolManager(retries=retries, timeout=timeout) as pool:
        return pool.request("GET", url, headers=headers, redirect=redirect)


def signed_url(hub, **headers):
    return get(hub.url + RESOLVE, redirect=False, **headers).headers["Location"]


def connect(url):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=5)
    connection.request("GET", f"{parts.path}?{parts.query}")
    return closing(connection)


@pytest.mark.parametrize("mirror", [False, True])
def test_snapshot_download_gets_every_file(origin, tmp_path, mirror):
    origin.mirror = mirror
    origin.rename("tiny", "acme/tiny")
    code = "import huggingface_hub as h, sys; h.snapshot_download('tiny', local_dir=sys.argv[1])"
    env = clean_environment(tmp_path, origin.url) | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", code, tmp_path / "out"], env=env, check=True)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in FILES} == FILES
    assert origin.sent("model.safetensors") == len(WEIGHTS)
    assert origin.count("cdn") == (0 if mirror else 1)


def test_tree_is_paged_and_has_git_ids(origin):
    origin.page_size = 2
    api = HfApi(origin.url, token=False)
    tree = {entry.path: entry for entry in api.list_repo_tree("acme/tiny", recursive=True)}
    assert set(tree) == {*FILES, "a b"}
    assert origin.count("tree") == 3
    assert tree["empty"].blob_id == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
    assert tree["model.safetensors"].lfs.size == len(WEIGHTS)


def test_every_spelling_finds_the_commit(origin):
    api = HfApi(origin.url, token=False)
    sha = origin.commit("Acme/Old", FILES, branch="refs/pr/4", sha256=True)
    origin.rename("Acme/Old", "Acme/New")
    assert len(sha) == 64
    for repo, revision in [("acme/old", "refs/pr/4"), ("ACME/NEW", sha), ("Acme/New", sha[:7])]:
        info = api.model_info(repo, revision=revision)
        assert (info.id, info.sha) == ("Acme/New", sha)


def test_errors_become_the_clients_exceptions(origin):
    origin.commit("acme/gated", FILES, gated=True)
    origin.commit("acme/private", FILES, private=True)
    origin.commit("acme/disabled", FILES)
    origin.repo("acme/disabled").disabled = True
    origin.tokens.add("plain")
    origin.granted.add("granted")

    def head(repo, token=False, tail="main/config.json"):
        url = f"{origin.url}/acme/{repo}/resolve/{tail}"
        return HfApi(origin.url).get_hf_file_metadata(url=url, token=token)

    for arguments, error, status in [
        (("gated",), errors.GatedRepoError, 401),
        (("gated", "plain"), errors.GatedRepoError, 403),
        (("private",), errors.RepositoryNotFoundError, 401),
        (("private", "plain"), errors.RepositoryNotFoundError, 404),
        (("disabled",), errors.DisabledRepoError, 403),
        (("tiny", "wrong"), errors.HfHubHTTPError, 401),
        (("tiny", False, "nope/config.json"), errors.RevisionNotFoundError, 404),
        (("tiny", False, "main/nope"), errors.RemoteEntryNotFoundError, 404),
    ]:
        with pytest.raises(error) as caught:
            head(*arguments)
        assert (caught.type, caught.value.response.status_code) == (error, status)
    assert head("gated", "granted").etag == head("private", "granted").etag == head("tiny").etag
    listing = HfApi(origin.url, token=False).list_repo_tree("acme/gated")
    assert [e.lfs.sha256 for e in listing if e.path == "model.safetensors"] == ["*" * 64]


def test_signed_urls_expire_and_keep_to_their_range(origin):
    free, bound = signed_url(origin), signed_url(origin, Range="bytes=0-9")
    assert get(free, Range="bytes=5-9").data == WEIGHTS[5:10]
    assert get(free, Range="bytes=3000000-").status == 416
    assert get(bound, Range="bytes=0-9").status == 206
    assert get(bound, Range="bytes=5-9").status == 403
    assert get(free.replace("%2F", "/")).status == 403
    origin.ignore_range = True
    assert get(free, Range="bytes=5-9").data == WEIGHTS
    origin.url_lifetime = 0
    assert get(signed_url(origin)).status == 403


def test_a_fault_hits_only_the_chosen_requests(origin):
    fault = origin.fault("content", Status(503), times=2, path="model.", after=1)
    assert get(f"{origin.url}/acme/tiny/resolve/main/config.json").status == 200
    assert [get(origin.url + RESOLVE).status for _ in range(4)] == [200, 503, 503, 200]
    assert fault.hits == 2


@pytest.mark.parametrize("on_disk", [False, True])
def test_flip_changes_one_byte(origin, tmp_path, on_disk):
    if on_disk:
        (tmp_path / "weights").write_bytes(WEIGHTS)
        origin.commit("acme/tiny", {"model.safetensors": tmp_path / "weights"})
    origin.fault("content", Flip(100), times=1)
    url = signed_url(origin)
    assert get(url, Range="bytes=0-99").data == WEIGHTS[:100]
    flipped = WEIGHTS[50:100] + bytes([WEIGHTS[100] ^ 0xFF]) + WEIGHTS[101:]
    assert get(url, Range="bytes=50-").data == flipped
    assert get(url).data == WEIGHTS


@pytest.mark.parametrize("action", [Hang(), Stall(1000), Trickle(0.05)])
def test_a_held_answer_goes_on_when_cleared(origin, action):
    fault = origin.fault("content", action)
    with ThreadPoolExecutor() as pool:
        response = pool.submit(get, origin.url + RESOLVE)
        time.sleep(0.3)
        assert not response.done()
        assert origin.sent() <= 1000
        fault.clear()
        assert response.result().data == WEIGHTS


def test_reset_comes_after_the_given_bytes(origin):
    origin.fault("content", Reset(1000))
    with connect(signed_url(origin)) as connection:
        response = connection.getresponse()
        assert response.read(1000) == WEIGHTS[:1000]
        with pytest.raises(ConnectionResetError):
            response.read(1)


def test_stop_cuts_connections_and_start_reuses_the_ports(origin):
    url = signed_url(origin)
    origin.fault("content", Stall(10), times=1)
    with connect(url) as connection:
        response = connection.getresponse()
        origin.stop()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    with pytest.raises(ConnectionRefusedError):
        connect(url)
    origin.start()
    assert get(url).data == WEIGHTS


@pytest.mark.parametrize(("connections", "floor"), [(1, 0.35), (8, 0.65)])
def test_the_link_is_a_floor(origin, connections, floor):
    url = signed_url(origin)
    origin.shape(latency=0.05, per_connection=10e6, total=40e6)
    start = time.monotonic()
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(get, [url] * connections))
    assert floor - 0.01 < time.monotonic() - start < floor * 3


@pytest.mark.parametrize("secure", [False, True])
def test_proxy_carries_plain_and_tls_requests(tmp_path, secure):
    tls = make_certificate(tmp_path) if secure else None
    context = ssl.create_default_context(cafile=tls[0]) if tls else None
    with Hub(tls) as hub, Proxy() as proxy:
        hub.commit("acme/tiny", FILES)
        with urllib3.ProxyManager(proxy.url, ssl_context=context) as pool:
            assert pool.request("GET", hub.url + RESOLVE).data == WEIGHTS
        assert [passage.method for passage in proxy.requests] == ["CONNECT" if tls else "GET"] * 2
