"""The launcher: a program of its own that walls a builder in, as `sandbox.py` planned it.

It is three processes. The first stays outside, and kills the second when the daemon's socket on
its standard input closes. The second is PID 1 of the builder's namespace, so the kernel ends every
process there along with it. The third drops all privilege and becomes the builder.

It runs without site-packages, and imports nothing once the mounts have changed.
"""

import ctypes
import errno
import fcntl
import marshal
import os
import resource
import select
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, NoReturn

_DAEMON = 0  # brings the plan, takes the outcome, and closes when the build must end
_BINDS = "folder", "file"

_NEWNS, _NEWIPC, _NEWUSER, _NEWPID, _NEWNET = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
_MS_NOSUID_NODEV, _MS_BIND, _MS_REC, _MS_PRIVATE = 6, 1 << 12, 1 << 14, 1 << 18
_AT_FDCWD, _AT_RECURSIVE, _ATTR_RDONLY = -100, 0x8000, 1
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 24, 38
_SYS_MOUNT_SETATTR, _SYS_LANDLOCK_CREATE, _SYS_LANDLOCK_RESTRICT = 442, 444, 446
_SYS_PIDFD_OPEN = 434  # conda's Python has no os.pidfd_open
_SCOPE_ABSTRACT_SOCKETS = 1
_CAPABILITY_VERSION = 0x20080522
_AF_INET, _SOCK_DGRAM, _SIOCSIFFLAGS, _IFF_UP = 2, 2, 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


class Plan(NamedTuple):
    program: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    steps: list[tuple[str, str, str, bool]]  # kind, path, source, writable; outermost first
    uid: int
    gid: int
    groups: list[int] | None  # None: the builder keeps the daemon's user and groups
    network: bool
    max_file_size: int


class _Failure(Exception):
    """A cause and a remedy."""


@contextmanager
def _doing(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _Failure(f"cannot {what}: {error.strerror}", remedy) from None


def _making_namespaces() -> AbstractContextManager[None]:
    return _doing(
        "make the namespaces of the builder's sandbox",
        "run modelfs as root, or allow user namespaces (sysctl user.max_user_namespaces; "
        "on Ubuntu, kernel.apparmor_restrict_unprivileged_userns)",
    )


def _call(function: str, *arguments: int | str | bytes | None) -> int:
    words = (os.fsencode(a) if isinstance(a, str) else a for a in arguments)
    result: int = getattr(_libc, function)(
        *(ctypes.c_long(word) if isinstance(word, int) else word for word in words)
    )
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _report(outcome: int | tuple[str, ...]) -> None:
    """The builder's status, or why it never ran. The daemon heeds the first report."""
    os.write(_DAEMON, marshal.dumps(outcome))


def _live(role: Callable[[], None]) -> NoReturn:
    try:
        with _doing("make the builder's sandbox"):
            role()
    except _Failure as failure:
        _report(failure.args)
    except Exception as error:
        _report((f"cannot make the builder's sandbox: {error!r}", ""))
    finally:
        os._exit(0)


def _fork(role: Callable[[], None]) -> int:
    return os.fork() or _live(role)


def _supervise() -> None:
    plan = Plan(*marshal.load(sys.stdin.buffer))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets only the signals that it handles
    with _making_namespaces():
        try:
            _call("unshare", _NEWNS | _NEWPID | _NEWIPC)
        except PermissionError:
            uid, gid = os.geteuid(), os.getegid()
            _call("unshare", _NEWUSER | _NEWNS | _NEWPID | _NEWIPC)
            _map_user("self", uid, gid)
        _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    supervisor = _call("syscall", _SYS_PIDFD_OPEN, os.getpid(), 0)
    init = _fork(lambda: _init(plan, supervisor))
    select.select([_DAEMON, _call("syscall", _SYS_PIDFD_OPEN, init, 0)], [], [])
    os.kill(init, signal.SIGKILL)
    os.waitpid(init, 0)  # returns only once its namespace is empty


def _map_user(process: int | str, uid: int, gid: int) -> None:
    _write(f"/proc/{process}/setgroups", "deny")
    _write(f"/proc/{process}/uid_map", f"{uid} {uid} 1")
    _write(f"/proc/{process}/gid_map", f"{gid} {gid} 1")


def _init(plan: Plan, supervisor: int) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if select.select([supervisor], [], [], 0)[0]:
        return
    os.umask(0o022)
    _arrange_mounts(plan)
    builder = _fork(lambda: _become_builder(plan))
    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if pid == builder and not os.WIFSTOPPED(status):
            return _report(os.waitstatus_to_exitcode(status))
        if pid == builder and _is_unmapped(builder):
            with _making_namespaces():
                _map_user(builder, plan.uid, plan.gid)
            os.kill(builder, signal.SIGCONT)


def _is_unmapped(pid: int) -> bool:
    with open(f"/proc/{pid}/uid_map", "rb") as file:
        return not file.read()


def _arrange_mounts(plan: Plan) -> None:
    with _doing("make the builder's sandbox read-only", "builds need Linux 5.12 or later"):
        _set_attributes("/", _AT_RECURSIVE, add=_ATTR_RDONLY)
    steps = []
    for kind, path, source, writable in plan.steps:
        try:
            # Neither O_PATH nor mount(2) sends a request to a FUSE mount at the end of the path.
            found = os.open(source if kind in _BINDS else path, os.O_PATH | os.O_NOFOLLOW)
        except FileNotFoundError, PermissionError:  # the builder could not reach it either
            continue
        steps.append((kind, path, f"/proc/self/fd/{found}" if kind in _BINDS else source, writable))
    for kind, path, source, _ in steps:
        with _doing(f"set up {path} in the builder's sandbox"):
            _apply(kind, path, source)
    for kind, path, _, writable in steps:
        if writable:
            _set_attributes(path, 0, remove=_ATTR_RDONLY)
        elif kind == "empty":
            with suppress(FileNotFoundError):
                _set_attributes(path, 0, add=_ATTR_RDONLY)
    with _doing("give the builder its own /proc", "in a container, run modelfs as root"):
        _call("mount", "proc", "/proc", "proc", _MS_NOSUID_NODEV, None)


def _apply(kind: str, path: str, source: str) -> None:
    if kind == "empty":
        return _cover(path, source)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if kind == "link":
        return os.symlink(source, path)
    with suppress(FileExistsError):
        (os.mknod if kind == "file" else os.mkdir)(path)
    _call("mount", source, path, None, _MS_BIND | _MS_REC, None)


def _cover(path: str, options: str) -> None:
    try:
        _call("mount", "tmpfs", path, "tmpfs", _MS_NOSUID_NODEV, options)
    except NotADirectoryError:
        _call("mount", os.devnull, path, None, _MS_BIND, None)
    except FileNotFoundError:  # removed a moment ago
        pass


def _set_attributes(path: str, flags: int, add: int = 0, remove: int = 0) -> None:
    change = struct.pack("4Q", add, remove, 0, 0)
    _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, path, flags, change, len(change))


def _become_builder(plan: Plan) -> None:
    os.setsid()
    _write("/proc/self/oom_score_adj", "1000")
    if plan.groups is not None:
        os.setgroups(plan.groups)
        os.fchown(1, plan.uid, plan.gid)  # or it could not open /dev/stdout
    with _making_namespaces():
        _enter_user_namespace(optional=plan.groups is not None)
        if not plan.network:
            _leave_network()
    _drop_privilege(plan)
    if plan.network:
        _shut_out_abstract_sockets(optional=plan.groups is not None)
    _execute(plan)


def _enter_user_namespace(optional: bool) -> None:
    """It gives the service the power to drop everything, and keeps out other `nobody` processes."""
    try:
        _call("unshare", _NEWUSER)
    except OSError:
        if not optional:
            raise
    else:
        os.kill(os.getpid(), signal.SIGSTOP)  # until PID 1 has written the maps


def _leave_network() -> None:
    _call("unshare", _NEWNET)
    control = _call("socket", _AF_INET, _SOCK_DGRAM | os.O_CLOEXEC, 0)
    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _drop_privilege(plan: Plan) -> None:
    for capability in range(64):
        try:
            _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # past the last one
                raise
    os.setresgid(plan.gid, plan.gid, plan.gid)
    os.setresuid(plan.uid, plan.uid, plan.uid)
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _shut_out_abstract_sockets(optional: bool) -> None:
    """The control socket is one, and it trusts the daemon's user."""
    rules = struct.pack("3Q", 0, 0, _SCOPE_ABSTRACT_SOCKETS)
    try:
        ruleset = _call("syscall", _SYS_LANDLOCK_CREATE, rules, len(rules), 0)
        _call("syscall", _SYS_LANDLOCK_RESTRICT, ruleset, 0)
    except OSError:
        if not optional:
            raise _Failure(
                "this kernel cannot keep a builder that has the network from the control socket",
                "use Linux 6.12 or later with Landlock, run modelfs as root, "
                "or turn the recipe's network off",
            ) from None


def _execute(plan: Plan) -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = min(plan.max_file_size, sys.maxsize if most == resource.RLIM_INFINITY else most)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with _doing(f"enter {plan.cwd} in the builder's sandbox"):
        os.chdir(plan.cwd)
    daemon = os.dup(_DAEMON)  # like every descriptor but 0, 1 and 2, it closes on exec
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with _doing(
        f"run {plan.program} in the builder's sandbox",
        f"user {plan.uid} must be able to run it and its interpreter; "
        "list their folders in the recipe's `reads` if they are inside a closed one",
    ):
        try:
            os.execve(plan.program, plan.argv, plan.env)
        finally:
            os.dup2(daemon, _DAEMON)


if __name__ == "__main__":
    _live(_supervise)
