"""Fixtures for a fresh bucket in each kind of store, filled without the code under test."""

import itertools
import json
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

import pytest

from modelfs.store_settings import StoreSettings
from modelfs.store_settings.tables import stores_from
from tests.support import minio as real
from tests.support.ais import Ais

KINDS = ("s3", "ais", "local")
AIS_TOKEN = "ais-test-token"
_numbers = itertools.count()


class Bucket:
    """`table` is what `[stores.NAME]` holds for it."""

    def __init__(self, **table: object) -> None:
        self.table = table
        self.kind = str(table["kind"])
        self.name = f"bucket-{next(_numbers)}"
        self.url = f"{self.kind}://{self.name}"

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def config(self, store: str = "", **changes: object) -> str:
        """TOML for a store, named after its kind unless `store` says. None drops a setting."""
        table = {key: value for key, value in (self.table | changes).items() if value is not None}
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        return f"[stores.{store or self.kind}]\n{''.join(lines)}"

    def settings(self, **changes: object) -> StoreSettings:
        return stores_from(tomllib.loads(self.config("it", **changes))["stores"], Path())["it"]


class S3Bucket(Bucket):
    def __init__(self, server: real.Minio) -> None:
        keys = {"access_key": real.ACCESS_KEY, "secret_key": real.SECRET_KEY}
        super().__init__(kind="s3", endpoint=server.url, **keys)
        self.server = server
        server.api.create_bucket(Bucket=self.name)

    def put(self, key: str, data: bytes) -> None:
        self.server.api.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key: str) -> bytes:
        return self.server.api.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key: str) -> None:
        self.server.api.delete_object(Bucket=self.name, Key=key)

    def keys(self) -> list[str]:
        pages = self.server.api.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))

    def login_for(self, prefix: str) -> dict[str, str]:
        """Settings for temporary keys that may list and read one prefix."""
        arn = f"arn:aws:s3:::{self.name}"
        read = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"{arn}/{prefix}/*"]}
        listing = {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [arn]}
        only = {"Condition": {"StringLike": {"s3:prefix": [f"{prefix}/*"]}}}
        keys = self.server.client("sts").assume_role(
            RoleArn="arn:aws:iam:::role/ignored",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [read, listing | only]}),
        )["Credentials"]
        return {
            "access_key": keys["AccessKeyId"],
            "secret_key": keys["SecretAccessKey"],
            "session_token": keys["SessionToken"],
        }

    def make_public(self, listing: bool = True) -> None:
        """Let anonymous clients read, and list."""
        statement = {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:ListBucket"] if listing else ["s3:GetObject"],
            "Resource": [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.server.api.put_bucket_policy(Bucket=self.name, Policy=policy)


class AisBucket(Bucket):
    def __init__(self, server: Ais) -> None:
        super().__init__(kind="ais", endpoint=server.url, token=server.token)
        self.server = server
        self._objects = server.buckets[self.name] = {}

    def put(self, key: str, data: bytes) -> None:
        self.server.put(self.name, key, data)

    def get(self, key: str) -> bytes:
        return self._objects[key].data

    def delete(self, key: str) -> None:
        del self._objects[key]

    def keys(self) -> list[str]:
        return sorted(self._objects)


class LocalBucket(Bucket):
    def __init__(self, root: Path) -> None:
        super().__init__(kind="local", path=str(root))
        self.folder = root / self.name
        self.folder.mkdir(parents=True)

    def put(self, key: str, data: bytes) -> None:
        """In place, as `cp` does."""
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / key).write_bytes(data)

    def get(self, key: str) -> bytes:
        return (self.folder / key).read_bytes()

    def delete(self, key: str) -> None:
        (self.folder / key).unlink()

    def keys(self) -> list[str]:
        files = (path for path in self.folder.rglob("[!.]*") if path.is_file())
        return sorted(str(path.relative_to(self.folder)) for path in files)


def folder(fs, bucket: Bucket, store: str = "") -> Path:
    """The bucket in a mount."""
    return fs.path / "stores" / (store or bucket.kind) / bucket.name


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not real.program():
        pytest.skip("MinIO is not installed; scripts/test installs it")
    folder = tmp_path_factory.mktemp("minio")
    with real.Minio(folder) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture
def ais():
    with Ais(AIS_TOKEN) as running:
        yield running


@pytest.fixture
def s3_bucket(minio):
    return S3Bucket(minio)


@pytest.fixture
def ais_bucket(ais):
    return AisBucket(ais)


@pytest.fixture
def local_bucket(public_tmp):
    return LocalBucket(public_tmp / "store")


@pytest.fixture(params=KINDS)
def bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")
