"""What must hold of each of our parsers for any bytes, and some inputs to start from."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec
import trio

from modelfs import hub_layout, names, targets
from modelfs.control import import_channel, messages, server
from modelfs.control.messages.importing import Source, SourceFile
from modelfs.errors import BadInput, Corrupt
from modelfs.journal import Journal
from modelfs.kernel import wire
from modelfs.kernel.nodes import Stale
from modelfs.kernel.relay import Relay
from modelfs.listing import Item, Listing
from modelfs.tree.models import readings


class Parser(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


class _Hooks:
    """Has a cached file for one node in three, and a stale one for another."""

    def open(self, node, *_):
        if node % 3 == 2:
            raise Stale
        return node % 3

    def release(self, handle):
        return handle % 2

    def grant(self, *_):
        return 0, 0

    def granted(self):
        return {}

    def begin_listing(self, *_):
        pass


def _request(opcode: int, node: int, body: bytes) -> bytes:
    return wire.IN_HEADER.pack(wire.IN_HEADER.size + len(body), opcode, 2, node, 0, 0, 1, 0) + body


def _waiting(end: socket.socket) -> list[bytes]:
    found = []
    with suppress(BlockingIOError):
        while True:
            found.append(end.recv(1 << 17, socket.MSG_DONTWAIT))
    return found


def _relayed(journal: Journal, request: bytes | None) -> tuple[list[bytes], list[bytes], object]:
    """What the kernel, pyfuse3 and a reading thread get, of a new request or of one left over."""
    kernel, device = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    relay = Relay(device.fileno(), journal)
    with kernel, device, relay._ours, relay._theirs:
        relay._hooks = _Hooks()
        relay._take_over()
        if request:
            kernel.send(request)
        read = relay._take_request() if request or relay._backlog else None
        return _waiting(kernel), _waiting(relay._theirs), read


def fuse_request(data: bytes) -> None:
    """A request goes to exactly one place, and to the same after a crash until it is answered."""
    opcode, node = data[:2].ljust(2, b"\0")
    body = data[2:]
    if opcode in (wire.OPEN, wire.READ, wire.RELEASE, wire.READDIRPLUS):
        body = body.ljust(wire.READ_IN.size, b"\0")  # the kernel never cuts one short
    request, journal = _request(opcode, node, body), Journal()
    try:
        replies, passed, read = _relayed(journal, request)
        assert len(replies) + len(passed) + bool(read) == 1
        for reply in replies:
            length, error, unique = wire.OUT_HEADER.unpack_from(reply)
            assert (length, unique) == (len(reply), 2) and -512 < error <= 0
        assert passed in ([], [request]) or opcode == wire.READDIRPLUS
        is_over = replies or opcode in (wire.FORGET, wire.BATCH_FORGET)
        assert _relayed(journal, None) == (([], [], None) if is_over else ([], passed, read))
    finally:
        os.close(journal.descriptor)


def fuse_reply(data: bytes) -> None:
    """INIT gets nothing that it did not offer. A folder's entries are found whatever the names."""
    offer = data[:20].ljust(20, b"\0")
    agreed = wire.handshake(_request(wire.INIT, 0, data), len(data) % 3)
    assert wire.OUT_HEADER.unpack_from(agreed.reply) == (len(agreed.reply), 0, 2)
    (flags,), (flags2,) = (struct.unpack_from("<I", agreed.reply, at) for at in (28, 48))
    offered, offered2 = struct.unpack_from("<II", offer, 12)
    assert not flags & ~offered and not flags2 & ~offered2 and agreed.passthrough == bool(flags2)

    reply, wanted = bytearray(wire.OUT_HEADER.size), []
    for name in filter(None, data.split(b"/")):
        wanted += [len(reply) + 40, len(reply) + 128]
        reply += bytes(128) + struct.pack("<QQII", 1, 1, len(name), 0) + name
        reply += bytes(-len(reply) % 8)
    assert list(wire.inode_offsets(wire.READDIRPLUS, memoryview(reply))) == wanted


def target(data: bytes) -> None:
    """It is refused in words, or gives a path that stays in the mount and can be sent."""
    text = os.fsdecode(data)
    if targets._PATH.match(text.strip()):  # which would be looked for on this machine
        hub_layout.in_models((names.HUB, *filter(None, text.split("/"))))
        return
    try:
        path = targets.parse(text).path
    except BadInput:
        return
    assert path[0] in (names.MODELS, names.ENGINES, names.STORES, names.HUB)
    assert not any(part in ("", ".", "..") or "/" in part or "\0" in part for part in path)
    msgspec.json.encode(path)
    if path[0] == names.STORES and text.startswith(names.STORES):
        assert list(path) == list(filter(None, text.strip().split("/")))
    if path[0] == names.MODELS and not text.strip().startswith(names.HUB):
        assert readings(path[1:2]) and any(readings(path[1:end]) for end in (2, 3))


def control_request(data: bytes) -> None:
    async def receive() -> None:
        theirs, ours = trio.socket.socketpair()
        with theirs, ours:
            await theirs.send(data)
            theirs.shutdown(socket.SHUT_WR)
            try:
                answer = await server._receive(trio.SocketStream(ours), server.Client(0, False))
                assert msgspec.json.decode(server._line(answer), type=messages.Request) == answer
            except BadInput as error:
                assert server._line(server._failed(error)).count(b"\n") == 1

    trio.run(receive)


def import_plan(data: bytes) -> None:
    with suppress(BadInput):
        for source in import_channel._parse(bytearray(data)):
            assert names.is_repo_id(source.repo)


def listing(data: bytes) -> None:
    paths = os.fsdecode(data).split("\n")
    try:
        made = Listing(map(Item, paths))
    except Corrupt:
        return
    assert Listing.unpack(made.pack()).items == made.items
    assert [made.items[made.find(path.split("/"))].path for path in paths] == paths
    for number, item in list(enumerate(made.items))[1:]:
        inside = sorted(path for path in paths if f"{path}/".startswith(f"{item.path}/"))
        assert [file.path for file in made.below(number)] == inside


def journal(data: bytes) -> None:
    """Each three bytes are a write, a drop or a crash, which leaves the rest as a torn record."""
    with ExitStack() as stack:
        log, model = Journal(), {"a": {}, "b": {}}
        stack.callback(os.close, log.descriptor)
        for at in range(0, min(len(data), 120) - 2, 3):
            step, key, size = data[at : at + 3]
            name, key = "ab"[step & 1], key if step & 2 else chr(key)
            model[name].pop(key, None)
            if step & 4:
                log.notes(name, bytes).drop(key)
            else:
                model[name][key] = data[at : at + size] * (500 if step & 8 else 1)
                log.notes(name, bytes).put(key, model[name][key])
            if step & 16:
                log._memory[log._end : log._end + len(data) - at] = data[at:]
                log = Journal(log.descriptor)
        log = Journal(log.descriptor)
        for name, table in model.items():
            assert list(log.notes(name, bytes).read().items()) == list(table.items())


_COMMIT = b"0123456789abcdef0123456789abcdef01234567"
_TARGETS = b"""gpt2 acme/tiny@refs%2Fpr%2F4 acme/tiny/main/sub/a.json hf://models/acme/tiny@v1/a
https://huggingface.co/acme/tiny/blob/refs/pr/4/a%20b.json?download=true hf.co/gpt2/discussions/4
engines/0123456789ab/model.onnx engines/by-name/onnxruntime/acme/tiny/main s3://bucket/a/b
stores/ais/bucket/key hub/models--acme--tiny/refs/main /models--acme--tiny/refs/refs/pr/4"""
_REQUESTS = [
    messages.GetStatus(),
    messages.Locate(("models", "acme", "tiny@main")),
    messages.Prefetch(("models", "gpt2"), include=["*.json"]),
]
_FILE = SourceFile("a/b.json", 2, [f"git-{_COMMIT.decode()}-2"])
_SOURCE = Source("/folder", "acme/tiny", _COMMIT.decode(), ["main"], 1.5, [_FILE])

PARSERS = {
    "fuse-request": Parser(
        fuse_request,
        [bytes([opcode, 1]) + bytes(8) + wire.XATTR_PREFIX for opcode in range(1, 48)],
    ),
    "fuse-reply": Parser(fuse_reply, [b"\xff" * 20, b"a/config.json/12345678"]),
    "target": Parser(target, [*_TARGETS.split(), b"hub/models--gpt2/snapshots/" + _COMMIT]),
    "control-request": Parser(control_request, list(map(server._line, _REQUESTS))),
    "import-plan": Parser(import_plan, [msgspec.json.encode([_SOURCE])]),
    "listing": Parser(listing, [b"a/b\na.b\na0\na/c/d"]),
    "journal": Parser(journal, [bytes(range(255, 0, -3)), b"\x18\x01\xff" * 40]),
}
