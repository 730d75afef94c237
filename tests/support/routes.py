"""The answers of the Hub and of its CDN, before link shaping and faults."""

import hmac
import html
import json
import re
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from tests.support.messages import Answer, Request
from tests.support.repos import Blob, Commit, Repo

if TYPE_CHECKING:
    from tests.support.hub import Hub

_REPO = r"(?P<repo>[^/]+(?:/[^/]+)?)"
_API_ROUTES = {
    "cache": re.compile(rf"/api/resolve-cache/models/{_REPO}/(?P<rev>[^/]+)/(?P<file>.+)"),
    "tree": re.compile(rf"/api/models/{_REPO}/tree/(?P<rev>[^/]+)(?:/(?P<folder>.*))?"),
    "refs": re.compile(rf"/api/models/{_REPO}/refs"),
    "info": re.compile(rf"/api/models/{_REPO}(?:/revision/(?P<rev>[^/]+))?"),
    "resolve": re.compile(rf"/{_REPO}/resolve/(?P<rev>[^/]+)/(?P<file>.*)"),
}
_SIGNING_KEY = b"loopback"


class Refusal(Exception):
    def __init__(self, status: int, code: str | None, message: str):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.answer = _json({"error": message}, headers, status)


def answer_api(hub: Hub, request: Request) -> Answer:
    """Answer a request to the Hub's own host, and fill in its kind, repo and file."""
    try:
        answer = _route(hub, request)
    except Refusal as refusal:
        answer = refusal.answer
    bucket, quota = ("resolvers", 3000) if request.kind in ("resolve", "cache") else ("api", 500)
    answer.headers["RateLimit"] = f'"{bucket}";r={quota - 1};t=300'
    answer.headers["RateLimit-Policy"] = f'"fixed window";"{bucket}";q={quota};w=300'
    return answer


def answer_cdn(hub: Hub, request: Request) -> Answer:
    """Answer a request for a signed URL, and fill in its kind, repo and file."""
    signed, _, signature = request.path.partition("&Signature=")
    query = dict(parse_qsl(signed.partition("?")[2]))
    request.kind, request.repo, request.file = "cdn", query.get("repo"), query.get("file")
    if signature != _sign(signed):
        return Answer.whole(403, {}, b"Auth failed: invalid signature")
    if time.time() >= float(query["Deadline"]):
        return Answer.whole(403, {}, b"Request has expired")
    if query.get("range", request.range) != request.range:
        return Answer.whole(403, {}, b"Auth failed: invalid range")
    repo = hub.find(query["repo"])
    commit = repo.find(query["commit"]) if repo else None
    if commit is None:
        return Answer.whole(404, {}, b"No such key")
    return _content(hub, request, commit.files[query["file"]], {})


def _route(hub: Hub, request: Request) -> Answer:
    path, _, query = request.path.partition("?")
    for kind, pattern in _API_ROUTES.items():
        if match := pattern.fullmatch(path):
            request.kind = kind
            break
    else:
        raise Refusal(404, None, "Sorry, we can't find the page you are looking for.")
    parts = {name: unquote(value) for name, value in match.groupdict().items() if value}
    request.repo, request.file = parts["repo"], parts.get("file")

    token = _token(hub, request)
    granted = token in hub.granted
    repo = hub.find(parts["repo"])
    if repo and repo.id.lower() != parts["repo"].lower():
        moved = path[: match.start("repo")] + repo.id + request.path[match.end("repo") :]
        return _redirect(307, moved, {})
    if repo is None or (repo.private and not granted):
        raise Refusal(404 if token else 401, "RepoNotFound", "Repository not found")
    if repo.disabled:
        raise Refusal(403, None, "Access to this resource is disabled.")
    locked = repo.gated and not granted
    if locked and kind in ("resolve", "cache"):
        raise Refusal(403 if token else 401, "GatedRepo", f"Access to {repo.id} is restricted.")
    if kind == "refs":
        refs = [{"name": n, "ref": n, "targetCommit": sha} for n, sha in repo.refs.items()]
        return _json({"branches": refs, "tags": [], "converts": []}, {})
    revision = parts.get("rev", "main")
    commit = repo.find(revision)
    if commit is None:
        raise Refusal(404, "RevisionNotFound", f"Invalid rev id: {quote(revision)}")

    if kind == "info":
        return _info(repo, commit)
    if kind == "tree":
        folder = parts.get("folder", "").strip("/")
        return _tree(hub, commit, locked, folder, path, dict(parse_qsl(query)))
    if request.file is None:
        return _index_page(commit)
    return _file(hub, request, repo, commit, request.file)


def _token(hub: Hub, request: Request) -> str | None:
    header = request.headers.get("Authorization")
    if header is None:
        return None
    scheme, _, token = header.partition(" ")
    if scheme != "Bearer" or not (token in hub.tokens or token in hub.granted):
        raise Refusal(401, None, "Invalid credentials in Authorization header")
    return token


def _info(repo: Repo, commit: Commit) -> Answer:
    info = {
        "id": repo.id,
        "modelId": repo.id,
        "sha": commit.sha,
        "lastModified": commit.time.strftime("%Y-%m-%dT%H:%M:%S.000Z"),
        "private": repo.private,
        "gated": "manual" if repo.gated else False,
        "disabled": False,
        # The Hub cuts this list short on big repos, without saying so.
        "siblings": [{"rfilename": name} for name in sorted(commit.files)[:1000]],
    }
    return _json(info, {})


def _tree(
    hub: Hub, commit: Commit, masked: bool, folder: str, path: str, query: dict[str, str]
) -> Answer:
    prefix = f"{folder}/" if folder else ""
    entries = [entry for entry in commit.tree(masked) if entry["path"].startswith(prefix)]
    if folder and not entries:
        raise Refusal(404, "EntryNotFound", "Entry not found")
    if query.get("recursive", "").lower() not in ("true", "1"):
        entries = [entry for entry in entries if "/" not in entry["path"].removeprefix(prefix)]
    if hub.edit_tree:
        entries = hub.edit_tree(entries)
    start = int(query.get("cursor", 0))
    end = start + hub.page_size
    headers = {}
    if end < len(entries):
        headers["Link"] = f'<{hub.url}{path}?{urlencode({**query, "cursor": end})}>; rel="next"'
    return _json(entries[start:end], headers)


def _index_page(commit: Commit) -> Answer:
    """Links to the top-level files, for rclone. The real Hub has no such page."""
    links = "".join(
        f'<a href="{quote(name)}">{html.escape(name)}</a>\n'
        for name in commit.files
        if "/" not in name
    )
    return Answer.whole(200, {"Content-Type": "text/html"}, f"<html>{links}</html>".encode())


def _file(hub: Hub, request: Request, repo: Repo, commit: Commit, name: str) -> Answer:
    headers = {"X-Repo-Commit": commit.sha}
    blob = commit.files.get(name)
    if blob is None:
        missing = Refusal(404, "EntryNotFound", "Entry not found")
        missing.answer.headers |= headers
        raise missing
    if hub.mirror or request.kind == "cache":
        return _content(hub, request, blob, headers)
    headers["X-Linked-Etag"] = blob.etag
    if blob.lfs_oid is None:
        target = f"/api/resolve-cache/models/{repo.id}/{commit.sha}/{quote(name)}"
        return _redirect(307, f"{target}?etag={quote(blob.etag)}", headers)
    headers["X-Linked-Size"] = str(blob.size)
    deadline = time.time() + hub.url_lifetime
    query = {
        "repo": repo.id,
        "commit": commit.sha,
        "file": name,
        "Expires": int(deadline),
        "Deadline": deadline,
        **({"range": request.range} if request.range else {}),
    }
    signed = f"/lfs/{blob.lfs_oid}?{urlencode(query, quote_via=quote)}"
    return _redirect(302, f"{hub.cdn_url}{signed}&Signature={_sign(signed)}", headers)


def _content(hub: Hub, request: Request, blob: Blob, headers: dict[str, str]) -> Answer:
    headers = {**headers, "ETag": blob.etag, "Content-Type": "application/octet-stream"}
    if not hub.ignore_range:
        headers["Accept-Ranges"] = "bytes"
    match = re.fullmatch(r"bytes=(?!-$)(\d*)-(\d*)", request.range or "")
    if hub.ignore_range or not match:
        return Answer(200, headers, blob.source, range(blob.size), content=True)
    first, last = match.groups()
    if first:
        span = range(int(first), min(int(last) + 1, blob.size) if last else blob.size)
    else:
        span = range(max(blob.size - int(last), 0), blob.size)
    if not span:
        return Answer.whole(416, {"Content-Range": f"bytes */{blob.size}"})
    headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{blob.size}"
    return Answer(206, headers, blob.source, span, content=True)


def _sign(text: str) -> str:
    return hmac.new(_SIGNING_KEY, text.encode(), "sha256").hexdigest()


def _redirect(status: int, location: str, headers: dict[str, str]) -> Answer:
    return Answer.whole(status, {**headers, "Location": location}, b"Redirecting")


def _json(value: Any, headers: dict[str, str], status: int = 200) -> Answer:
    headers = {**headers, "Content-Type": "application/json; charset=utf-8"}
    return Answer.whole(status, headers, json.dumps(value).encode())
