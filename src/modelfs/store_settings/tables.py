"""Reads the `[stores.NAME]` and `[shared]` tables, and the variables that stand in for them."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from modelfs.errors import BadInput
from modelfs.store_settings import (
    MAX_STORES,
    AisSettings,
    LocalSettings,
    S3Settings,
    SharedSettings,
    StoreSettings,
    header_text,
    is_region,
    no_such_store,
)
from modelfs.units import parse_duration
from modelfs.values import at, hint, one_of, plain_text, switch, within

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_KINDS: dict[str, type[StoreSettings]] = {
    "s3": S3Settings,
    "ais": AisSettings,
    "local": LocalSettings,
}
_S3_LOGIN = (
    *("access_key", "secret_key", "session_token"),
    *("access_key_file", "secret_key_file", "profile", "credentials"),
)
# Of two variables for one setting, the later wins.
_AWS_PLACE = {
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ENDPOINT_URL_S3": "endpoint",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_CA_BUNDLE": "ca_file",
}
_AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "access_key",
    "AWS_SECRET_ACCESS_KEY": "secret_key",
    "AWS_SESSION_TOKEN": "session_token",
}
_AIS = {
    "AIS_ENDPOINT": "endpoint",
    "AIS_AUTHN_TOKEN": "token",
    "AIS_AUTHN_TOKEN_FILE": "token_file",
    "AIS_CLIENT_CA": "ca_file",
    "AIS_CRT": "cert_file",
    "AIS_CRT_KEY": "cert_key_file",
    "AIS_SKIP_VERIFY_CRT": "skip_verify",
}


def stores_from(tables: object, folder: Path) -> dict[str, StoreSettings]:
    """The `[stores.NAME]` tables of a file in `folder`, and what the environment defines."""
    tables = _table(tables, "stores")
    if len(tables) > MAX_STORES:
        raise BadInput(f"there are over {MAX_STORES} stores")
    if os.environ.get("AIS_ENDPOINT"):
        tables.setdefault("ais", {})
    if _aws_login() or "endpoint" in _variables(_AWS_PLACE):
        tables.setdefault("s3", {})
    stores = {}
    for name, table in tables.items():
        if not _NAME.fullmatch(name):
            raise BadInput(f"{name!r} is not a store's name", "use letters, digits, . _ and -")
        with at(f"stores.{name}"):
            stores[name] = _store(name, _table(table, "it"), folder)
    return stores


def shared_from(table: object, stores: Mapping[str, StoreSettings]) -> SharedSettings | None:
    if table is None:
        return None
    with at("shared"):
        known = ["url", "publish", "publish_private", "lease"]
        values = _values(_table(table, "it"), known, Path())
        if "url" not in values:
            raise BadInput("url is missing", "write one like s3://bucket/prefix")
        store, bucket, prefix = _tier_place(values["url"], stores)
        shared = SharedSettings(store=store, bucket=bucket, prefix=prefix, **values)
        if shared.publish_private and not shared.publish:
            raise BadInput("publish_private is set, and publish is not", "set publish = true")
        if shared.publish_private and not store.private:
            raise BadInput(
                "publish_private is set, and anybody can read this store",
                "use a store with credentials, or a folder that is not public",
            )
        return shared


def _tier_place(url: str, stores: Mapping[str, StoreSettings]) -> tuple[StoreSettings, str, str]:
    name, _, rest = ("file", "", url) if url.startswith("/") else url.partition("://")
    if name == "file" and rest.startswith("/") and (path := Path(os.path.normpath(rest))).name:
        return LocalSettings(path=path.parent), path.name, ""
    parts = rest.rstrip("/").split("/")
    if name in ("file", "http", "https") or "@" in parts[0] or {"", ".", ".."} & set(parts):
        raise BadInput(
            "url names no bucket", "write STORE://bucket/prefix, or a folder's absolute path"
        )
    if not (store := stores.get(name) or stores.get(name.lower())):
        raise no_such_store(name)
    return store, parts[0], "/".join(parts[1:])


def _store(name: str, table: dict[str, object], folder: Path) -> StoreSettings:
    if (named := table.pop("kind", name if name in _KINDS else None)) is None:
        raise BadInput("kind is missing", f"the kinds are {', '.join(_KINDS)}")
    with at("kind"):
        kind = _KINDS[str(one_of(*_KINDS)(str(named).strip().lower()))]
    values = _values(table, [setting.name for setting in fields(kind)], folder)
    if kind is S3Settings:
        return _s3(values, overridden=name == "s3")
    if kind is AisSettings:
        return _ais(values, _variables(_AIS) if name == "ais" else {})
    if "path" not in values:
        raise BadInput("path is missing", "name the folder that holds the buckets")
    return LocalSettings(**values)


def _s3(values: dict[str, Any], overridden: bool) -> S3Settings:
    """AWS_* beat the table of the store `s3`. In other stores they fill in, bar the endpoint."""
    place, login = _variables(_AWS_PLACE), _aws_login()
    own = {key: values.pop(key) for key in _S3_LOGIN if key in values}
    if overridden:
        values |= place | (own if "credentials" in own else login or own)
    else:
        place.pop("endpoint", None)
        values = place | values | (own or login)
    access, secret = (
        sum(bool(values.get(key)) for key in (name, f"{name}_file"))
        for name in ("access_key", "secret_key")
    )
    if access != secret:
        raise BadInput("the access key and the secret key go together", "give each of them once")
    if access + bool(values.get("profile")) + ("credentials" in values) > 1:
        raise BadInput(
            "credentials are given twice", "keep keys, key files, profile or credentials"
        )
    return S3Settings(**values)


def _ais(values: dict[str, Any], variables: dict[str, Any]) -> AisSettings:
    if "token_file" in variables:
        values.pop("token", None)
    values |= variables
    if "endpoint" not in values:
        raise BadInput("endpoint is missing", "give a gateway's URL, here or in AIS_ENDPOINT")
    return AisSettings(**values)


def _aws_login() -> dict[str, Any]:
    if (keys := _variables(_AWS_KEYS)).keys() & {"access_key", "secret_key"}:
        return keys
    if os.environ.get("AWS_PROFILE") or os.environ.get("AWS_SHARED_CREDENTIALS_FILE"):
        return {"profile": os.environ.get("AWS_PROFILE") or "default"}
    return {}


def _variables(settings: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for variable, key in settings.items():
        if text := os.environ.get(variable, "").strip():
            with at(variable):
                values[key] = _value(key, text, Path.cwd())
    return values


def _table(value: object, what: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise BadInput(f"{what} must be a table")
    return dict(value)


def _values(table: Mapping[str, object], known: list[str], folder: Path) -> dict[str, Any]:
    values = {}
    for key, raw in table.items():
        with at(key):
            if key not in known:
                raise BadInput("no such setting", hint(key, known, "settings"))
            if not isinstance(raw, str | int | float) or not (text := str(raw).strip()):
                raise BadInput("expected one value that is not empty")
            values[key] = _value(key, text, folder)
    return values


def _value(key: str, text: str, folder: Path) -> object:
    if key == "path" or key.endswith("_file"):
        return Path(os.path.abspath(folder / os.path.expanduser(plain_text(text))))
    return _PARSERS.get(key, header_text)(text)


def _endpoint(text: str) -> str:
    try:
        parts = urlsplit(header_text(text))
        default = {"http": 80, "https": 443}[parts.scheme]
        valid = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError, KeyError:
        valid = False
    if not valid or " " in text:
        raise BadInput("it is not a URL", "write one like https://store.example.com:9000")
    if "@" in parts.netloc:
        raise BadInput("it holds a login", "give keys or a token instead")
    host = parts.netloc.lower().removesuffix(f":{default}")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _region(text: str) -> str:
    if not is_region(text):
        raise BadInput(f"{text!r} is not a region", "write one like us-east-1")
    return text


_PARSERS: dict[str, Callable[[str], object]] = {
    "endpoint": _endpoint,
    "region": _region,
    "credentials": one_of("instance", "none"),
    "ttl": parse_duration,
    "url": plain_text,
    "lease": within(parse_duration, "1s", "10m"),
    **dict.fromkeys(["public", "skip_verify", "publish", "publish_private"], switch),
}
