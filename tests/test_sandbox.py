"""What a builder can reach, under a root daemon, the service and a plain user's daemon."""

import json
import os
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.daemons import KINDS, UID, hand_over, python_as
from tests.support.readers import NOBODY, eventually

# Stands in for the daemon. SIGTERM cancels the build.
DAEMON = """
import json, os, signal, sys, trio
from pathlib import Path
from modelfs.engines import sandbox
from modelfs.errors import ModelfsError

async def main(argv, work, hidden, mount, **rest):
    os.umask(0o077)
    os.set_inheritable(os.open("/dev/zero", os.O_RDONLY), True)
    box = sandbox.Box(work and Path(work), list(map(Path, hidden)), Path(mount), **rest)
    async def build():
        try:
            print("=>", await sandbox.run(argv, box, lambda data: os.write(1, data)))
        except ModelfsError as error:
            print("=>", error)
        nursery.cancel_scope.cancel()
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(build)
            await anext(signals)
            nursery.cancel_scope.cancel()
    os._exit(0)

sys.stdout.reconfigure(line_buffering=True)
trio.run(lambda: main(**json.loads(sys.argv[1])))
"""

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"

CONNECT = """
import socket, sys
def reaches(family, address):
    return socket.socket(family).connect_ex(address) == 0
own = socket.create_server(("127.0.0.1", 0))
print(reaches(socket.AF_INET, own.getsockname()),
      reaches(socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))),
      reaches(socket.AF_UNIX, "\\0" + sys.argv[2]))
"""

# Takes all 16 of a process's Landlock layers, so that the launcher finds none, as on an old kernel.
WITHOUT_LANDLOCK = """
import ctypes, os, struct, sys
call, rules = ctypes.CDLL(None).syscall, struct.pack("3Q", 0, 0, 1)
for _ in range(16):
    call(446, call(444, rules, len(rules), 0), 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Daemon:
    def __init__(self, kind, root):
        self.kind, self.root = kind, root
        self.command = python_as(kind, root)
        self.cache, self.mount, self.token = root / "cache", root / "mnt", root / "etc/token"
        self.work = self.cache / "staging/ours"
        for folder in ("in/sub", "out", "tmp", "../theirs", "../../blobs"):
            (self.work / folder).mkdir(parents=True)
        for path in (self.cache / "blobs/a", self.token, root / "etc/other", self.mount / "model"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{path.name}\n")
        os.link(self.cache / "blobs/a", self.work / "in/sub/weights")
        for folder in (self.cache, root / "etc"):
            hand_over(kind, folder)
        for folder in (self.cache, self.work.parent, self.work):
            folder.chmod(0o700)
        self.environment = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}

    @contextmanager
    def start(self, *argv, **settings):
        box = {"argv": argv, "work": self.work, "mount": self.mount, "reads": [], "env": {}}
        box |= {"hidden": [self.cache, self.token, self.root / "etc/later/token"]}
        box |= {"network": False, "max_file_size": 1 << 20, **settings}
        with subprocess.Popen(
            [*self.command, "-c", DAEMON, json.dumps(box, default=str)],
            env=self.environment,
            cwd="/",
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *argv, **settings):
        """The lines of output, and the status or the error."""
        with self.start(*argv, **settings) as process:
            output, _, outcome = process.communicate()[0].rpartition("=> ")
        return output.splitlines(), outcome.strip()

    def sh(self, script, *arguments, **settings):
        lines, outcome = self.run("sh", "-c", script, "sh", *arguments, **settings)
        assert outcome == "0", lines
        return lines


@pytest.fixture(params=KINDS)
def daemon(request, public_tmp):
    return Daemon(request.param, public_tmp)


@pytest.fixture
def outside_tmp():
    with tempfile.TemporaryDirectory(prefix="modelfs-test-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def sleepers(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == f"sleep\0{mark}\0".encode():
                found.append(int(path.parent.name))
    return found


def a_mark():
    """A time to sleep that no other process has."""
    return f"100.{secrets.randbelow(10**12)}"


def test_a_builder_reads_its_inputs_and_writes_only_out_and_tmp(daemon):
    open_to_all = daemon.root / "open"
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    script = """
        cp "$1/in/sub/weights" "$1/out/copy"; echo x > scratch; echo "$PWD $HOME $TMPDIR"
        echo both > /dev/stderr
        for path in "$1/in/new" "$1/in/sub/weights" "$1/new" "$2/new"; do touch "$path"; done
        ln "$1/in/sub/weights" "$1/out/link" 2> /dev/null || echo no link
    """
    lines = daemon.sh(script, daemon.work, open_to_all)
    assert lines[:2] == [" ".join([str(daemon.work / "tmp")] * 3), "both"]
    assert ["cannot touch" in line for line in lines[2:6]] == [True] * 4
    assert lines[6:] == ["no link"]
    assert (daemon.work / "out/copy").read_text() == "a\n"
    assert (daemon.work / "tmp/scratch").exists()


def test_the_rest_of_the_cache_and_the_token_are_invisible(daemon):
    script = 'cd "$1"; find . -mindepth 1 | sort; cat "$2" "$3" 2> /dev/null; true'
    inside = ["", "/ours", "/ours/in", "/ours/in/sub", "/ours/in/sub/weights"]
    assert daemon.sh(script, daemon.cache, daemon.token, daemon.root / "etc/other") == [
        *(f"./staging{name}" for name in (*inside, "/ours/out", "/ours/tmp")),
        "other",
    ]


def test_a_second_mount_of_the_cache_is_invisible_too(daemon, outside_tmp):
    bind = ["sh", "-ec", 'mount --bind "$0" "$1"; shift; exec "$@"', daemon.root, outside_tmp]
    daemon.command = ["unshare", "--mount", *bind, *daemon.command]
    script = 'cd "$1"; cat cache/blobs/a etc/token etc/other 2> /dev/null; true'
    assert daemon.sh(script, outside_tmp) == ["other"]


def test_a_token_that_arrives_during_the_build_is_invisible(daemon):
    later = daemon.root / "etc/later/token"
    script = f'echo up; {UNTIL_GO}; cat "$1" "$2" 2> /dev/null'
    with daemon.start("sh", "-c", script, "sh", daemon.token, later) as process:
        assert process.stdout.readline() == "up\n"
        later.parent.mkdir()
        for path in (daemon.token, later):
            (draft := path.with_name("draft")).write_text("new\n")
            draft.chmod(0o600)
            hand_over(daemon.kind, draft)
            draft.rename(path)
        (daemon.work / "tmp/go").touch()
        assert process.stdout.read() == "=> 1\n"


def test_the_mount_is_hidden_from_a_builder_that_shares_the_daemons_user(daemon):
    seen = daemon.sh('ls "$1"; id -u', daemon.mount)
    assert seen == (["model", str(NOBODY)] if daemon.kind == "root" else [str(UID)])


def test_setting_up_never_waits_for_the_mount(daemon, mount):
    served = mount()
    (daemon.root / "models").symlink_to(served.path / "models")
    os.kill(served.pid, signal.SIGSTOP)
    try:
        reads = [served.path / "models/a", daemon.root / "models/b"]
        script = "echo ran" if daemon.kind == "root" else f"ls {served.path}; echo ran"
        assert daemon.sh(script, mount=served.path, reads=reads) == ["ran"]
    finally:
        os.kill(served.pid, signal.SIGCONT)


def test_a_builder_has_no_privilege_and_no_descriptor(daemon):
    lines = daemon.sh("cat /proc/self/status; echo oom: $(cat /proc/self/oom_score_adj)")
    status = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    empty = ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "SigIgn", "SigBlk")
    assert {int(status[name], 16) for name in empty} == {0}
    assert (status["NoNewPrivs"], status["oom"], status["Groups"]) == ("1", "1000", "")
    assert daemon.sh("ls /proc/$$/fd; readlink /proc/$$/fd/0") == ["0", "1", "2", "/dev/null"]


def test_the_environment_holds_no_secret(daemon):
    kept = {"CUDA_VISIBLE_DEVICES": "1", "NVIDIA_TF32_OVERRIDE": "0", "LD_LIBRARY_PATH": "/opt/x"}
    dropped = ("HF_TOKEN", "AWS_REGION", "https_proxy", "NOTIFY_SOCKET", "NVIDIA_API_KEY")
    expected = daemon.environment | kept | {"MINE": "é b", "USER": "builder"}
    daemon.environment |= kept | dict.fromkeys(dropped, "secret")
    lines, _ = daemon.run("env", env={"MINE": "é b"})
    expected |= dict.fromkeys(["HOME", "TMPDIR"], str(daemon.work / "tmp"))
    assert dict(line.split("=") for line in lines) == expected


def test_a_builder_sees_only_its_own_processes(daemon):
    script = "exec 2>&-; cd /proc; echo [0-9]*; kill -9 1; kill -STOP 1; ls 1/root/ || echo shut"
    assert daemon.sh(script) == ["1 2", "shut"]


@pytest.mark.parametrize("network", [False, True])
def test_the_network_is_a_choice_and_abstract_sockets_are_not(daemon, network):
    name = f"modelfs-test:{secrets.token_hex(6)}"
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as control:
        control.bind(f"\0{name}")
        control.listen()
        port = str(server.getsockname()[1])
        lines, outcome = daemon.run("python3", "-c", CONNECT, port, name, network=network)
    assert lines == [f"True {network} False"] or (network and "Linux 6.12" in outcome)


@pytest.mark.parametrize("ending", ["exit", "cancel", "kill -9"])
def test_the_whole_tree_ends(daemon, ending):
    mark = a_mark()
    script = f"trap '' TERM; (setsid sleep $1 >&- 2>&- &); sleep $1 & {UNTIL_GO}"
    with daemon.start("sh", "-c", script, "sh", mark) as process:
        eventually(lambda: len(sleepers(mark)) == 2)
        if ending == "exit":
            (daemon.work / "tmp/go").touch()
        else:
            process.send_signal(signal.SIGTERM if ending == "cancel" else signal.SIGKILL)
        process.wait()
        if ending == "kill -9":
            eventually(lambda: not sleepers(mark), 2)
        assert sleepers(mark) == []


def test_how_the_builder_ended_is_told(daemon):
    assert daemon.run("sh", "-c", "echo last words >&2; exit 137") == (["last words"], "137")
    assert daemon.run("sh", "-c", "kill -9 0") == ([], "-9")
    too_big = daemon.run("dd", "if=/dev/zero", "of=big", "bs=1M", "count=2")
    assert too_big == ([], str(-signal.SIGXFSZ))


def test_a_program_that_cannot_run_is_named(daemon):
    assert "'no-such-builder' is not in /usr/bin:/bin" in daemon.run("no-such-builder")[1]
    assert "does not exist" in daemon.run(daemon.root / "absent")[1]
    assert "NUL" in daemon.run("echo", "a\0b")[1]
    (script := daemon.root / "script").write_text("#!/no/interpreter\n")
    script.chmod(0o755)
    assert f"cannot run {script}" in daemon.run(script)[1]


def test_only_what_is_named_shows_in_a_closed_home(daemon):
    home = daemon.root / "home"
    for name in ("env-1/bin", "lib"):
        (home / name).mkdir(parents=True)
    (home / "env").symlink_to("env-1")
    (home / "lib/data").write_text("data\n")
    (home / "notes").touch()
    (tool := home / "env/bin/tool").write_text(f"#!/bin/sh\ncat {home}/lib/data; ls {home}\n")
    tool.chmod(0o755)
    hand_over(daemon.kind, home)
    home.chmod(0o700)
    others = [] if daemon.kind == "root" else ["notes"]
    assert daemon.run(tool, reads=[home / "lib"]) == (["data", "env", "env-1", "lib", *others], "0")


@pytest.mark.parametrize("kind", KINDS)
def test_tmp_is_the_builders_own_unless_its_program_is_there(kind, outside_tmp, public_tmp):
    daemon = Daemon(kind, outside_tmp)
    assert daemon.sh("cd /tmp; touch mine /dev/shm/mine; ls -A . /dev/shm") == [
        *(".:", "mine", "", "/dev/shm:", "mine")
    ]
    assert os.listdir(daemon.work / "tmp") == ["mine"]
    assert daemon.run(shutil.copy("/bin/echo", public_tmp), "ran") == (["ran"], "0")


def test_a_probe_has_a_small_scratch_and_no_cache(daemon):
    script = 'echo x > "$TMPDIR/a"; cat a; ls -A "$1"; df -BM --output=size . | tail -n 1 | xargs'
    assert daemon.sh(script, daemon.cache, work=None) == ["x", "64M"]


def test_device_nodes_stay_usable(daemon):
    node = daemon.root / "device"
    os.mknod(node, stat.S_IFCHR, os.stat("/dev/zero").st_rdev)
    node.chmod(0o666)
    assert daemon.sh('echo x > "$1" && head -c 3 "$1" | wc -c', node) == ["3"]


def test_other_processes_of_nobody_cannot_look_into_a_build(public_tmp):
    mark = a_mark()
    with Daemon("root", public_tmp).start("sleep", mark):
        eventually(lambda: sleepers(mark))
        look = ["ls", f"/proc/{sleepers(mark)[0]}/cwd/"]
        done = subprocess.run(look, user=NOBODY, group=NOBODY, capture_output=True)
    assert b"Permission denied" in done.stderr


def test_a_host_without_user_namespaces_says_so(public_tmp):
    daemon = Daemon("root", public_tmp)
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
    daemon.command = ["unshare", "--map-root-user", "sh", "-ec", forbid, "sh", *daemon.command]
    assert "allow user namespaces" in daemon.run("true")[1]


def test_root_needs_no_user_namespace(public_tmp, tmp_path):
    daemon = Daemon("root", public_tmp)
    jailed = 'mount --rbind / "$0"; exec /usr/sbin/chroot "$0" "$@"'  # where none can be made
    daemon.command = ["unshare", "--mount", "sh", "-ec", jailed, tmp_path, *daemon.command]
    script = "id -u; grep ^Cap /proc/self/status | cut -f 2 | uniq"
    assert daemon.sh(script) == [str(NOBODY), "0" * 16]


def test_without_landlock_only_root_gives_a_builder_the_network(daemon):
    daemon.command = [sys.executable, "-c", WITHOUT_LANDLOCK, *daemon.command]
    _, outcome = daemon.run("true", network=True)
    assert outcome == "0" if daemon.kind == "root" else "Linux 6.12" in outcome


def test_a_builder_can_start_a_rootless_container_that_sees_no_more(daemon):
    container = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc"]
    script = 'id -u; mount --bind ../in /mnt; cat /mnt/sub/weights; umount -l "$0" 2>&-; ls "$0"'
    assert daemon.run(*container, "sh", "-c", script, daemon.cache) == (["0", "a", "staging"], "0")
