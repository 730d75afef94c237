"""A file's bytes from the Hub: resolved once, then fetched by ranges from its signed URL."""

import posixpath
import re
import threading
from importlib.metadata import version
from urllib.parse import quote, urlsplit

import urllib3

from modelfs.digest import Digest
from modelfs.errors import Denied, ModelfsError, Unavailable
from modelfs.origins.http import CHECK_NETWORK, REDIRECTS, Body, Http, dispose
from modelfs.origins.hub_answers import refusal, retry_after
from modelfs.origins.hub_gate import Gate
from modelfs.origins.protocol import RangeIgnored, Stream
from modelfs.recent import Recent

_REMEMBER_DENIAL = 10  # seconds
_REMEMBER_LOCATION = 60
_REMEMBER_UNSEEKABLE = 300  # finding it out wastes the start of every parallel request
_STALE_SIGNATURE = (400, 401, 403, 404, 410)
_PEERS_SHARE = "X-Dragonfly-Content-For-Calculating-Task-ID"


class HubFiles:
    """What all files from the Hub share."""

    def __init__(self, gate: Gate, http: Http) -> None:
        self.gate = gate
        self._http = http
        self._agent = f"modelfs/{version('modelfs')}"
        self._denied = Recent[str, tuple[object, Denied]]()
        self.locations = Recent[str, str]()  # loaders open a file several times
        self.unseekable = Recent[str, bool]()  # by suffix: a CDN may ignore Range for text alone

    def source(
        self, repo: str, commit: str, path: str, size: int, public: Digest | None = None
    ) -> HubFile:
        """`public` is the file's digest, if anybody may have the file."""
        url = f"{self.gate.endpoint}/{repo}/resolve/{commit}/{quote(path)}"
        return HubFile(self, url, size, public)

    def request(
        self, method: str, url: str, headers: dict[str, str], public: Digest | None = None
    ) -> tuple[str, urllib3.BaseHTTPResponse]:
        """HEAD stops at the first URL off the Hub. Any refusal by the Hub itself is raised."""
        credentials = self.gate.credentials()
        denied = self._denied.get(url)
        if denied and denied[0] == credentials:
            raise Denied(denied[1].cause, denied[1].remedy)

        def for_hop(hop: str) -> dict[str, str]:
            sent = self.gate.enter("resolvers", hop)
            # Peers serve whoever names the digest, and pass a request's headers among themselves.
            if public and not sent and self._http.proxy_for(hop):
                sent = {_PEERS_SHARE: public.hex}
            return {"User-Agent": self._agent, **headers, **sent}

        last, response = self._http.request(
            method, url, for_hop, lambda hop: method == "GET" or self.gate.is_hub(hop)
        )
        signed = not self.gate.is_hub(last) or (
            "/resolve" not in urlsplit(last).path and "X-Error-Code" not in response.headers
        )
        if response.status < 400 or signed:
            return last, response
        dispose(response)
        error = refusal(response.status, response.headers, content=True)
        if isinstance(error, Denied):
            self._denied.put(url, (credentials, error), _REMEMBER_DENIAL)
        raise self.gate.note("resolvers", error)


class HubFile:
    def __init__(self, files: HubFiles, url: str, size: int, public: Digest | None) -> None:
        self._public = public
        self._suffix = posixpath.splitext(url)[1]
        self.seekable = not files.unseekable.get(self._suffix)
        self._files = files
        self._url = url
        self._size = size
        self._location = files.locations.get(url)
        self._locating = threading.Lock()
        self._parked: Body | None = None  # the one stream of a source that cannot seek

    def locate(self, *, afresh: bool = False) -> None:
        self._locate(stale=self._location if afresh else None)

    def open(self, start: int, end: int, seek: bool) -> Stream:
        if seek and not self.seekable:
            raise RangeIgnored
        if not seek and self._parked and self._parked.position <= start:
            body, self._parked = self._parked, None
            return body
        if not seek:
            self.close()
        whole = not seek or end - start == self._size
        headers = {} if whole else {"Range": f"bytes={start}-{end - 1}"}
        location = (self._location or self._url) if whole else self._locate(stale=None)
        url, response = self._files.request("GET", location, headers, self._public)
        if response.status in _STALE_SIGNATURE:
            dispose(response)
            location = self._locate(stale=location)
            url, response = self._files.request("GET", location, headers, self._public)
        try:
            return Body(url, response, self._position(url, response, start, end, whole))
        except ModelfsError, RangeIgnored:
            dispose(response)
            raise

    def release(self, stream: Stream, healthy: bool) -> None:
        assert isinstance(stream, Body)
        if healthy and not self.seekable and stream.position < self._size:
            self._parked = stream
        else:
            stream.close()

    def close(self) -> None:
        if body := self._parked:
            self._parked = None
            body.abort()
            body.close()

    def _cannot_seek(self) -> None:
        self.seekable = False
        self._files.unseekable.put(self._suffix, True, _REMEMBER_UNSEEKABLE)

    def _locate(self, stale: str | None) -> str:
        """Asked with no Range, since a URL signed for one range serves no other."""
        with self._locating:
            if self._location is None or self._location == stale:
                self._location = None
                url, response = self._files.request("HEAD", self._url, {})
                dispose(response)
                if response.status != 200 and response.status not in REDIRECTS:
                    raise _storage_error(url, response)
                self._location = url
                self._files.locations.put(self._url, url, _REMEMBER_LOCATION)
            return self._location

    def _position(
        self, url: str, response: urllib3.BaseHTTPResponse, start: int, end: int, whole: bool
    ) -> int:
        """Where in the file this answer begins, once it is clear that it is the file."""
        if response.status not in (200, 206):
            raise _storage_error(url, response)
        span = re.fullmatch(
            r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", "")
        )
        if response.status == 206 and span:
            if span.groups() in [(str(start), str(end - 1), n) for n in (str(self._size), "*")]:
                return start
        elif response.status == 206 and not whole:
            self._cannot_seek()
            raise RangeIgnored
        elif response.length_remaining in (None, self._size) or (
            "Content-Encoding" in response.headers
        ):
            if not whole:
                self._cannot_seek()
                if start:
                    raise RangeIgnored
            return 0
        raise Unavailable(
            f"{urlsplit(url).hostname} sends something other than the bytes asked for",
            CHECK_NETWORK,
        )


def _storage_error(url: str, response: urllib3.BaseHTTPResponse) -> Unavailable:
    return Unavailable(
        f"the Hub's storage at {urlsplit(url).hostname} answers {response.status}",
        "try again later, and check that the firewall and proxy allow that host",
        retry_after(response.headers),
    )
