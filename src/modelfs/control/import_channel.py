"""The daemon's end of the socket on which an importing client hands over its plan and its files."""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
import trio

from modelfs import names
from modelfs.control.messages.importing import MAX_PLAN, PACKET, WANTED, Source
from modelfs.control.server import receive_with_descriptor
from modelfs.digest import MAX_SIZE, PATTERN, Digest
from modelfs.errors import BadInput, Corrupt, ModelfsError
from modelfs.listing import MAX_FILES, Item, Listing


class Channel:
    def __init__(self, descriptors: list[int]) -> None:
        try:
            self._socket = trio.socket.fromfd(descriptors[0], socket.AF_UNIX, socket.SOCK_SEQPACKET)
        except IndexError, OSError:
            raise BadInput("the request came without its socket") from None
        self._turn = trio.Lock()

    def close(self) -> None:
        self._socket.close()

    async def plan(self, size: int) -> list[Source]:
        if size > MAX_PLAN:
            raise BadInput("there are too many files for one import", "import fewer at a time")
        text = bytearray()
        while len(text) < size and (piece := await self._socket.recv(PACKET)):
            text += piece
        return await trio.to_thread.run_sync(_parse, text, abandon_on_cancel=True)

    @asynccontextmanager
    async def open(self, source: int, files: Sequence[int]) -> AsyncIterator[list[int | Corrupt]]:
        """For each file a descriptor, or why the client cannot open it.

        All are asked for before an answer is read, so they must be few enough for the socket.
        """
        opened: list[int | Corrupt] = []
        try:
            async with self._turn:
                with suppress(OSError):
                    for file in files:
                        await self._socket.send(WANTED.pack(source, file))
                    for _ in files:
                        opened.append(await self._answer())
            if len(opened) < len(files):
                raise ModelfsError("the command has ended")
            yield opened
        finally:
            # In a thread, since closing a file of somebody else's filesystem may wait for it.
            trio.lowlevel.start_thread_soon(partial(_close, opened), lambda _: None)

    async def _answer(self) -> int | Corrupt:
        descriptors: list[int] = []
        if not (reason := await receive_with_descriptor(self._socket, descriptors)):
            raise BrokenPipeError
        return descriptors[0] if descriptors else Corrupt(reason.decode(errors="replace"))


def _close(opened: list[int | Corrupt]) -> None:
    for descriptor in opened:
        if isinstance(descriptor, int):
            with suppress(OSError):
                os.close(descriptor)


def _parse(text: bytearray) -> list[Source]:
    try:
        plan = msgspec.json.decode(text, type=list[Source])
        for source in plan:
            _check(source)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"the daemon does not understand the plan ({error})") from None
    except Corrupt as error:
        raise BadInput(f"the plan has {error.cause}") from None
    return plan


def _check(source: Source) -> None:
    named = names.is_repo_id(source.repo) and all(map(names.is_rev, source.refs))
    if not named or not (source.commit is None or names.is_commit(source.commit)):
        raise Corrupt("an invalid name")
    if len(source.files) > MAX_FILES or not 0 <= source.modified < 1 << 32:
        raise Corrupt(f"over {MAX_FILES:,} files in one model, or an invalid time")
    Listing(Item(file.path) for file in source.files)
    for file in source.files:
        valid = (
            PATTERN.fullmatch(d)
            and d.startswith(("git-", "sha256-"))
            and Digest(d).size == file.size
            for d in file.digests
        )
        if not 0 <= file.size <= MAX_SIZE or len(file.digests) > 2 or not all(valid):
            raise Corrupt("an invalid hash or size")
