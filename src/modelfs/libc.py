"""Calls that `os` lacks, in every Python or in those built for an old libc, such as conda's."""

import ctypes
import os

_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    result: int = getattr(_libc, function)(*arguments)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def memfd(name: str) -> int:
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)
