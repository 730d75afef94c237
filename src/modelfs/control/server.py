"""The daemon's end of the control socket."""

import os
import socket
import struct
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import trio

from modelfs.access import Access
from modelfs.control.messages import MAX_REQUEST, Done, Failed, Progress, Request
from modelfs.errors import BadInput, Busy, as_error

_MAX_CLIENTS = 256  # for each user
_SO_PEERGROUPS = 59
_HEARTBEAT, _LONGEST_SILENCE = 0.25, 5
_CLIENT_TIMEOUT = 10


@dataclass
class Client:
    pid: int
    trusted: bool
    progress: Callable[[], tuple[int, int]] = lambda: (0, 0)
    descriptors: list[int] = field(default_factory=list)  # sent along; open until it is answered


Handler = Callable[[Request, Client], Awaitable[object]]


class Server:
    def __init__(self, listener: socket.socket, access: Access) -> None:
        self._socket = listener
        self._access = access
        self._clients = Counter[int]()  # by user

    async def run(self, handle: Handler) -> None:
        async def serve(stream: trio.SocketStream) -> None:
            with suppress(trio.BrokenResourceError, trio.TooSlowError, OSError):
                await self._serve(stream, handle)

        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._socket))
        await trio.serve_listeners(serve, [listener])

    async def _serve(self, stream: trio.SocketStream, handle: Handler) -> None:
        pid, uid, gid = struct.unpack(
            "iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        client = Client(pid, self._access.trusts(uid, [gid, *_peer_groups(stream)]))
        self._clients[uid] += 1
        try:
            if self._clients[uid] > _MAX_CLIENTS:
                raise Busy(f"this user already runs {_MAX_CLIENTS} commands", "wait for some")
            answer: object = await _answer(stream, await _receive(stream, client), client, handle)
        except Exception as error:
            answer = _failed(error)
        finally:
            self._clients[uid] -= 1
            for descriptor in client.descriptors:
                os.close(descriptor)
        await _send(stream, answer)


def _peer_groups(stream: trio.SocketStream) -> list[int]:
    with suppress(OSError):  # more groups than Python's getsockopt has room for
        return (
            memoryview(stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
            .cast("I")
            .tolist()
        )
    return []


async def receive_with_descriptor(
    connection: trio.socket.SocketType, descriptors: list[int] | None
) -> bytes:
    """A descriptor that comes along goes into an empty list. The kernel drops any other."""
    room = socket.CMSG_LEN(4) if descriptors == [] else 0
    data, ancillary, _, _ = await connection.recvmsg(1 << 16, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, payload in ancillary:
        if descriptors is not None and (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            descriptors += memoryview(payload).cast("i")
    return data


async def _receive(stream: trio.SocketStream, client: Client) -> Request:
    line, descriptors = bytearray(), client.descriptors if client.trusted else None
    with trio.move_on_after(_CLIENT_TIMEOUT), suppress(OSError):
        while b"\n" not in line and (
            data := await receive_with_descriptor(stream.socket, descriptors)
        ):
            line += data
            if len(line) > MAX_REQUEST:
                raise BadInput("the request is over 1 MiB")
    try:
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadInput(
            f"the daemon does not understand the request ({error})",
            "restart it, if modelfs was upgraded",
        ) from None
    return request


async def _answer(
    stream: trio.SocketStream, request: Request, client: Client, handle: Handler
) -> object:
    """Do the work while telling the client how it goes. It ends if the client leaves."""
    answer: object = None
    finished = trio.Event()

    async def work() -> None:
        nonlocal answer
        try:
            answer = Done(await handle(request, client))
        except Exception as error:
            answer = _failed(error)
        finished.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        with suppress(trio.BrokenResourceError):
            pause = _HEARTBEAT
            while True:
                with trio.move_on_after(pause):
                    await finished.wait()
                    break
                began = time.thread_time()
                progress = Progress(*client.progress())
                # Adding up a huge job must not take the loop's time from the job.
                pause = min(_HEARTBEAT + 20 * (time.thread_time() - began), _LONGEST_SILENCE)
                # A client that is stopped, or slow to read, only misses some news.
                with trio.move_on_after(0.01):
                    await stream.wait_send_all_might_not_block()
                    with trio.CancelScope(shield=True):
                        await stream.send_all(_line(progress))
        nursery.cancel_scope.cancel()
    return answer


def _failed(exception: Exception) -> Failed:
    error = as_error(exception)
    return Failed(type(error).__name__, error.cause, error.remedy)


def _line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


async def _send(stream: trio.SocketStream, message: object) -> None:
    with trio.fail_after(_CLIENT_TIMEOUT):
        await stream.send_all(_line(message))
