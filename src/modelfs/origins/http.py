"""Bulk HTTP: pooled connections, proxies and CAs from the environment, and errors in our words."""

import http.client
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from modelfs.errors import BadInput, Corrupt, Unavailable
from modelfs.origins.tls_pool import POOL
from modelfs.origins.tls_worker import Trust
from modelfs.units import format_size

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 20
_FAULTS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, ValueError)
_SLOWEST = 100_000  # bytes a second
_PIECE = 1 << 18
CHECK_NETWORK = "check the network, the proxy settings and HF_ENDPOINT"


def trust_in(ca_file: Path | None = None) -> Trust:
    bundle = ca_file or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return Trust(str(bundle) if bundle else None)


def tls_context(trust: Trust | None = None) -> ssl.SSLContext:
    with _loading(trust := trust or trust_in()):
        return trust.context()


@contextmanager
def _loading(trust: Trust) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file, why = error.filename, error.strerror
        if file == trust.bundle:
            file = f"the CA bundle {file}"
            why = "it is not valid PEM" if isinstance(error, ssl.SSLError) else why
        raise BadInput(f"cannot load {file}: {why}") from None


def origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def unreachable(url: str, error: BaseException, remedy: str = CHECK_NETWORK) -> Unavailable:
    """Names the host and the deepest cause, never the URL, which may hold a signature."""
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    reason = getattr(error, "strerror", None) or type(error).__name__
    reason = "no answer in time" if isinstance(error, TimeoutError) else reason
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "a private authority goes in REQUESTS_CA_BUNDLE, or in a store's ca_file"
    return Unavailable(f"cannot reach {urlsplit(url).hostname}: {reason}", remedy)


@contextmanager
def _talking_to(url: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise unreachable(url, error, remedy) from None


class Body:
    """A response's content, as a stream over the file."""

    def __init__(
        self,
        url: str,
        response: urllib3.BaseHTTPResponse,
        position: int,
        remedy: str = CHECK_NETWORK,
        *,
        decode: bool = True,
    ) -> None:
        self._remedy = remedy
        self.position = position
        self._url = url
        self._response = response
        # urllib3 allocates and copies for each read. Unless it must decode, read below it.
        self._readinto = (
            response if decode and "Content-Encoding" in response.headers else _raw(response)
        ).readinto

    def readinto(self, buffer: memoryview) -> int:
        try:  # a context manager would cost as much as the rest of a block's Python
            if not (size := self._readinto(buffer)):
                raise ConnectionError(0, "the answer ended early")
        except _FAULTS as error:
            raise unreachable(self._url, error, self._remedy) from None
        self.position += size
        return size

    def abort(self) -> None:
        with suppress(OSError, ValueError, RuntimeError):  # it has ended by itself
            self._response.shutdown()

    def close(self) -> None:
        dispose(self._response)


def dispose(response: urllib3.BaseHTTPResponse) -> None:
    """Keep the connection if what is left of the answer is short, and drop it otherwise."""
    raw = _raw(response)
    with suppress(http.client.HTTPException, OSError):
        if raw.length is not None and raw.length <= 4096:
            raw.read()
    if not raw.isclosed() or raw.length:
        response.close()
    response.release_conn()


def _pieces(body: bytes) -> Iterator[bytes]:
    """The timeout covers a whole write, and would cut a long one that is slow but steady."""
    return (body[at : at + _PIECE] for at in range(0, len(body), _PIECE))


def _raw(response: urllib3.BaseHTTPResponse) -> http.client.HTTPResponse:
    assert isinstance(response, urllib3.HTTPResponse) and response._original_response
    return response._original_response


class Http:
    def __init__(
        self,
        timeout: float,
        connections: int,
        trust: Trust | None = None,
        remedy: str = CHECK_NETWORK,
    ) -> None:
        self.remedy = remedy
        self._timeout = timeout
        self._connections = connections
        self._trust = trust or trust_in()
        self._tls = self._context() if trust else None
        if self._trust.bundle:
            with _loading(self._trust):
                FileIO(self._trust.bundle).close()
        self._proxies = urllib.request.getproxies()
        self._managers: dict[tuple[str | None, bool], urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def request(
        self,
        method: str,
        url: str,
        headers: Callable[[str], dict[str, str]],
        follow: Callable[[str], bool] = lambda url: True,
        body: bytes | Iterable[bytes] | None = None,
    ) -> tuple[str, urllib3.BaseHTTPResponse]:
        """The last URL and its answer, or the first URL not to follow and the redirect to it.

        `headers` is asked anew for each URL, so credentials stay with their own host.
        """
        length = {"Content-Length": str(len(body))} if isinstance(body, bytes) else {}
        for _ in range(MAX_REDIRECTS):
            with _talking_to(url, self.remedy):
                response = self._manager(url).urlopen(
                    method,
                    url,
                    body=_pieces(body) if isinstance(body, bytes) and len(body) > _PIECE else body,
                    headers={"Accept-Encoding": "identity", **length, **headers(url)},
                    redirect=False,
                    retries=False,
                    preload_content=False,
                    timeout=self._timeout,
                )
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    return url, response
                dispose(response)
                target = response.headers["Location"]
                url = target if urlsplit(target).scheme else urljoin(url, target)
                if not follow(url):
                    return url, response
        raise Unavailable(f"{urlsplit(url).hostname} redirects in a loop", self.remedy)

    def content(
        self, url: str, response: urllib3.BaseHTTPResponse, most: int, patience: float = 0
    ) -> bytes:
        """A whole answer of at most `most` bytes. One that trickles is cut, after `patience`."""
        data, began = bytearray(), time.monotonic() + patience
        try:
            with _talking_to(url, self.remedy):
                while piece := response.read1(1 << 18, decode_content=False):
                    data += piece
                    if len(data) > most:
                        raise Corrupt(f"{urlsplit(url).hostname} sends over {format_size(most)}")
                    if time.monotonic() - began > self._timeout + len(data) / _SLOWEST:
                        raise TimeoutError
        finally:
            dispose(response)
        return bytes(data)

    def proxy_for(self, url: str) -> str | None:
        parts = urlsplit(url)
        proxy = self._proxies.get(parts.scheme) or self._proxies.get("all")
        if proxy and urllib.request.proxy_bypass(parts.netloc.rpartition("@")[2]):
            return None
        return proxy

    def _manager(self, url: str) -> urllib3.PoolManager:
        proxy = self.proxy_for(url)
        key = proxy, bool(proxy) or urlsplit(url).scheme != "http"
        with self._lock:
            if key not in self._managers:
                self._managers[key] = self._connect(*key)
            return self._managers[key]

    def _context(self) -> ssl.SSLContext:
        return POOL.adopt(tls_context(self._trust), self._trust)

    def _connect(self, proxy: str | None, needs_tls: bool) -> urllib3.PoolManager:
        if needs_tls and not self._tls:  # not before, as certificates are slow to parse
            self._tls = self._context()
        if not proxy:
            return urllib3.PoolManager(maxsize=self._connections, ssl_context=self._tls)
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(
            address.url, proxy_headers=login, maxsize=self._connections, ssl_context=self._tls
        )
