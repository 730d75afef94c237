"""A threaded HTTP/1.1 server on loopback that can go down and come back on the same port."""

import socket
import ssl
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

HOST = "127.0.0.1"


class Exchange(BaseHTTPRequestHandler):
    """One connection. Each request on it goes to the listener's `serve` function."""

    protocol_version = "HTTP/1.1"

    def __init__(self, connection: socket.socket, listener: Listener, down: threading.Event):
        self._serve = listener.serve
        self.down = down
        super().__init__(connection, (HOST, 0), listener)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        self._serve(self)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


class Listener:
    """Owns its port until `close`. While stopped, connections to the port are refused."""

    def __init__(self, serve: Callable[[Exchange], None], tls: tuple[Path, Path] | None = None):
        self.serve = serve
        self.tls: ssl.SSLContext | None = None
        if tls:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(*tls)
        self._socket = _bind(0)
        self.port: int = self._socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self._connections: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._down = threading.Event()
        self._acceptor: threading.Thread | None = None

    def start(self) -> None:
        if self._acceptor is None:
            self._down = threading.Event()
            self._socket.listen(4096)
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()

    def stop(self) -> None:
        if self._acceptor is None:
            return
        self._down.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._acceptor = None
        self._socket.close()
        self._socket = _bind(self.port)
        with self._lock:
            for connection in self._connections:
                with suppress(OSError):
                    # SSLSocket.shutdown would drop the TLS state under the serving thread.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        self._socket.close()

    def _accept(self) -> None:
        while not self._down.is_set():
            with suppress(OSError):
                connection, _ = self._socket.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self.tls:
                    connection = self.tls.wrap_socket(
                        connection, server_side=True, do_handshake_on_connect=False
                    )
                with self._lock:
                    self._connections.add(connection)
                threading.Thread(
                    target=self._converse, args=(connection, self._down), daemon=True
                ).start()

    def _converse(self, connection: socket.socket, down: threading.Event) -> None:
        try:
            with suppress(ConnectionError, TimeoutError, ssl.SSLError):
                Exchange(connection, self, down)
        finally:
            with self._lock:
                self._connections.discard(connection)
                connection.close()


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((HOST, port))
    return bound


def make_certificate(folder: Path, issuer: tuple[Path, Path] | None = None) -> tuple[Path, Path]:
    """Write a (certificate, key) for loopback. With no issuer, it is its own CA file."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    name = "issued" if issuer else "loopback"
    command = [
        *("openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"),
        *(("-CA", str(issuer[0]), "-CAkey", str(issuer[1])) if issuer else ()),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-addext", f"subjectAltName=IP:{HOST},DNS:localhost"),
        *("-keyout", str(key), "-out", str(certificate)),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
