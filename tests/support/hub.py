"""A Hugging Face Hub on loopback, with the API on one port and the CDN on another."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

from tests.support.delivery import deliver
from tests.support.faults import Action, Fault, Flip, Hang, Reset, Stall, Status, Trickle
from tests.support.link import Link
from tests.support.listener import Exchange, Listener, make_certificate
from tests.support.messages import Answer, Request
from tests.support.repos import Entry, Repo
from tests.support.routes import answer_api, answer_cdn

__all__ = ["Flip", "Hang", "Hub", "Reset", "Stall", "Status", "Trickle", "make_certificate"]


class Hub:
    """Serves while it is entered. `tls` is a (certificate, key) pair of files.

    These attributes may be changed at any time:

    - `tokens`: valid tokens. `granted`: valid tokens that also open gated and private repos.
    - `page_size`: entries on a page of the tree.
    - `url_lifetime`: seconds until a new signed URL expires.
    - `mirror`: /resolve sends the content itself. `ignore_range`: content always comes whole.
    - `edit_tree`: rewrites a listing before it is paged.
    """

    def __init__(self, tls: tuple[Path, Path] | None = None):
        self.tokens: set[str] = set()
        self.granted: set[str] = set()
        self.page_size = 1000
        self.url_lifetime = 3600.0
        self.mirror = False
        self.ignore_range = False
        self.edit_tree: Callable[[list[Entry]], list[Entry]] | None = None
        self.requests: list[Request] = []
        self._repos: dict[str, Repo] = {}
        self._faults: list[Fault] = []
        self._link = Link()
        self._sent: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        self._api = Listener(partial(self._serve, answer_api), tls)
        self._cdn = Listener(partial(self._serve, answer_cdn), tls)
        self.url = self._api.url
        self.cdn_url = self._cdn.url

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._api.close()
        self._cdn.close()
        self.clear_faults()

    def start(self) -> None:
        self._cdn.start()
        self._api.start()

    def stop(self) -> None:
        """Refuse new connections and cut the open ones, until `start`."""
        self._api.stop()
        self._cdn.stop()

    def commit(
        self,
        repo: str,
        files: Mapping[str, bytes | Path],
        branch: str = "main",
        private: bool = False,
        gated: bool = False,
        sha256: bool = False,
    ) -> str:
        """Point `branch` (any ref name) at a new commit of exactly `files`, and give its id.

        A repo stays private or gated over later commits. `sha256` gives a new repo 64-digit ids.
        """
        target = self._repos.setdefault(repo.lower(), Repo(repo, "sha256" if sha256 else "sha1"))
        target.private |= private
        target.gated |= gated
        return target.commit(files, branch)

    def find(self, repo: str) -> Repo | None:
        return self._repos.get(repo.lower())

    def repo(self, repo: str) -> Repo:
        """The repo itself, to change its `private`, `gated`, `disabled`, `refs` or `commits`."""
        return self._repos[repo.lower()]

    def rename(self, old: str, new: str) -> None:
        """Make `old` redirect to `new`. The files may have been committed under either name."""
        repo = self.find(new) or self.repo(old)
        repo.id = new
        self._repos[old.lower()] = self._repos[new.lower()] = repo

    def delete(self, repo: str) -> None:
        gone = self.repo(repo)
        self._repos = {name: kept for name, kept in self._repos.items() if kept is not gone}

    def shape(
        self, latency: float = 0, per_connection: float | None = None, total: float | None = None
    ) -> None:
        """Set the seconds a request and the bytes a second, for new requests. Omitted is free."""
        self._link = Link(latency, per_connection, total)

    def fault(
        self,
        kind: str,
        action: Action,
        times: int | None = None,
        path: str | None = None,
        after: int = 0,
    ) -> Fault:
        """Apply `action` to `times` requests, once `after` matching ones have passed.

        `kind` is a request's kind, "api" (info and tree), "content" (an answer with file bytes)
        or "any". `path` must occur in the file's name or in the URL.
        """
        fault = Fault(kind, action, times, path, after)
        self._faults.append(fault)
        return fault

    def clear_faults(self) -> None:
        for fault in self._faults:
            fault.clear()

    def count(self, *kinds: str) -> int:
        """Requests of these kinds, or of all kinds. "api" stands for info and tree."""
        wanted = {*kinds, "info", "tree"} if "api" in kinds else set(kinds)
        return sum(not wanted or request.kind in wanted for request in self.requests)

    def sent(self, file: str | None = None) -> int:
        """Content bytes sent for the files of this name, or for all files."""
        with self._lock:
            return self._sent.total() if file is None else self._sent[file]

    def reset_counts(self) -> None:
        with self._lock:
            self.requests.clear()
            self._sent.clear()

    def _serve(self, route: Callable[[Hub, Request], Answer], exchange: Exchange) -> None:
        exchange.rfile.read(int(exchange.headers.get("Content-Length", 0)))
        request = Request("other", exchange.command, exchange.path, exchange.headers)
        answer = route(self, request)
        self.requests.append(request)
        count = partial(self._add_sent, request.file)
        deliver(exchange, request, answer, self._link, tuple(self._faults), count)

    def _add_sent(self, file: str | None, size: int) -> None:
        with self._lock:
            self._sent[file] += size
