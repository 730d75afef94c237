"""S3 and what is compatible with it, with the bucket in the path.

botocore signs the requests, and they go through our own connections, which can cut a stalled read.
"""

import re
import time
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import BinaryIO
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree.ElementTree import Element, fromstring

from modelfs.errors import Denied, NotFound, Unavailable
from modelfs.origins.http import origin_of, trust_in
from modelfs.origins.protocol import Changed, Source
from modelfs.origins.stores import s3_upload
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
from modelfs.origins.stores.s3_login import Login
from modelfs.origins.stores.web import (
    Answer,
    RangedObject,
    Web,
    path_of,
    refusal,
    size_of,
    understanding,
)
from modelfs.recent import Recent
from modelfs.store_settings import S3Settings, is_region

_CUTS = 10  # connections that one conditional write may find cut
_MAX_KEY = 1024  # bytes
_BAD_LOGIN = (b"ExpiredToken", b"InvalidToken", b"InvalidTokenId", b"TokenRefreshRequired")
_NO_SUCH_NAME = (b"InvalidBucketName", b"XMinioInvalidObjectName", b"XMinioInvalidResourceName")


class S3Store:
    def __init__(self, settings: S3Settings, timeout: float, connections: int) -> None:
        self._settings = settings
        self._login = Login(settings)
        self._web = Web(timeout, connections, trust_in(settings.ca_file))
        self._regions = Recent[str, str]()  # of the buckets that are elsewhere

    def buckets(self) -> list[str]:
        answer = self._ask("GET", "", "")
        if self._is_off_limits(answer):
            return []
        with understanding("a list of buckets"):
            found = _parse(answer.expect(), "ListAllMyBucketsResult").iterfind(".//{*}Bucket")
            return [name for bucket in found if is_name(name := _text(bucket, "Name"))]

    def has_bucket(self, bucket: str) -> bool:
        """Keys that may list only a prefix get the benefit of the doubt."""
        try:
            answer = self._ask("GET", bucket, f"{path_of(bucket)}?list-type=2&max-keys=1")
            if not self._is_off_limits(answer):
                answer.expect().drop()
        except NotFound:
            return False
        return True

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        answer = self._ask("HEAD", bucket, _object(bucket, key))
        answer.drop()
        if answer.status == 400:  # an answer to HEAD does not say why
            self._ask("GET", bucket, _object(bucket, key), {"Range": "bytes=0-0"}).drop()
        headers = answer.expect().headers
        with understanding("an object's size, ETag and time"):
            modified = parsedate_to_datetime(headers["Last-Modified"])
            return _info(headers["Content-Length"], headers["ETag"], modified)

    def is_prefix(self, bucket: str, folder: str) -> bool:
        try:
            result = self._list(bucket, folder, None, 1)
        except NotFound:
            return False
        found = (result.find(f"{{*}}{tag}") for tag in ("Contents", "CommonPrefixes"))
        return any(one is not None for one in found) or _next(result) is not None

    def page(self, bucket: str, folder: str, cursor: str | None = None, most: int = PAGE) -> Page:
        result = self._list(bucket, folder, cursor, most)
        decode = unquote_plus if _text(result, "EncodingType") == "url" else str
        keys: list[tuple[str, ObjectInfo | None]] = []
        with understanding("a listing"):
            for item in result.iterfind("{*}CommonPrefixes"):
                keys.append((decode(_text(item, "Prefix")), None))
            for item in result.iterfind("{*}Contents"):
                if not (key := decode(_text(item, "Key"))).endswith("/"):
                    modified = datetime.fromisoformat(_text(item, "LastModified"))
                    keys.append((key, _info(_text(item, "Size"), _text(item, "ETag"), modified)))
        return Page(entries_in(folder, keys), _next(result))

    def source(self, bucket: str, key: str, info: ObjectInfo) -> Source:
        def ask(headers: dict[str, str]) -> Answer:
            pinned = headers | {"If-Match": f'"{info.version}"'}
            answer = self._ask("GET", bucket, _object(bucket, key), pinned)
            # Not every server heeds If-Match.
            if answer.status in (412, 416) or _version(answer.expect((200, 206))) != info.version:
                answer.drop()
                raise Changed
            return answer

        return RangedObject(info, partial(self.stat, bucket, key), ask)

    def get(self, bucket: str, key: str, most: int) -> tuple[bytes, str]:
        answer = self._ask("GET", bucket, _object(bucket, key)).expect()
        return answer.read(most), _version(answer)

    def put(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        path = _object(bucket, key)
        if size <= s3_upload.PART:
            return self._ask("PUT", bucket, path, body=file.read(size)).expect().drop()
        s3_upload.upload(
            lambda method, query, body: self._ask(method, bucket, f"{path}?{query}", body=body),
            file,
            size,
        )

    def swap(self, bucket: str, key: str, data: bytes, version: str | None) -> str | None:
        condition = {"If-None-Match": "*"} if version is None else {"If-Match": f'"{version}"'}
        # A server may refuse without reading the body, and then cut a connection that looks kept.
        # A write that is repeated after it has won only loses, which a lease can bear.
        began = time.monotonic()
        for tries_left in reversed(range(_CUTS)):
            try:
                answer = self._ask("PUT", bucket, _object(bucket, key), condition, data)
                break
            except Unavailable:
                if not tries_left or time.monotonic() - began > 1:
                    raise
        answer.drop()
        if answer.status in (409, 412) or (answer.status == 404 and version is not None):
            return None
        return _version(answer.expect())

    def delete(self, bucket: str, key: str) -> None:
        self._ask("DELETE", bucket, _object(bucket, key)).expect((200, 204, 404)).drop()

    def _list(self, bucket: str, folder: str, cursor: str | None, most: int) -> Element:
        if folder:
            _object(bucket, folder)
        query = {"list-type": 2, "delimiter": "/", "encoding-type": "url", "max-keys": most}
        query["prefix"] = prefix_of(folder)
        if cursor:
            query["continuation-token"] = cursor
        path = f"{path_of(bucket)}?{urlencode(query, quote_via=quote)}"
        with understanding("a listing"):
            return _parse(self._ask("GET", bucket, path).expect(), "ListBucketResult")

    def _is_off_limits(self, answer: Answer) -> bool:
        """Whether the login is good, and may not do this."""
        return answer.status == 403 and _code(answer) == b"AccessDenied"

    def _ask(
        self,
        method: str,
        bucket: str,
        path: str,
        headers: dict[str, str] | None = None,
        body: bytes | None = None,
    ) -> Answer:
        region = self._region(bucket)
        answer = self._send(method, region, path, headers or {}, body)
        actual = answer.headers.get("x-amz-bucket-region", "")
        if answer.status in (301, 400) and actual != region and is_region(actual):
            answer.drop()
            self._regions.put(bucket, actual, 86400)
            answer = self._send(method, actual, path, headers or {}, body)
        if answer.status == 400:
            code = _code(answer)
            if code in _BAD_LOGIN:
                raise Denied("the store rejects the daemon's session token", "renew it")
            if code in _NO_SUCH_NAME:
                raise refusal(404)
        return answer

    def _send(
        self, method: str, region: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> Answer:
        url = f"{self._endpoint(region)}/{path}"

        def for_hop(hop: str) -> dict[str, str]:
            own = origin_of(hop) == origin_of(url)
            return self._login.sign(method, hop, headers, body, region) if own else headers

        return self._web.ask(method, url, for_hop, body)

    def _region(self, bucket: str) -> str:
        return self._regions.get(bucket) or self._settings.region

    def _endpoint(self, region: str) -> str:
        suffix = ".cn" if region.startswith("cn-") else ""
        return self._settings.endpoint or f"https://s3.{region}.amazonaws.com{suffix}"


def _object(bucket: str, key: str) -> str:
    if len(names_of(bucket, key)) < 2 or len(key.encode()) > _MAX_KEY:
        raise no_such_key()
    return path_of(bucket, key)


def _info(size: str, etag: str, modified: datetime) -> ObjectInfo:
    """A listing has fractions of seconds, and HEAD has none."""
    if not etag:
        raise ValueError
    return ObjectInfo(size_of(size), etag.strip('"'), int(modified.timestamp()))


def _version(answer: Answer) -> str:
    return answer.headers.get("ETag", "").strip('"')


def _code(answer: Answer) -> bytes:
    found = re.search(rb"<Code>(\w+)</Code>", answer.read())
    return found[1] if found else b""


def _parse(answer: Answer, tag: str) -> Element:
    root = fromstring(answer.read())
    if root.tag.rpartition("}")[2] != tag:
        raise ValueError
    return root


def _text(element: Element, tag: str) -> str:
    return element.findtext(f"{{*}}{tag}") or ""


def _next(result: Element) -> str | None:
    truncated = _text(result, "IsTruncated") == "true"
    return _text(result, "NextContinuationToken") or None if truncated else None
