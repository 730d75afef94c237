"""Running a script in `sh`, here or over OpenSSH.

The script travels on standard input, so no login shell ever parses a user's text. Its output comes
between two marks, which tells it from a login's chatter, and a script that ran from a lost link.
"""

import math
import random
import re
import secrets
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import fsencode
from pathlib import Path

from modelfs.cluster.hosts import Host
from modelfs.errors import ModelfsError, Unavailable

HERE = ("sh",)
GRACE = 30  # seconds to connect, and to clean up after a time limit

_MARK = f"modelfs-{secrets.token_hex(8)}"
_FRAME = re.compile(rf"{_MARK}\n(.*)\n{_MARK} (\d+)\n".encode(), re.DOTALL)
_TIMED_OUT = 124
_TRIES = 7
_MAX_COMPLAINT = 2000
_SSH_OPTIONS = (
    "StrictHostKeyChecking=yes",
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",
    "ControlMaster=no",  # uses a master that runs, and does not linger as one
    "RemoteCommand=none",
)
_REMEDIES = {
    "Host key verification failed": "check the host's key, and put it in known_hosts",
    "Permission denied (": "give ssh a key that needs no prompt",
}


@dataclass(frozen=True)
class Output:
    code: int
    stdout: bytes
    stderr: str

    def checked(self) -> bytes:
        if self.code:
            raise self.failure()
        return self.stdout

    def failure(self) -> ModelfsError:
        return ModelfsError(self.stderr or f"the command exited with {self.code}")


def ssh(host: Host, config: Path | None, identity: Path | None = None) -> list[str]:
    command = ["ssh", "-T", "-a", "-x", *(f"-o{option}" for option in _SSH_OPTIONS)]
    for flag, value in (("-F", config), ("-i", identity), ("-l", host.user), ("-p", host.port)):
        if value:
            command += [flag, str(value)]
    return [*command, "--", host.name, *HERE]


def path_word(path: str) -> str:
    """A path as one word of a script, where only a leading `~` has a meaning."""
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"{shlex.quote(path[1:])}'
    return shlex.quote(path)


def frame(script: str, seconds: float, leashed: bool = False) -> str:
    """`script` with its marks and its time limit. A leashed one also ends with standard input.

    The braces make `sh` read all of it before it runs any.
    """
    body = shlex.quote(f"{{\n{script}\n}} </dev/null\n")
    leash = "{ read -r _ <&3; kill $job; } >/dev/null 2>&1 & leash=$!"
    return f"""{{
exec 3<&0
echo {_MARK}; echo {_MARK} >&2
printf %s {body} | timeout -k 5 {math.ceil(seconds)} sh 3<&- & job=$!
{leash if leashed else ""}
wait $job; code=$?
{"kill $leash" if leashed else ""}
printf '\\n{_MARK} %d\\n' $code
exit
}}
"""


def unframe(stdout: bytes, stderr: bytes, seconds: float) -> Output:
    said = stderr.decode(errors="replace").rpartition(_MARK)[2]
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    if not (found := _FRAME.search(stdout)):
        cause = " ".join(lines[-2:])[-_MAX_COMPLAINT:].rstrip(".")
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in cause), "")
        raise Unavailable(cause or "the node did not answer", remedy)
    if int(found[2]) == _TIMED_OUT:
        raise Unavailable(f"not done in {math.ceil(seconds)} s", "raise --timeout")
    return Output(int(found[2]), found[1], "; ".join(lines)[-_MAX_COMPLAINT:])


def run(shell: Sequence[str], script: str, seconds: float) -> Output:
    for attempt in range(_TRIES):
        time.sleep(random.uniform(0, (2**attempt - 1) / 4))
        stdout, stderr = _run_once(shell, script, seconds)
        if stdout or not _turned_away(stderr):
            break
    return unframe(stdout, stderr, seconds)


def _turned_away(stderr: bytes) -> bool:
    """By an sshd with too many logins under way, as a jump host's is. Nothing has run."""
    return b"kex_exchange_identification" in stderr and b"open failed" not in stderr


def _run_once(shell: Sequence[str], script: str, seconds: float) -> tuple[bytes, bytes]:
    """However this process ends, its end of the pipe closes, and that ends the script."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                shell, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            raise ModelfsError(f"cannot run {shell[0]}: {error.strerror}") from None
        assert process.stdin
        backstop = threading.Timer(seconds + GRACE, process.kill)
        backstop.daemon = True
        backstop.start()
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(fsencode(frame(script, seconds, leashed=True)))
            process.stdin.flush()
            process.wait()
        process.wait()
        backstop.cancel()
        stdout.seek(0)
        stderr.seek(0)
        return stdout.read(), stderr.read()
