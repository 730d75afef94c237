"""What the stores that speak HTTP share: requests, refusals, secrets and ranged reads."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

import urllib3

from modelfs.digest import MAX_SIZE
from modelfs.errors import BadInput, Denied, ModelfsError, Unavailable
from modelfs.origins.http import Body, Http, dispose
from modelfs.origins.protocol import Changed, Stream
from modelfs.origins.retry import back_off
from modelfs.origins.stores.protocol import ObjectInfo, missing_is_changed, names_of, no_such_key
from modelfs.origins.tls_worker import Trust
from modelfs.store_settings import header_text
from modelfs.units import KIB, MIB

CHECK_STORE = "check the store's endpoint, the network and the proxy settings"
_TRIES = 3
_LONGEST_ANSWER = 32 * MIB


@dataclass(frozen=True)
class Answer:
    http: Http
    url: str
    response: urllib3.BaseHTTPResponse

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def headers(self) -> Mapping[str, str]:
        return self.response.headers

    def read(self, most: int = _LONGEST_ANSWER, patience: float = 0) -> bytes:
        return self.http.content(self.url, self.response, most, patience)

    def drop(self) -> None:
        dispose(self.response)

    def expect(self, statuses: Collection[int] = (200,)) -> Answer:
        if self.status not in statuses:
            self.drop()
            raise refusal(self.status)
        return self


class Web:
    def __init__(self, timeout: float, connections: int, trust: Trust) -> None:
        self._timeout = timeout
        self._http = Http(timeout, connections, trust, CHECK_STORE)

    def ask(
        self,
        method: str,
        url: str,
        headers: Callable[[str], dict[str, str]],
        body: bytes | Iterable[bytes] | None = None,
        *,
        follow: bool = True,
    ) -> Answer:
        """A read that fails quickly is tried again. A write is sent once."""
        deadline, tries = time.monotonic() + self._timeout / 2, 0
        while True:
            tries += 1
            try:
                last, response = self._http.request(method, url, headers, lambda _: follow, body)
                if not isinstance(error := refusal(response.status), Unavailable):
                    return Answer(self._http, last, response)
                dispose(response)
                raise error
            except Unavailable:
                if method not in ("GET", "HEAD") or tries == _TRIES or time.monotonic() > deadline:
                    raise
            time.sleep(back_off(tries - 1))


class RangedObject:
    """`ask` sends a GET with these headers, and raises Changed unless it is for this version."""

    seekable = True

    def __init__(
        self,
        info: ObjectInfo,
        stat: Callable[[], ObjectInfo],
        ask: Callable[[dict[str, str]], Answer],
    ) -> None:
        self._info = info
        self._stat = stat
        self._ask = ask

    def locate(self, *, afresh: bool = False) -> None:
        with missing_is_changed():
            if self._stat().version != self._info.version:
                raise Changed

    def open(self, start: int, end: int, seek: bool) -> Stream:
        size = self._info.size
        whole = end - start == size
        with missing_is_changed():
            answer = self._ask({} if whole else {"Range": f"bytes={start}-{end - 1}"})
        if whole:
            right = answer.status == 200 and answer.response.length_remaining in (None, size)
        else:
            right = answer.headers.get("Content-Range") == f"bytes {start}-{end - 1}/{size}"
        if not right:
            answer.drop()
            host = urlsplit(answer.url).hostname
            raise Unavailable(f"{host} sends something other than the bytes asked for", CHECK_STORE)
        return Body(answer.url, answer.response, start, CHECK_STORE, decode=False)

    def release(self, stream: Stream, healthy: bool) -> None:
        assert isinstance(stream, Body)
        stream.close()

    def close(self) -> None:
        pass


@contextmanager
def understanding(what: str) -> Iterator[None]:
    """For parsing an answer, which may be some other server's."""
    try:
        yield
    except ValueError, LookupError, TypeError, SyntaxError:
        raise Unavailable(f"the store's answer is not {what}", CHECK_STORE) from None


def refusal(status: int) -> ModelfsError:
    if status in (404, 410):
        return no_such_key()
    if status in (401, 403):
        return Denied(
            f"the store refuses access with {status}",
            "check the store's credentials, and what they allow",
        )
    if status in (408, 429) or (status >= 500 and status != 501):
        return Unavailable(f"the store answers {status}", "try again later")
    return ModelfsError(f"the store answers {status}", "check its endpoint, kind and credentials")


def path_of(bucket: str, key: str = "") -> str:
    return quote("/".join(names_of(bucket, key)))


def size_of(text: str | int) -> int:
    if not re.fullmatch(r"\d+", str(text)) or int(text) > MAX_SIZE:
        raise ValueError(text)
    return int(text)


def read_secret(file: Path) -> str:
    """Read for each use, so that a secret can be replaced under a running daemon."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return header_text(" ".join(stream.read(64 * KIB).split()))
    except (OSError, UnicodeError, BadInput) as error:
        reason = getattr(error, "strerror", "it is not ASCII text")
        raise Denied(f"the daemon cannot read {file}: {reason}") from None
