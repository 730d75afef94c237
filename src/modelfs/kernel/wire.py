"""The few FUSE messages that the relay reads or writes itself (linux/fuse.h, 7.40)."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from modelfs.units import MIB

LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, GETXATTR = 1, 2, 3, 14, 15, 18, 22
INIT, OPENDIR, INTERRUPT, IOCTL, BATCH_FORGET, READDIRPLUS = 26, 27, 36, 39, 42, 44

IN_HEADER = struct.Struct("<IIQQIIII")  # length, opcode, unique, node, uid, gid, pid, padding
OUT_HEADER = struct.Struct("<IiQ")  # length, negated errno, unique
READ_IN = struct.Struct("<QQI")  # handle, offset, size; RELEASE too starts with the handle
OPEN_IN = struct.Struct("<I")  # flags
OPEN_OUT = struct.Struct("<QIi")  # handle, flags, backing id
U64 = struct.Struct("<Q")

KEEP_CACHE, NOFLUSH, OPEN_PASSTHROUGH = 1 << 1, 1 << 5, 1 << 7

XATTR_PREFIX = b"user.modelfs."
TEXT_HANDLE = 0  # of every file that we make up, since its node has its content
NO_INODE = 0xFFFFFFFF  # in a folder's entry that has no node; with 0, libc would skip it
# An empty reply ends a listing, and lets the kernel use its copy from then on. One that is too
# short to hold an entry only ends it.
END_OF_UNCACHED_FOLDER = bytes(8)
PAST_THE_END = 1 << 62  # an offset in a folder, which the relay answers with the above
OUR_INIT = 1  # the kernel numbers its requests evenly
MAX_PAGES = MIB // mmap.PAGESIZE  # of one read
MAX_BACKGROUND = 16384  # so that reads stalled on one origin leave slots for all others

_INIT_IN = struct.Struct("<IIIII")
_INIT_OUT = struct.Struct("<IIIIHHIIHHII24x")
_ASYNC_READ, _READDIRPLUS, _PARALLEL_DIROPS, _MAX_PAGES, _INIT_EXT = (
    1 << bit for bit in (0, 13, 18, 22, 30)
)
_PASSTHROUGH = 1 << 5  # in the second word of flags
_ENTRY_OUT_SIZE, _ENTRY_ATTR, _ATTR_OUT_ATTR, _DIRENT_SIZE = 128, 40, 16, 24


@dataclass(frozen=True)
class Handshake:
    reply: bytes
    passthrough: bool


def handshake(request: bytes, stack_depth: int) -> Handshake:
    """Answer the kernel's INIT. A `stack_depth` of 0 leaves passthrough off."""
    body = request[IN_HEADER.size :].ljust(_INIT_IN.size, b"\0")
    _, minor, read_ahead, offered, offered2 = _INIT_IN.unpack_from(body)
    flags = offered & (_ASYNC_READ | _READDIRPLUS | _PARALLEL_DIROPS | _MAX_PAGES | _INIT_EXT)
    flags2 = offered2 & _PASSTHROUGH if stack_depth and flags & _INIT_EXT else 0
    limits = MAX_BACKGROUND, MAX_BACKGROUND, 4096, 1, MAX_PAGES, 0
    body = _INIT_OUT.pack(7, min(minor, 40), read_ahead, flags, *limits, flags2, stack_depth)
    header = OUT_HEADER.pack(OUT_HEADER.size + len(body), 0, IN_HEADER.unpack_from(request)[2])
    return Handshake(header + body, bool(flags2))


def asks_our_xattr(request: memoryview) -> bool:
    """`ls -l` asks each file for its ACL and its SELinux label."""
    return bytes(request[IN_HEADER.size + 8 :]).startswith(XATTR_PREFIX)


def libfuse_init() -> bytes:
    """An INIT for libfuse: old enough that it does not try to splice on a socket."""
    body = _INIT_IN.pack(7, 13, 0, _ASYNC_READ | _READDIRPLUS, 0)
    return IN_HEADER.pack(IN_HEADER.size + len(body), INIT, OUR_INIT, 0, 0, 0, 0, 0) + body


def inode_offsets(opcode: int, reply: memoryview) -> Iterator[int]:
    """Where a successful reply, header included, holds an `st_ino`."""
    start = OUT_HEADER.size
    if opcode == LOOKUP:
        yield start + _ENTRY_ATTR
    elif opcode == GETATTR:
        yield start + _ATTR_OUT_ATTR
    elif opcode == READDIRPLUS:
        while start < len(reply):
            dirent = start + _ENTRY_OUT_SIZE
            yield start + _ENTRY_ATTR
            yield dirent
            (name_length,) = struct.unpack_from("<I", reply, dirent + 16)
            start = dirent + (_DIRENT_SIZE + name_length + 7 & ~7)
