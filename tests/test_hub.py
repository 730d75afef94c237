"""The Hub as it really is: limited, redirecting, mirrored, proxied and sometimes down."""

import errno
import os
import time

import pytest

from tests.support.hub import Hang, Hub, Reset, Stall, Status, Trickle, make_certificate
from tests.support.proxy import Proxy
from tests.support.readers import (
    MIB,
    absent,
    content,
    eventually,
    fails,
    hashes,
    mapper,
    settled,
    sha,
)

WEIGHTS = content(30 * MIB + 1)
FILES = {"config.json": b"{}", "tokenizer.json": content(3 * MIB), "model.safetensors": WEIGHTS}
IMPATIENT = 'open_timeout = "1s"\nread_timeout = "2s"\nstall_timeout = "0.5s"'


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", FILES)


def load(fs, rev="main"):
    assert {name: (fs.model("acme/tiny", rev) / name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize(
    "outage",
    [Status(429, {"Retry-After": "200"}, b"<html>slow down</html>"), Status(500), Hang(), None],
    ids=["429", "500", "silent", "down"],
)
def test_what_is_cached_needs_no_network(mount, hub, commit, outage):
    fs = mount(config='branch_ttl = "0s"\nbranch_hold = "0s"\nopen_timeout = "1h"')
    load(fs)
    fs.stop()
    hub.fault("any", outage) if outage else hub.stop()
    fs.start()
    for rev in ("main", commit, commit[:8]):
        load(fs, rev)
        assert absent(fs.model("acme/tiny", rev) / "adapter_config.json")


def test_offline_mode_serves_the_cache_and_asks_nothing(mount, hub):
    hub.commit("acme/other", FILES)
    fs = mount(config='branch_ttl = "0s"\nbranch_hold = "0s"')
    (fs.model("acme/tiny") / "config.json").read_bytes()
    fs.env["HF_HUB_OFFLINE"] = "1"
    fs.restart()
    hub.reset_counts()
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"
    for path in (fs.model("acme/tiny") / "model.safetensors", fs.model("acme/other")):
        with fails(errno.EIO):
            os.open(path, os.O_RDONLY)
        assert "offline mode" in fs.json("why", path, check=False)["cause"]
    assert hub.count() == 0


@pytest.mark.parametrize(
    "outage", [Status(503), Status(200, body=b"<html>"), Hang(), None], ids=repr
)
def test_an_outage_is_eio_and_is_not_remembered_as_not_found(mount, hub, outage):
    fs = mount(config=IMPATIENT)
    hub.fault("any", outage) if outage else hub.stop()
    with fails(errno.EIO):
        os.stat(fs.model("acme/tiny"))
    assert fs.json("why", "acme/tiny", check=False)["errno"] == "EIO"
    hub.clear_faults() if outage else hub.start()
    eventually(lambda: os.path.isdir(fs.model("acme/tiny")), seconds=10)
    load(fs)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("outage", [Status(503), Hang(), None], ids=repr)
def test_an_uncached_file_fails_at_open_during_an_outage(mount, hub, name, outage):
    fs = mount(config=IMPATIENT)
    os.listdir(fs.model("acme/tiny"))
    hub.fault("any", outage) if outage else hub.stop()
    with fails(errno.EIO):
        (fs.model("acme/tiny") / name).open()
    hub.clear_faults() if outage else hub.start()
    settled(fs)
    load(fs)


@pytest.mark.parametrize(
    "fault", [Stall(700_000), Reset(700_000), Trickle(), Hang(), Status(503), Status(403)], ids=repr
)
def test_a_passing_fault_in_a_download_goes_unnoticed(mount, hub, fault):
    fs = mount(config='stall_timeout = "0.5s"')
    hit = hub.fault("cdn", fault, times=4, after=3, path="model.safetensors")
    with mapper(fs.model("acme/tiny") / "model.safetensors") as child:
        assert hashes(child) == [sha(WEIGHTS)]
    assert hit.hits == 4
    assert hub.sent() < len(WEIGHTS) + 4 * MIB


@pytest.mark.parametrize("fault", [Stall(100), Trickle(), Status(403)], ids=repr)
def test_a_lasting_fault_in_a_download_ends_in_eio(mount, hub, fault):
    fs = mount(config=IMPATIENT)
    path = fs.model("acme/tiny") / "model.safetensors"
    hub.fault("cdn", fault)
    with path.open("rb") as file, fails(errno.EIO):
        file.read(100)
    assert not fs.json("why", path, check=False)["ok"]
    assert hub.count("resolve") < 60
    hub.clear_faults()
    settled(fs)
    assert path.read_bytes() == WEIGHTS


@pytest.mark.parametrize("kind", ["info", "tree", "resolve", "cdn"])
@pytest.mark.parametrize(
    "headers",
    [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": "2"}],
    ids=["RateLimit", "Retry-After"],
)
def test_429_is_waited_out_for_as_long_as_it_says(mount, hub, kind, headers):
    fs = mount(config='open_timeout = "1s"')
    hub.fault(kind, Status(429, headers), times=1)
    began = time.monotonic()
    load(fs)
    assert time.monotonic() - began >= 2


def test_429_holds_back_other_calls_too(mount, hub):
    fs = mount()
    hub.fault("api", Status(429, {"RateLimit": '"api";r=0;t=1000'}))
    for number in range(5):
        with fails(errno.EIO):
            os.stat(fs.model(f"acme/model{number}"))
    assert hub.count() == 1
    assert "rate limiting" in fs.json("why", "acme/tiny", check=False)["cause"]


def test_signed_urls_that_expire_are_renewed_and_never_logged(mount, hub):
    hub.url_lifetime = 1
    hub.shape(total=8e6)
    fs = mount(config="connections = 2")
    assert (fs.model("acme/tiny") / "model.safetensors").read_bytes() == WEIGHTS
    assert any(request.status == 403 for request in hub.requests)
    assert 2 <= hub.count("resolve") <= 8
    assert not any(request.range for request in hub.requests if request.kind == "resolve")
    assert "Expires" not in fs.log()


def test_a_paged_tree_survives_a_failed_page(mount, hub):
    names = [f"file{number:04}" for number in range(3000)]
    hub.commit("acme/many", dict.fromkeys(names, b"x"))
    hub.fault("tree", Status(500), times=1, after=1)
    assert os.listdir(mount().model("acme/many")) == names
    assert hub.count("tree") == 4


def test_a_partial_listing_is_never_kept(mount, hub):
    hub.page_size = 1
    fs = mount(config=IMPATIENT)
    second_page = hub.fault("tree", Status(500), after=1)
    with fails(errno.EIO):
        os.listdir(fs.model("acme/tiny"))
    second_page.clear()
    fs.restart()
    assert os.listdir(fs.model("acme/tiny")) == sorted(FILES)


@pytest.mark.parametrize("ignore_range", [False, True])
@pytest.mark.parametrize("mirror", [False, True])
def test_mirrors(mount, hub, mirror, ignore_range):
    weights = content(100 * MIB)
    hub.commit("acme/big", {"model.safetensors": weights})
    hub.mirror, hub.ignore_range = mirror, ignore_range
    hub.shape(per_connection=100e6)
    fs = mount()
    load(fs)
    hub.reset_counts()
    with mapper(fs.model("acme/big") / "model.safetensors") as child:
        assert hashes(child) == [sha(weights)]
    assert hub.sent() == len(weights)


def test_a_mirror_that_ignores_range_and_resets_is_read_again_from_its_start(mount, hub):
    hub.ignore_range = True
    fs = mount()
    with (fs.model("acme/tiny") / "model.safetensors").open("rb") as file:
        reset = hub.fault("cdn", Reset(20 * MIB))
        start = file.read(18 * MIB)
        reset.clear()
        assert start + file.read() == WEIGHTS


def test_a_proxy_carries_everything_unless_no_proxy_says_otherwise(mount, hub):
    with Proxy() as proxy:
        load(mount(env={"HTTP_PROXY": proxy.url}))
        assert len(proxy.requests) == hub.count() > 0
        proxy.requests.clear()
        load(mount(env={"http_proxy": proxy.url, "NO_PROXY": "127.0.0.1"}))
        assert proxy.requests == []


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_tls_is_checked_against_the_given_ca_and_tunnelled(mount, tmp_path, variable):
    certificate = make_certificate(tmp_path)
    with Hub(tls=certificate) as secure, Proxy() as proxy:
        secure.commit("acme/tiny", FILES)
        distrustful = mount(endpoint=secure.url, config=IMPATIENT)
        why = distrustful.json("why", "acme/tiny", check=False)
        assert "CERTIFICATE" in why["cause"] and "REQUESTS_CA_BUNDLE" in why["remedy"]
        load(mount(endpoint=secure.url, env={variable: certificate[0], "HTTPS_PROXY": proxy.url}))
        assert {request.method for request in proxy.requests} == {"CONNECT"}


def test_why_has_different_words_for_each_cause(mount, hub):
    hub.commit("acme/gated", FILES, gated=True)
    hub.commit("acme/vanished", FILES | {"model.safetensors": b"gone"})
    hub.fault("resolve", Status(404, {"X-Error-Code": "EntryNotFound"}), path="vanished")
    hub.fault("api", Status(503), path="unlucky")
    fs = mount(limit="20MiB", config=IMPATIENT)
    expected = {
        "acme/typo/main/config.json": errno.ENOENT,
        "acme/tiny/typo/config.json": errno.ENOENT,
        "acme/tiny/main/typo.json": errno.ENOENT,
        "acme/vanished/main/model.safetensors": errno.ENOENT,
        "acme/gated/main/config.json": errno.EACCES,
        "acme/tiny/main/model.safetensors": errno.ENOSPC,
        "acme/unlucky/main/config.json": errno.EIO,
    }
    causes = set()
    for path, code in expected.items():
        with fails(code):
            (fs.path / "models" / path).open()
        why = fs.json("why", fs.path / "models" / path, check=False)
        assert why["errno"] == errno.errorcode[code] and why["remedy"]
        assert f"{why['errno']}: {why['cause']}; {why['remedy']}" in fs.log()
        causes.add(why["cause"])
    assert len(causes) == len(expected)


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_mirror_that_refuses_for_a_moment_is_no_sigbus(mount, hub, status):
    hub.mirror = True
    with mapper(mount().model("acme/tiny") / "model.safetensors", gated=True) as child:
        child.stdout.readline()
        refusal = hub.fault("any", Status(status), times=1)
        assert hashes(child) == [sha(WEIGHTS)]
    assert refusal.hits == 1


def test_a_bare_404_is_soon_forgotten(mount, hub):
    fs = mount()
    outage = hub.fault("any", Status(404))
    assert not os.path.isdir(fs.model("acme/tiny"))
    outage.clear()
    eventually(lambda: os.path.isdir(fs.model("acme/tiny")), seconds=15)


def test_a_slow_link_is_no_stall(mount, hub):
    weights = content(5 * MIB)
    hub.commit("acme/slow", {"model.safetensors": weights})
    hub.shape(per_connection=250e3)
    fs = mount(config='stall_timeout = "1s"')
    assert (fs.model("acme/slow") / "model.safetensors").read_bytes() == weights
    assert hub.sent() == len(weights)


def test_why_judges_a_folder_by_what_a_loader_needs(mount, hub):
    hub.commit("acme/both", {"model.safetensors": content(MIB), "tf_model.h5": WEIGHTS})
    fs = mount(limit="20MiB")
    assert fs.json("why", fs.model("acme/both"))["ok"]
    assert fs.json("why", fs.model("acme/both").parent)["remedy"].endswith("acme/both/main")
