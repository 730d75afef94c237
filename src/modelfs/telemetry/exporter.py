"""Serves the metrics at the configured address. prometheus-client loads only once there is one."""

import importlib
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

import trio

from modelfs.telemetry.settings import Address

log = logging.getLogger(__name__)

_LOOK_EVERY = 1  # seconds, for a new address or a port that has come free
_CLIENT_TIMEOUT = 10
_MOST_CLIENTS = 128
_THREADS = 8


class Exporter:
    def __init__(self, address: Callable[[], Address | None], measure: Callable[[], None]) -> None:
        self._address = address
        self._measure = measure
        self._threads = trio.CapacityLimiter(_THREADS)
        self._complaint = ""

    async def run(self) -> None:
        while True:
            if address := self._address():
                try:
                    await self._serve(address)
                except Exception as error:
                    self._complain(address, error)
            await trio.sleep(_LOOK_EVERY)

    def _complain(self, address: Address, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or repr(error)
        complaint = f"cannot serve metrics at {_url(address)}: {reason}"
        if complaint != self._complaint:
            log.warning("%s; free the port or change the setting metrics", complaint)
        self._complaint = complaint

    async def _serve(self, address: Address) -> None:
        """Until the address changes."""
        await trio.to_thread.run_sync(importlib.import_module, "modelfs.telemetry.scrape")
        from modelfs.telemetry import scrape

        answer = scrape.handler(lambda: trio.from_thread.run_sync(self._measure))
        (family, *_, place), *_ = await trio.socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # It sets SO_REUSEADDR, so the connections of the last daemon do not keep the port.
        with socket.create_server(place, family=family) as listener:
            listener.setblocking(False)
            log.info("metrics are at %s", _url(address))
            self._complaint = ""
            async with trio.open_nursery() as clients:
                while self._address() == address:
                    with trio.move_on_after(_LOOK_EVERY):
                        await trio.lowlevel.wait_readable(listener)
                        try:
                            connection, _ = listener.accept()
                        except OSError:
                            await trio.sleep(0.1)
                            continue
                        if len(clients.child_tasks) < _MOST_CLIENTS:
                            clients.start_soon(self._answer, connection, answer)
                        else:
                            connection.close()
                clients.cancel_scope.cancel()

    async def _answer(
        self, connection: socket.socket, answer: Callable[[socket.socket], None]
    ) -> None:
        """A client that says nothing takes no thread, and one that dawdles is cut off."""
        with connection, suppress(Exception), trio.move_on_after(_CLIENT_TIMEOUT):
            try:
                await trio.lowlevel.wait_readable(connection)
                await trio.to_thread.run_sync(
                    _on_a_copy, answer, connection, limiter=self._threads, abandon_on_cancel=True
                )
            finally:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _on_a_copy(answer: Callable[[socket.socket], None], connection: socket.socket) -> None:
    """The thread may outlive the task that closes the connection, whose number is then reused."""
    with connection.dup() as own:
        answer(own)


def _url(address: Address) -> str:
    host, port = address
    return f"http://[{host}]:{port}/metrics" if ":" in host else f"http://{host}:{port}/metrics"
