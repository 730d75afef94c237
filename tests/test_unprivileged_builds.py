"""A whole daemon that is not root builds engines through its own mount."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import UID, hand_over, python_as
from tests.support.mount import Mount
from tests.support.readers import as_user, eventually, run
from tests.support.recipes import UPPER, builds, recipe

# fusermount3 needs a user with a name, and a /dev/fuse that is open to it as the host's may not be.
NAMESPACE = f"""
mount -t tmpfs -o mode=755 devices "$0"
mknod -m 666 "$0/fuse" c 10 229
mount --bind "$0/fuse" /dev/fuse
(cat /etc/passwd; echo "someone:x:{UID}:{UID}::/nonexistent:/bin/false") > "$0/passwd"
chmod 644 "$0/passwd"; mount --bind "$0/passwd" /etc/passwd
echo ready; exec cat
"""

SURROUNDINGS = """
id -u > "$2/user"
grep ^Cap /proc/self/status | cut -f 2 | uniq > "$2/capabilities"
(cd "$3"; ls -A mnt || true; ls -A cache; cat token || true) > "$2/seen"
"""


class Unprivileged(Mount):
    """Its mount is in the namespace of the process `holder`, and ends with that."""

    def __init__(self, kind: str, root: Path, endpoint: str, holder: int):
        super().__init__(root, endpoint, env={"PYTHONDONTWRITEBYTECODE": "1"})
        self.enter = ["nsenter", f"--target={holder}", "--mount"]
        # Without the prefix's own `unshare`, so that readers and a second daemon see the mount.
        self.python = [*self.enter, *python_as(kind, root)[2:]]

    def _command(self) -> list[str]:
        command = super()._command()
        return [*self.python, *command[command.index(sys.executable) + 1 :]]

    def abort(self) -> None:
        run(*self.enter, "umount", "--force", "--lazy", "--no-canonicalize", self.path)

    def reader(self, recipe: str, file: str) -> list[str]:
        path = self.path / "engines/by-name" / recipe / "acme/tiny/main" / file
        return [*self.enter, *as_user(UID), "cat", str(path)]

    def read(self, recipe: str, file: str) -> str:
        done = run(*self.reader(recipe, file))
        return (done.stdout + done.stderr).decode()


@pytest.fixture(params=["service", "user"])
def fs(request, hub, public_tmp, tmp_path):
    root = public_tmp / "daemon"
    root.mkdir()
    python_as(request.param, root)  # skips before a namespace is needed
    hub.granted.add("hf_granted")
    hub.commit("acme/tiny", {"config.json": b"tiny"})
    command = ["unshare", "--mount", "sh", "-ec", NAMESPACE, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        fs = Unprivileged(request.param, root, hub.url, holder.pid)
        fs.config = (
            recipe("upper", UPPER + SURROUNDINGS, str(fs.root))
            + recipe("twice", 'cat "$1/engine" "$1/engine" > "$2/engine"', input="upper")
            + recipe("closed", 'mkdir "$2/a"; echo in > "$2/a/b"; chmod 0 "$2/a/b" "$2/a"')
            + recipe("endless", 'mkdir -m 0 "$2/begun"; sleep 600')
        )
        fs.token_file.write_text("hf_granted")
        hand_over(request.param, root)
        with fs:
            yield fs
    print(fs.log())
    assert "Traceback" not in fs.log()


def test_a_read_builds_each_stage_once_and_in_the_sandbox(fs):
    assert fs.read("twice", "engine") == "TINYTINY"
    assert fs.read("upper", "user") == f"{UID}\n"
    assert fs.read("upper", "capabilities") == "0" * 16 + "\n"
    assert fs.read("upper", "seen") == "staging\n"
    fs.restart()
    assert fs.read("twice", "engine") == "TINYTINY"
    assert builds(fs) == 2


def test_output_that_its_owner_cannot_read_is_taken_over(fs):
    assert fs.read("closed", "a/b") == "in\n"
    assert not list(fs.cache.glob("staging/*"))


def test_a_build_that_the_daemon_died_under_is_cleared(fs):
    with subprocess.Popen(fs.reader("endless", "engine")) as reader:
        try:
            eventually(lambda: list(fs.cache.glob("staging/*/out/begun")))
        finally:
            fs.kill()
        assert reader.wait() != 0
    fs.restart()
    assert not list(fs.cache.glob("staging/*"))
    assert fs.read("upper", "engine") == "TINY"
