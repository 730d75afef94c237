import os
from pathlib import Path

import pytest

from modelfs.config import load
from modelfs.errors import BadInput
from modelfs.store_settings import AisSettings, LocalSettings

S3 = '[stores.s3]\nendpoint = "http://127.0.0.1:1"\n'


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AIS_", "MODELFS_")):
            monkeypatch.delenv(name)

    def make(text="", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "config.toml").write_text(text)
        return load(tmp_path / "config.toml", {})

    return make


def test_variables_alone_define_stores(config):
    assert config().stores == {} and config().shared is None
    stores = config(AIS_ENDPOINT=" HTTP://Gateway:80/ ").stores
    assert stores == {"ais": AisSettings(endpoint="http://gateway")} and not stores["ais"].private
    s3 = config(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="hush", AWS_REGION="r").stores["s3"]
    assert s3.private and s3.region == "r" and "hush" not in f"{s3} {s3.identity}"


def test_variables_beat_the_table_of_their_own_store_only(config):
    stores = config(
        f'{S3}[stores.own]\nkind = "s3"\nendpoint = "http://own"\naccess_key = "a"\n'
        'secret_key = "b"\n[stores.open]\nkind = "S3"\ncredentials = "none"\n'
        '[stores.other]\nkind = "ais"\nendpoint = "http://other"',
        AWS_ENDPOINT_URL="http://variable",
        AWS_ACCESS_KEY_ID="id",
        AWS_SECRET_ACCESS_KEY="key",
        AWS_SESSION_TOKEN="token",
        AIS_AUTHN_TOKEN="token",
    ).stores
    assert (stores["s3"].endpoint, stores["s3"].session_token) == ("http://variable", "token")
    assert (stores["own"].endpoint, stores["own"].session_token) == ("http://own", "")
    assert not stores["open"].private and not stores["other"].private
    assert len({store.identity for store in stores.values()}) == len(set(stores.values())) == 4


def test_a_folder_is_private_and_relative_to_the_file(config, tmp_path):
    store = config('[stores.nfs]\nkind = "local"\npath = "data/"').stores["nfs"]
    assert store.path == tmp_path / "data" and store.private
    assert not config('[stores.local]\npath = "/a"\npublic = true').stores["local"].private


def test_the_tier_is_in_a_store_or_a_folder(config):
    made = config(f'{S3}[shared]\nurl = "s3://bucket/a b/c/"\npublish = true')
    assert made.shared.store == made.stores["s3"] and made.shared.publish
    assert (made.shared.bucket, made.shared.prefix) == ("bucket", "a b/c")
    for url in ("/nfs/tier/", "file:///nfs/tier"):
        shared = config(f'[shared]\nurl = "{url}"').shared
        assert (shared.store, shared.bucket) == (LocalSettings(path=Path("/nfs")), "tier")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stores = 1", "must be a table"),
        ("[stores.x]", "stores.x: kind is missing"),
        ('[stores.x]\nkind = "gcs"', "not one of s3, ais, local"),
        ('[stores."a/b"]', "not a store's name"),
        ("[stores.ais]", "endpoint is missing"),
        ("[stores.local]", "path is missing"),
        ('[stores.s3]\nendpont = "x"', "did you mean endpoint"),
        ('[stores.s3]\nendpoint = "host:9000"', "endpoint: it is not a URL"),
        ('[stores.s3]\nendpoint = "http://me:hush@host"', "holds a login"),
        ('[stores.s3]\nsecret_key = "hush"', "go together"),
        ('[stores.s3]\nsecret_key = "hush\\nx"', "cannot be sent"),
        ('[stores.s3]\nprofile = "a"\ncredentials = "instance"', "given twice"),
        ("[shared]", "url is missing"),
        ('[shared]\nurl = "ais://bucket"', "set AIS_ENDPOINT"),
        (f'{S3}[shared]\nurl = "s3://bucket/../x"', "names no bucket"),
        (f'{S3}[shared]\nurl = "s3://me:hush@bucket"', "names no bucket"),
        (f'{S3}[shared]\nurl = "s3://b"\npublish = true\npublish_private = true', "anybody can"),
    ],
)
def test_a_mistake_is_named_without_the_secret(config, text, words):
    with pytest.raises(BadInput, match=words) as caught:
        config(text)
    assert "hush" not in str(caught.value)
