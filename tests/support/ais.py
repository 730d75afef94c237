"""A fake AIStore: a gateway that checks the token and redirects, and one storage node."""

import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

import msgspec
import xxhash

from tests.support.listener import Exchange, Listener

_NO_RECURSION, _CACHED, _FOLDER = 2048, 64, 256


@dataclass(frozen=True)
class Stored:
    data: bytes
    version: int
    checksum: str


@dataclass(frozen=True)
class Seen:
    server: str  # "gateway" or "node"
    method: str
    path: str
    authorization: str | None


class Ais:
    """Serves at `url` while it is entered. `range_checksums` is `checksum.enable_read_range`."""

    def __init__(self, token: str | None = None, tls: tuple[Path, Path] | None = None) -> None:
        self.token = token
        self.range_checksums = False
        self.buckets: dict[str, dict[str, Stored]] = {}
        self.requests: list[Seen] = []
        self.answering = threading.Event()  # clear it, and the gateway hangs
        self.answering.set()
        self.gateway = Listener(self._gateway, tls)
        self.node = Listener(self._node, tls)
        self.url = self.gateway.url
        self._writing = threading.Lock()

    def __enter__(self) -> Self:
        self.gateway.start()
        self.node.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.gateway.close()
        self.node.close()

    def put(self, bucket: str, key: str, data: bytes) -> None:
        with self._writing:
            objects = self.buckets.setdefault(bucket, {})
            version = objects[key].version + 1 if key in objects else 1
            objects[key] = Stored(data, version, xxhash.xxh64_hexdigest(data))

    def _begin(self, server: str, exchange: Exchange) -> tuple[str, str, str, bytes]:
        path = urlsplit(exchange.path).path
        authorization = exchange.headers["Authorization"]
        self.requests.append(Seen(server, exchange.command, unquote(path), authorization))
        kind, bucket, key = [*unquote(path).split("/", 4)[2:], "", ""][:3]
        size = int(exchange.headers.get("Content-Length", 0))
        if len(body := exchange.rfile.read(size)) < size:
            raise ConnectionError
        return kind, bucket, key, body

    def _gateway(self, exchange: Exchange) -> None:
        kind, bucket, _, body = self._begin("gateway", exchange)
        self.answering.wait()
        if self.token and exchange.headers["Authorization"] != f"Bearer {self.token}":
            return _refuse(exchange, 401, "invalid token")
        if kind == "buckets" and not bucket:
            found = [{"name": name, "provider": "ais"} for name in sorted(self.buckets)]
            return _send(exchange, 200, json.dumps(found).encode())
        if bucket not in self.buckets:
            return _refuse(exchange, 404, f'bucket "ais://{bucket}" does not exist')
        if kind == "objects":
            signed = f"{self.node.url}{exchange.path}{'&' if '?' in exchange.path else '?'}pid=p1"
            status = 301 if exchange.command == "GET" else 307
            return _send(exchange, status, headers={"Location": signed})
        if exchange.command == "HEAD":
            return _send(exchange, 200)
        packed = "msgpack" in exchange.headers.get("Accept", "")
        page = self._list(bucket, json.loads(body)["value"], packed)
        codec, media = (msgspec.msgpack, "msgpack") if packed else (msgspec.json, "json")
        _send(exchange, 200, codec.encode(page), {"Content-Type": f"application/{media}"})

    def _list(self, bucket: str, asked: dict, packed: bool) -> dict:
        prefix, after = asked.get("prefix", ""), asked.get("continuation_token", "")
        assert isinstance(asked["flags"], str) and (not after or asked["uuid"] == "listing-1")
        found: dict[str, Stored | None] = {}
        for key, stored in list(self.buckets[bucket].items()):
            first, slash, _ = key[len(prefix) :].partition("/")
            if key.startswith(prefix):
                folded = slash and int(asked["flags"]) & _NO_RECURSION
                found[f"{prefix}{first}/" if folded else key] = None if folded else stored
        names = sorted(name for name in found if name > after)
        page = names[: min(asked.get("pagesize") or 10_000, 10_000)]
        token = page[-1] if len(page) < len(names) else ""
        entries = [_entry(name, found[name], packed) for name in page]
        if packed:
            return {"UUID": "listing-1", "ContinuationToken": token, "Entries": entries, "Flags": 0}
        return {"uuid": "listing-1", "continuation_token": token, "entries": entries or None}

    def _node(self, exchange: Exchange) -> None:
        _, bucket, key, body = self._begin("node", exchange)
        if "pid=p1" not in exchange.path:
            return _refuse(exchange, 400, "expected to be redirected")
        if exchange.command == "PUT":
            self.put(bucket, key, body)
            return _send(exchange, 200)
        if not (stored := self.buckets[bucket].get(key)):
            return _refuse(exchange, 404, f"ais://{bucket}/{key} does not exist")
        if exchange.command == "DELETE":
            self.buckets[bucket].pop(key, None)
            return _send(exchange, 200)
        data, status = stored.data, 200
        headers = {
            "Ais-Checksum-Type": "xxhash",
            "Ais-Checksum-Value": stored.checksum,
            "Ais-Version": str(stored.version),
        }
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", exchange.headers.get("Range", "")):
            if (start := int(span[1])) >= len(data):
                return _refuse(exchange, 416, "range not satisfiable")
            data, status = data[start : int(span[2] or len(data)) + 1], 206
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{len(stored.data)}"
            if self.range_checksums:
                headers["Ais-Checksum-Value"] = xxhash.xxh64_hexdigest(data)
        _send(exchange, status, data, headers)


def _entry(name: str, stored: Stored | None, packed: bool) -> dict:
    if stored is None:
        return {"n": name, "f": _FOLDER} if packed else {"name": name, "flags": _FOLDER}
    size, version = len(stored.data), str(stored.version)
    if packed:
        return {"n": name, "s": size, "cs": stored.checksum, "v": version, "f": _CACHED}
    entry = {"name": name, "checksum": stored.checksum, "version": version, "flags": _CACHED}
    return entry | ({"size": str(size)} if size else {})


def _refuse(exchange: Exchange, status: int, message: str) -> None:
    error = {"message": message, "status": status, "method": exchange.command}
    _send(exchange, status, json.dumps(error).encode())


def _send(
    exchange: Exchange, status: int, body: bytes = b"", headers: dict[str, str] | None = None
) -> None:
    exchange.send_response(status)
    for name, value in (headers or {}).items():
        exchange.send_header(name, value)
    if body or exchange.command != "HEAD":
        exchange.send_header("Content-Length", str(len(body)))
    exchange.end_headers()
    if exchange.command != "HEAD":
        exchange.wfile.write(body)
