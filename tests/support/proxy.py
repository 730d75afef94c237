"""A forward HTTP proxy that reaches only loopback, and records what passes."""

import http.client
import select
import shutil
import socket
from contextlib import closing
from dataclasses import dataclass, field
from email.message import Message
from typing import Self
from urllib.parse import urlsplit

from tests.support.listener import HOST, Exchange, Listener

_HOP_HEADERS = {"connection", "keep-alive", "proxy-authorization", "proxy-connection"}


@dataclass(frozen=True)
class Passage:
    """`target` is the absolute URL, or host:port for CONNECT."""

    method: str
    target: str
    headers: Message = field(repr=False)


class Proxy:
    """Serves at `url` while it is entered."""

    def __init__(self) -> None:
        self.requests: list[Passage] = []
        self._listener = Listener(self._serve)
        self.url = self._listener.url

    def __enter__(self) -> Self:
        self._listener.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    def _serve(self, exchange: Exchange) -> None:
        self.requests.append(Passage(exchange.command, exchange.path, exchange.headers))
        tunnel = exchange.command == "CONNECT"
        target = urlsplit(f"//{exchange.path}" if tunnel else exchange.path)
        if target.hostname not in (HOST, "localhost") or target.port is None:
            exchange.send_error(403, "Only loopback is reachable")
            return
        try:
            upstream = socket.create_connection((HOST, target.port))
        except OSError:
            exchange.send_error(502)
            return
        with upstream:
            if tunnel:
                _tunnel(exchange, upstream)
            else:
                _forward(exchange, upstream, target._replace(scheme="", netloc="").geturl())


def _tunnel(exchange: Exchange, upstream: socket.socket) -> None:
    exchange.send_response(200)
    exchange.end_headers()
    exchange.close_connection = True
    other = {exchange.connection: upstream, upstream: exchange.connection}
    while True:
        for end in select.select(list(other), [], [])[0]:
            if not (data := end.recv(1 << 18)):
                return
            other[end].sendall(data)


def _forward(exchange: Exchange, upstream: socket.socket, path: str) -> None:
    headers = {k: v for k, v in exchange.headers.items() if k.lower() not in _HOP_HEADERS}
    body = exchange.rfile.read(int(exchange.headers.get("Content-Length", 0)))
    with closing(http.client.HTTPConnection(HOST)) as client:
        client.sock = upstream
        client.request(exchange.command, path, body or None, headers)
        with client.getresponse() as response:
            exchange.send_response_only(response.status)
            for name, value in response.getheaders():
                exchange.send_header(name, value)
            exchange.end_headers()
            shutil.copyfileobj(response, exchange.wfile)
            if response.length:
                exchange.close_connection = True
