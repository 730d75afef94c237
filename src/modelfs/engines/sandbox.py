"""Runs a builder where it can read its inputs, write its outputs, and do little else."""

import marshal
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from pathlib import Path

import trio

from modelfs.engines import jail
from modelfs.engines.layout import Layout, Step
from modelfs.errors import ModelfsError, printable

NOBODY = 65534

_INHERITED = re.compile(r"PATH|LANG|LANGUAGE|TZ|LD_LIBRARY_PATH|(LC|CUDA|NVIDIA)_.*")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")  # such as NVIDIA_API_KEY
_GPU_NODES = ("/dev/nvidia*", "/dev/dri/renderD*", "/dev/kfd")
_TMP, _SHM = Path("/tmp"), Path("/dev/shm")
_SESSIONS = Path("/run/user")  # its sockets start programs as the user, outside any sandbox


@dataclass(frozen=True)
class Box:
    work: Path | None  # holds in, out and tmp; None for a version probe, which gets a small scratch
    hidden: Sequence[Path]  # these need not exist
    mount: Path
    reads: Sequence[str]  # reachable even inside a closed folder
    network: bool
    env: Mapping[str, str]
    max_file_size: int


async def run(argv: Sequence[str], box: Box, output: Callable[[bytes], None]) -> int:
    """The builder's exit status, negative for a signal. `output` gets its stdout and stderr.

    However this ends, cancellation included, every process of the builder is gone by then.
    """
    plan = await trio.to_thread.run_sync(_plan, argv, box)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        launcher = await _launch(theirs)
        theirs.close()
        channel = trio.SocketStream(trio.socket.from_stdlib_socket(ours))
        assert launcher.stdout
        try:
            with suppress(trio.BrokenResourceError):
                await channel.send_all(marshal.dumps(tuple(plan)))
            async for data in launcher.stdout:
                output(bytes(data))
            report = b""
            with suppress(trio.BrokenResourceError):
                async for data in channel:
                    report += data
        finally:
            with trio.CancelScope(shield=True):
                await channel.aclose()
                await launcher.stdout.aclose()
                status = await launcher.wait()
    return _outcome(report, status)


async def _launch(channel: socket.socket) -> trio.Process:
    try:
        return await trio.lowlevel.open_process(
            [sys.executable, "-I", "-S", jail.__file__],
            stdin=channel,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_inherited(),
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        raise ModelfsError(f"cannot start the builder's sandbox: {error.strerror}") from None


def _outcome(report: bytes, launcher_status: int) -> int:
    if not report:
        if launcher_status > 0:
            raise ModelfsError("the builder's sandbox did not start", "see the build's log")
        return -9  # it was killed from outside, and took the builder with it
    outcome: int | tuple[str, str] = marshal.loads(report)
    if isinstance(outcome, int):
        return outcome
    raise ModelfsError(*map(printable, outcome))


def _inherited() -> dict[str, str]:
    names = (name for name in os.environ if _INHERITED.fullmatch(name) and not _SECRET.search(name))
    return {"PATH": os.defpath} | {name: os.environ[name] for name in names}


def _plan(argv: Sequence[str], box: Box) -> jail.Plan:
    shared_user = not _can_become_nobody()
    uid, gid = (os.geteuid(), os.getegid()) if shared_user else (NOBODY, NOBODY)
    home = str(box.work / "tmp" if box.work else _SHM)
    env = {**_inherited(), "HOME": home, "TMPDIR": home, "USER": "builder", **box.env}
    if any("\0" in word for word in (*argv, *env, *env.values())):
        raise ModelfsError("the builder's command or environment holds a NUL character")
    layout = Layout(box.mount, shared_user)
    program = _find(argv[0], env["PATH"], layout)
    try:
        _lay_out(layout, program, argv, box)
        steps = layout.steps()
        if box.work and not shared_user:
            for name in ("out", "tmp"):
                os.chown(box.work / name, uid, gid)
    except OSError as error:
        raise ModelfsError(f"cannot make the builder's sandbox: {error}") from None
    return jail.Plan(
        program=str(program),
        argv=list(argv),
        env=env,
        cwd=home,
        steps=steps,
        uid=uid,
        gid=gid,
        groups=None if shared_user else _gpu_groups(),
        network=box.network,
        max_file_size=max(0, box.max_file_size),
    )


def _lay_out(layout: Layout, program: Path, argv: Sequence[str], box: Box) -> None:
    for path in (program, *map(Path, box.reads)):
        layout.show(path)
    for path in box.hidden:
        layout.hide(path)
    if os.path.isdir(_SESSIONS):
        layout.hide(_SESSIONS)
    if box.work:
        layout.hide(box.work)
        for name in ("in", "out", "tmp"):
            layout.show(box.work / name, writable=name != "in")
        memory, tmp = Step("empty", "mode=1777", True), Step("folder", str(box.work / "tmp"), True)
    else:
        memory = tmp = Step("empty", "mode=1777,size=64m", True)
    layout.scratch(_SHM, memory)
    words = (*argv, *box.env.values())
    if not layout.needs(_TMP) and not any(re.search(r"(?<![\w/])/tmp/", word) for word in words):
        layout.scratch(_TMP, tmp)


def _find(name: str, search: str, layout: Layout) -> Path:
    folders = [""] if "/" in name else search.split(os.pathsep)
    for path in (Path(folder, name) for folder in folders):
        real = layout.real(path) if path.is_absolute() else None
        if real and os.path.isfile(real) and os.access(real, os.X_OK):
            return path
    where = "does not exist, or is not executable" if "/" in name else f"is not in {search}"
    raise ModelfsError(
        f"the program {name!r} {where}", "install it, or give its full path in the recipe"
    )


def _can_become_nobody() -> bool:
    """Root can, unless it is only the root of a user namespace that has no such user."""
    if os.geteuid() != 0:
        return False
    try:
        ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    except FileNotFoundError:
        return True
    return any(0 <= NOBODY - int(first) < int(count) for first, _, count in ranges)


def _gpu_groups() -> list[int]:
    nodes = (os.lstat(path) for pattern in _GPU_NODES for path in glob(pattern))
    return sorted({node.st_gid for node in nodes if not node.st_mode & 0o002} - {0})
