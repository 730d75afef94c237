"""NVIDIA AIStore's native API. A gateway redirects each object's request to a storage node."""

import re
import time
from collections.abc import Iterable
from functools import partial
from typing import BinaryIO

import msgspec

from modelfs.errors import Denied, ModelfsError, NotFound
from modelfs.origins.http import REDIRECTS, origin_of, trust_in
from modelfs.origins.protocol import Changed, Source
from modelfs.origins.stores.protocol import (
    PAGE,
    ObjectInfo,
    Page,
    entries_in,
    is_name,
    names_of,
    no_such_key,
    prefix_of,
)
from modelfs.origins.stores.web import (
    Answer,
    RangedObject,
    Web,
    path_of,
    read_secret,
    size_of,
    understanding,
)
from modelfs.origins.tls_worker import Trust
from modelfs.store_settings import AisSettings
from modelfs.units import MIB

_NO_RECURSION = 2048
_FOLDER = 256
_SETTLE = 0.5  # seconds


class _Listed(msgspec.Struct):
    name: str
    size: str | int = 0
    checksum: str = ""
    version: str = ""
    flags: int = 0


class _Listing(msgspec.Struct):
    uuid: str = ""
    continuation_token: str = ""
    entries: list[_Listed] | None = None


class _Bucket(msgspec.Struct):
    name: str


class _Token(msgspec.Struct):
    token: str


class AisStore:
    def __init__(self, settings: AisSettings, timeout: float, connections: int) -> None:
        self._settings = settings
        self._web = Web(timeout, connections, _trust(settings))

    def buckets(self) -> list[str]:
        answer = self._ask("GET", self._url("buckets"), body=b'{"action":"list"}')
        if answer.status == 403:
            answer.drop()
            return []
        with understanding("a list of buckets"):
            found = msgspec.json.decode(answer.expect().read(), type=list[_Bucket] | None)
        return [bucket.name for bucket in found or () if is_name(bucket.name)]

    def has_bucket(self, bucket: str) -> bool:
        try:
            self._ask("HEAD", self._url(f"buckets/{path_of(bucket)}")).expect().drop()
        except NotFound:
            return False
        return True

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        answer = self._ask("HEAD", self._object(bucket, key)).expect()
        answer.drop()
        with understanding("an object's size"):
            return _info(answer.headers.get("Content-Length", 0), *_marks(answer))

    def is_prefix(self, bucket: str, folder: str) -> bool:
        try:
            listing = self._list(bucket, folder, None, 1, flags=0)
        except NotFound:
            return False
        return bool(listing.entries or listing.continuation_token)

    def page(self, bucket: str, folder: str, cursor: str | None = None, most: int = PAGE) -> Page:
        listing = self._list(bucket, folder, cursor, most, _NO_RECURSION)
        with understanding("a listing"):
            keys = [
                (it.name, None if it.flags & _FOLDER else _info(it.size, it.version, it.checksum))
                for it in listing.entries or ()
            ]
        token = listing.continuation_token
        return Page(entries_in(folder, keys), f"{listing.uuid} {token}" if token else None)

    def source(self, bucket: str, key: str, info: ObjectInfo) -> Source:
        def ask(headers: dict[str, str]) -> Answer:
            if info.version == _version("", ""):
                raise ModelfsError(
                    "the bucket keeps no versions or checksums, so an overwrite would go unseen",
                    "turn one of them on",
                )
            answer = self._ask("GET", self._object(bucket, key), headers).expect((200, 206, 416))
            try:
                # There is no If-Match, and a bucket may send the checksum of the range alone.
                if answer.status == 416 or _version(*_marks(answer)) != info.version:
                    if answer.status == 416 or not headers:
                        raise Changed
                    source.locate()
            except ModelfsError:
                answer.drop()
                raise
            return answer

        source = RangedObject(info, partial(self.stat, bucket, key), ask)
        return source

    def get(self, bucket: str, key: str, most: int) -> tuple[bytes, str]:
        answer = self._ask("GET", self._object(bucket, key)).expect()
        return answer.read(most), _version(*_marks(answer))

    def put(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        self._put(bucket, key, iter(lambda: file.read(MIB), b""), size)

    def swap(self, bucket: str, key: str, data: bytes, version: str | None) -> str | None:
        """AIStore has no conditional write. Of those who write at once, the last one wins, so
        each looks again a moment later. A write that takes longer than that can make two win."""
        if self._current(bucket, key) != version:
            return None
        self._put(bucket, key, data, len(data))
        time.sleep(_SETTLE)
        try:
            found, version = self.get(bucket, key, len(data) + MIB)
        except NotFound:
            return None
        return version if found == data else None

    def delete(self, bucket: str, key: str) -> None:
        self._ask("DELETE", self._object(bucket, key)).expect((200, 204, 404)).drop()

    def _current(self, bucket: str, key: str) -> str | None:
        try:
            return self.stat(bucket, key).version
        except NotFound:
            return None

    def _put(self, bucket: str, key: str, body: bytes | Iterable[bytes], size: int) -> None:
        """The gateway is asked with no content, which it would not read."""
        redirect = self._ask("PUT", self._object(bucket, key), follow=False).expect(REDIRECTS)
        length = {"Content-Length": str(size)}
        self._ask("PUT", redirect.url, length, body, follow=False).expect().drop()

    def _list(
        self, bucket: str, folder: str, cursor: str | None, most: int, flags: int
    ) -> _Listing:
        names_of(bucket, folder)
        uuid, _, token = (cursor or "").partition(" ")
        request = {
            "prefix": prefix_of(folder),
            "props": "name,size,checksum,version",
            "pagesize": most,
            "flags": str(flags),
            "uuid": uuid,
            "continuation_token": token,
        }
        body = msgspec.json.encode({"action": "list", "value": request})
        answer = self._ask("GET", self._url(f"buckets/{path_of(bucket)}"), body=body).expect()
        with understanding("a listing"):
            return msgspec.json.decode(answer.read(), type=_Listing)

    def _object(self, bucket: str, key: str) -> str:
        if not key:
            raise no_such_key()
        return self._url(f"objects/{path_of(bucket, key)}")

    def _url(self, path: str) -> str:
        return f"{self._settings.endpoint}/v1/{path}?provider=ais"

    def _ask(
        self,
        method: str,
        url: str,
        headers: dict[str, str] | None = None,
        body: bytes | Iterable[bytes] | None = None,
        follow: bool = True,
    ) -> Answer:
        def for_hop(hop: str) -> dict[str, str]:
            sent = {"Content-Type": "application/json"} if body and method == "GET" else {}
            if origin_of(hop) == origin_of(self._settings.endpoint) and (token := self._token()):
                sent["Authorization"] = f"Bearer {token}"
            return sent | (headers or {})

        return self._web.ask(method, url, for_hop, body, follow=follow)

    def _token(self) -> str:
        """`ais auth login` saves the token in JSON. People save it bare."""
        if self._settings.token or not (file := self._settings.token_file):
            return self._settings.token
        text = read_secret(file)
        try:
            return msgspec.json.decode(text, type=_Token).token if text.startswith("{") else text
        except ValueError:
            raise Denied(f"{file} holds no token", "log in again") from None


def _marks(answer: Answer) -> tuple[str, str]:
    return answer.headers.get("Ais-Version", ""), answer.headers.get("Ais-Checksum-Value", "")


def _version(number: str, checksum: str) -> str:
    """The number alone starts again when a key is deleted."""
    return f"{number}:{checksum}"


def _info(size: str | int, number: str, checksum: str) -> ObjectInfo:
    """A listing does not name the checksum's type, but only XXH64 has 16 digits."""
    xxh64 = checksum if re.fullmatch(r"[0-9a-f]{16}", checksum) else None
    return ObjectInfo(size_of(size), _version(number, checksum), xxh64=xxh64)


def _trust(settings: AisSettings) -> Trust:
    identity = (
        str(file) if file else None for file in (settings.cert_file, settings.cert_key_file)
    )
    return Trust(trust_in(settings.ca_file).bundle, not settings.skip_verify, *identity)
