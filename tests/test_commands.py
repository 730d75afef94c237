"""The commands, run as a user runs them, against real mounts."""

import fcntl
import json
import os
import pty
import random
import re
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from modelfs import cli, mounts
from modelfs.control import client
from modelfs.control.messages import GetStatus, ListRecipes, Prefetch, Remove, Status
from modelfs.errors import BadInput, NoDaemon
from tests.support.faults import Stall
from tests.support.readers import eventually

MB = 10**6
MODELFS = [sys.executable, "-m", "modelfs"]
REPO = "acme/tiny-1.5"


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


FILES = {
    "config.json": b"{}",
    "model.safetensors": content(2 * MB),
    "pytorch_model.bin": content(2 * MB, 1),
    "training_args.bin": b"args",
}
QUANTISED = {"m-Q4_0.gguf": content(MB, 2), "m-Q8_0.gguf": content(2 * MB, 3)}


@pytest.fixture
def commit(hub):
    return hub.commit(REPO, FILES)


@pytest.fixture
def fs(commit, mount):
    return mount()


def run(*args, env=None, command=MODELFS, **options):
    kept = {name: value for name, value in os.environ.items() if name != "MODELFS_MOUNT"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*command, *args], env=kept | (env or {}), text=True, **options)


class Terminal:
    def __init__(self, screen, process):
        self.screen, self.process, self.shown = screen, process, b""

    def expect(self, pattern):
        deadline = time.monotonic() + 30
        while not re.search(pattern, text := self.shown.decode(errors="replace")):
            assert time.monotonic() < deadline, text
            if select.select([self.screen], [], [], 0.1)[0]:
                with suppress(OSError):
                    self.shown += os.read(self.screen, 65536)

    def type(self, text):
        os.write(self.screen, text.encode())


@contextmanager
def terminal(fs, *args):
    screen, line = pty.openpty()
    fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = fs.environment() | {"MODELFS_MOUNT": str(fs.path), "TERM": "xterm", "PYTHONUTF8": "1"}
    command = ["setsid", "--ctty", "env", "--default-signal=INT", *MODELFS, *args]
    with subprocess.Popen(command, env=env, stdin=line, stdout=line, stderr=line) as process:
        os.close(line)
        try:
            yield Terminal(screen, process)
        finally:
            process.kill()
            os.close(screen)


def test_version():
    assert run("--version").stdout == f"modelfs {version('modelfs')}\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["prefech", "o/n"], "prefech"),
        (["prefetch"], "TARGET"),
        (["why", "o/\x1b[2J\nn"], r"\x1b[2J\nn"),
        (["rm", "ftp://host/file"], "ftp"),
        (["mount", "unused", "--limit", "lots"], "--limit: 'lots' is not a size"),
        (["mount", ""], "empty"),
        (["engine", "add", "mine", "o/n", "-o", "batch"], "write -o key=value"),
        (["engine", "biuld", "o/n"], "biuld"),
    ],
)
def test_bad_input_is_one_line(args, words):
    done = run(*args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_a_missing_pyfuse3_stops_only_mount(fs, tmp_path):
    hidden = "import sys; sys.modules['pyfuse3'] = None; from modelfs.cli import main; main()"
    without = [sys.executable, "-c", hidden]
    done = run("mount", tmp_path / "unused", command=without)
    assert done.returncode == 1 and "apt install fuse3" in done.stderr
    assert run("ls", command=without, env={"MODELFS_MOUNT": str(fs.path)}).returncode == 0


def test_status_imports_nothing_heavy(fs):
    done = run("status", env={"MODELFS_MOUNT": str(fs.path), "PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert done.returncode == 0 and "click" in imported
    assert not imported & {"rich", "trio", "pyfuse3", "huggingface_hub", "urllib3", "sqlite3"}
    assert not imported & {"logging", "subprocess", "tomllib"}


def test_every_command_in_the_table_loads():
    table = run("--help").stdout.partition("Commands:")[2]
    assert re.findall(r"^  ([a-z]+) ", table, re.MULTILINE) == sorted(cli.COMMANDS)


@pytest.mark.parametrize("group", [(), ("engine",), ("cluster",)])
def test_a_group_alone_prints_its_help(group):
    done = run(*group)
    assert (done.returncode, done.stdout, done.stderr) == (0, run(*group, "--help").stdout, "")
    assert not re.search(r"\w\.\.\.$", done.stdout, re.MULTILINE), "a summary is cut short"


def test_status_says_which_read_path_and_why(mount):
    fs = mount(passthrough=False, limit="300MB")
    status = fs.json("status")
    assert (status["read_path"], status["limit"], status["pid"]) == ("served", 300 * MB, fs.pid)
    assert f"served: {status['read_path_reason']}" in fs.cli("status").stdout


def test_prefetch_takes_one_format_and_needs_no_hub_afterwards(fs, hub, commit):
    planned = fs.cli("prefetch", REPO, "--dry-run").stdout
    assert "model.safetensors" in planned and "would fetch 2.0 MB" in planned
    assert hub.sent() == 0

    done = fs.cli("prefetch", f"{hub.url}/{REPO}/tree/main")
    assert done.stdout == f"{REPO}@{commit[:12]}: 2 files, 2.0 MB, fetched 2.0 MB\n"
    assert hub.sent() == 2 * MB + 2
    assert "already cached" in fs.cli("prefetch", REPO).stdout
    fs.cli("prefetch", REPO, "--force")
    assert hub.sent("model.safetensors") == 4 * MB
    hub.stop()
    assert (fs.model(REPO) / "model.safetensors").read_bytes() == FILES["model.safetensors"]


@pytest.mark.parametrize(
    "args",
    [[REPO, "--include", "*.bin", "--exclude", "train*"], [f"hf://{REPO}/pytorch_model.bin"]],
)
def test_prefetch_of_chosen_files(fs, hub, args):
    assert [file["path"] for file in fs.json("prefetch", *args)["files"]] == ["pytorch_model.bin"]
    assert hub.sent() == 2 * MB


@pytest.mark.parametrize(
    ("args", "kind", "status"),
    [
        (["acme/missing"], "NoSuchRepo", 3),
        ([f"{REPO}@v9"], "NoSuchRevision", 3),
        ([REPO, "--include", "*.gguf"], "NotFound", 3),
        (["acme/gated"], "Denied", 4),
        (["acme/huge"], "NoSpace", 5),
        ([REPO, "--fast"], "BadInput", 2),
    ],
)
def test_failures_have_exit_codes_and_json(commit, hub, mount, args, kind, status):
    hub.commit("acme/gated", FILES, gated=True)
    hub.commit("acme/huge", {"model.safetensors": bytes(20 * MB)})
    done = mount(limit="16MB").cli("prefetch", *args, "--json", check=False)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"], error["exit_code"]) == (status, kind, status)
    assert error["cause"] in done.stderr.splitlines()[-1]


def test_prefetch_names_the_repos_that_auto_map_takes_code_from(fs, hub):
    auto_map = {"AutoConfig": "lab/code--c.Config", "AutoModel": "own.Model", "Odd": 5}
    tokenizer = {"AutoTokenizer": [None, "lab/tokens--t.Fast"]}
    files = {
        "config.json": json.dumps({"auto_map": auto_map}).encode(),
        "text/tokenizer_config.json": json.dumps({"auto_map": tokenizer}).encode(),
        "generation_config.json": b'{"auto_map": broken',
    }
    hub.commit("acme/custom", files)
    warnings = fs.cli("prefetch", "acme/custom").stderr
    assert re.findall(r"warning: .* takes code from (\S+),", warnings) == ["lab/code", "lab/tokens"]
    assert fs.json("pin", "acme/custom", "--dry-run")["code_repos"] == ["lab/code", "lab/tokens"]
    assert "warning" not in fs.cli("prefetch", REPO).stderr


@pytest.fixture
def slow(hub, mount):
    hub.commit("acme/slow", {"model.safetensors": content(48 * MB)})
    hub.shape(total=16 * MB)
    return mount(config="connections = 2")


def test_progress_off_a_terminal_is_plain_lines(slow):
    lines = slow.cli("prefetch", "acme/slow").stderr.splitlines()
    assert lines and all(re.fullmatch(r"\d+%  [\w .]+ of 48.0 MB[\w ./]*", line) for line in lines)


def test_progress_on_a_terminal_is_a_bar(slow):
    with terminal(slow, "prefetch", "acme/slow") as user:
        user.expect(r"━.*\d+%.* of 48.0 MB .*B/s  ETA \d+ s")
        user.expect("fetched 48.0 MB")
        assert user.process.wait(30) == 0


def test_ctrl_c_ends_prefetch_cleanly(fs, hub):
    stall = hub.fault("content", Stall(), path="model.safetensors")
    with terminal(fs, "prefetch", REPO) as user:
        user.expect("of 2.0 MB")
        user.type("\x03")
        user.expect(r"\x1b\[\?25h")  # the cursor is shown again
        assert user.process.wait(30) == -signal.SIGINT
        assert b"Traceback" not in user.shown
    stall.clear()
    assert fs.cli("prefetch", REPO).returncode == 0


def test_a_closed_pipe_ends_a_command_quietly(fs):
    reader, writer = os.pipe()
    os.close(reader)
    done = run("ls", env={"MODELFS_MOUNT": str(fs.path)}, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_quantisations_are_asked_for_on_a_terminal(fs, hub):
    hub.commit("acme/gguf", QUANTISED)
    with terminal(fs, "pin", "acme/gguf") as user:
        user.expect(r"2\)  Q8_0 +2.0 MB\s+Which one")
        user.type("7\n")
        user.expect(r"7\s+Which one")
        user.type("q8_0\n")
        user.expect("1 file, 2.0 MB, fetched 2.0 MB, pinned")
        assert user.process.wait(30) == 0
    assert hub.sent("m-Q4_0.gguf") == 0


def test_quantisations_are_listed_off_a_terminal(fs, hub):
    hub.commit("acme/gguf", QUANTISED)
    done = fs.cli("prefetch", "acme/gguf", check=False)
    assert (done.returncode, done.stdout, hub.sent()) == (2, "", 0)
    options = fs.json("prefetch", "acme/gguf", check=False)["options"]
    assert [option["name"] for option in options] == ["Q4_0", "Q8_0"]
    fs.cli("prefetch", "acme/gguf", *shlex.split(re.search("--include.*", done.stderr)[0]))
    assert hub.sent() == hub.sent("m-Q4_0.gguf") == MB


def test_rm_keeps_what_is_pinned_or_open_and_says_so(fs):
    fs.cli("pin", REPO)
    assert "pinned" in fs.cli("ls").stdout
    done = fs.cli("rm", REPO, check=False)
    assert done.returncode == 8 and "pinned" in done.stderr

    assert fs.cli("unpin", REPO).stdout.startswith(f"unpinned {REPO}@")
    assert fs.cli("unpin", REPO).stdout == "nothing was pinned\n"
    with (fs.model(REPO) / "model.safetensors").open("rb"):
        done = fs.cli("rm", REPO, check=False)
        assert done.returncode == 8 and f"pid {os.getpid()}" in done.stderr

    before = fs.disk_usage()
    assert fs.json("rm", REPO)["freed"] >= 2 * MB
    assert fs.disk_usage() < before - MB


def test_ls_shows_private_models(hub, mount):
    hub.granted.add("hf_granted")
    commit = hub.commit("acme/secret", FILES, private=True)
    fs = mount(env={"HF_TOKEN": "hf_granted"})
    assert fs.json("ls") == []
    fs.cli("prefetch", "acme/secret")
    row = rf"acme/secret +{commit[:12]} +main +2.0 MB +4.0 MB +\d+ s ago +private"
    assert re.fullmatch(row, fs.cli("ls").stdout.splitlines()[1])


def test_refresh_moves_a_branch_whose_newer_commit_waits(commit, hub, mount):
    fs = mount(config='branch_ttl = "0s"')
    fs.cli("pin", REPO)
    newer = hub.commit(REPO, {"config.json": b"newer"})
    deadline = time.monotonic() + 30
    while f"newer commit {newer[:12]} waits on main" not in fs.cli("ls").stdout:
        assert (fs.model(REPO) / "config.json").read_bytes() == b"{}"
        assert time.monotonic() < deadline

    said = fs.cli("refresh", REPO).stdout
    assert f"moved from {commit[:12]} to {newer[:12]}" in said and "the pin stays" in said
    assert (fs.model(REPO) / "config.json").read_bytes() == b"newer"
    assert "up to date" in fs.cli("refresh", REPO).stdout


def test_why_exits_as_the_path_fares(fs):
    verdict, aside = fs.cli("why", fs.model(REPO) / "config.json").stdout.splitlines()
    assert ": ok: " in verdict and aside.startswith("  (only a write would fail")
    done = fs.cli("why", fs.model(REPO) / "vocab.txt", check=False)
    assert done.returncode == 3 and ": ENOENT: " in done.stdout
    assert fs.json("why", "acme/missing", check=False)["errno"] == "ENOENT"


@pytest.mark.parametrize("rev", ["main", "refs/pr/4", "feature/x", "fix#1", "a%20b", "v1.0"])
def test_path_leads_to_the_revision(fs, hub, rev):
    commit = hub.commit(REPO, {"config.json": rev.encode()}, branch=rev)
    target = f"{REPO.upper()}@{rev.replace('%', '%25')}"
    plain = Path(fs.cli("path", target).stdout.removesuffix("\n"))
    named = Path(fs.json("path", target, "--named")["path"])
    assert plain.parent == fs.path / "models" / REPO
    assert named == fs.path / f"models/acme/tiny-1%2E5@{commit}"
    assert (plain / "config.json").read_text() == (named / "config.json").read_text() == rev


def test_a_path_names_its_own_daemon(fs, mount, tmp_path):
    other = mount()
    done = run("ls")
    assert done.returncode == 2 and str(other.path) in done.stderr
    assert "MODELFS_MOUNT" in done.stderr

    link = tmp_path / "models-link"
    link.symlink_to(fs.path / "models")
    file = f"{fs.model(REPO)}/config.json\n"
    assert run("path", link / REPO / "main/config.json").stdout == file
    assert run("path", "./config.json", cwd=fs.model(REPO)).stdout == file
    assert run("path", f"hf://{REPO}/config.json", env={"MODELFS_MOUNT": str(link)}).stdout == file
    assert other.cli("rm", fs.model(REPO), check=False).returncode == 2


def test_a_dead_or_missing_daemon(fs):
    fs.kill()
    done = fs.cli("status", check=False)
    assert done.returncode == 9 and "not running" in done.stderr
    assert done.stderr.count("\n") == 1 and "systemctl start modelfs" in done.stderr
    fs.abort()
    done = fs.cli("status", check=False)
    assert done.returncode == 9 and "not a modelfs mount" in done.stderr
    assert done.stderr.count("\n") == 1 and "systemctl start modelfs" in done.stderr


COPY = r"""
[recipes.copy]
command = ["sh", "-c", '''
    printf '\033[1mcopying\033[0m\r%s \033]0;title\a\n' "$2"
    sleep "$3"
    cp "$0/config.json" "$1" && echo copied
''', "{model}", "{out}", "{note}", "{pause}"]
version = ["echo", "1.0"]
options = { note = "none", pause = 0 }
"""


@pytest.fixture
def engines(commit, mount):
    return mount(config=COPY)


def test_an_engine_from_add_to_forget(engines, hub, commit):
    fs = engines
    added = fs.json("engine", "add", "copy", REPO, "-o", "note=a=b")
    path, short = fs.path / "engines" / added["hash"], added["hash"][:12]
    assert (added["path"], added["options"]["note"]) == (str(path), "a=b")
    assert fs.cli("engine", "add", "copy", fs.model(REPO), "-onote=a=b").stdout == f"{path}\n"
    assert fs.cli("path", f"engines/{short}/config.json").stdout == f"{path}/config.json\n"
    assert fs.cli("prefetch", short, "--dry-run").stdout == f"engines/{path.name}: would build\n"
    assert (fs.json("engine", "ls"), hub.sent()) == ([added], 0)

    assert fs.cli("engine", "build", short).stdout == f"{path}\n"
    assert fs.cli("pin", path).stdout.endswith(" B, already cached, pinned\n")
    row = (
        rf"{short} +copy +{REPO}@{commit[:12]} +\d+ B +\d+ s +\d+ s ago +built, pinned +note=a=b .*"
    )
    assert re.fullmatch(row, fs.cli("engine", "ls").stdout.splitlines()[1])
    done = fs.cli("engine", "forget", short, check=False)
    assert done.returncode == 8 and "pinned" in done.stderr

    assert fs.cli("unpin", short).stdout == f"unpinned engines/{path.name}\n"
    assert fs.cli("rm", short).stdout.startswith(f"removed engines/{path.name}\n")
    assert fs.cli("prefetch", short).stdout.endswith(" B, built\n")
    assert fs.cli("engine", "forget", short).stdout.startswith(f"forgot engines/{path.name}\n")
    assert fs.json("engine", "ls") == []
    assert fs.cli("engine", "build", short, check=False).returncode == 3


def test_a_log_is_followed_until_the_build_ends_and_cannot_drive_the_terminal(engines):
    path = engines.json("engine", "add", "copy", REPO, "-o", "pause=3")["path"]
    with terminal(engines, "engine", "build", path) as user:
        eventually(lambda: "copying" in engines.cli("engine", "log", path).stdout)
        followed = engines.cli("engine", "log", "-f", path).stdout
        assert followed == "copying\nnone \\x1b]0;title\\x07\ncopied\n"
        user.expect(path[-20:])
    log = engines.json("engine", "log", "-f", path)
    assert log["text"].endswith("title\a\ncopied\n") and not log["active"]


def listed(point, device="0:50", source="socket", owner=0):
    return mounts.MountInfo(Path(point), "/", device, mounts.FS_TYPE, source, (f"user_id={owner}",))


def test_the_only_daemon_is_found_however_often_it_is_mounted(monkeypatch):
    table = []
    monkeypatch.delenv("MODELFS_MOUNT", raising=False)
    monkeypatch.setattr(mounts, "all_mounts", lambda: table)
    with pytest.raises(NoDaemon, match="modelfs mount"):
        client.find()
    table += [listed("/first"), listed("/again")]
    assert client.find().folder() == Path("/first")
    table.append(listed("/other", device="0:51"))
    with pytest.raises(BadInput, match="/first, /other"):
        client.find()


@pytest.mark.parametrize(("other_user", "words"), [(False, "was silent"), (True, "held by user")])
def test_a_silent_or_foreign_socket_is_given_up(other_user, words, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_TIMEOUT", 0.1)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("")
        server.listen()
        name = server.getsockname()[1:].decode()
        daemon = client.Client(listed("/mnt", source=name, owner=os.geteuid() + other_user))
        with pytest.raises(NoDaemon, match=words):
            daemon.call(GetStatus(), Status)


@pytest.mark.parametrize(
    ("request_", "deaths", "sent", "words"),
    [
        (ListRecipes(), 3, 4, None),
        (Prefetch(("models", "gpt2"), pin=True), 1, 2, None),
        (ListRecipes(), 99, 1 + client.RESENDS, "stopped before it answered"),
        (Remove(("models", "gpt2")), 1, 1, "may have done the work"),
        (Prefetch(("models", "gpt2"), force=True), 1, 1, "may have done the work"),
    ],
)
def test_what_is_safe_to_repeat_is_sent_again_after_a_restart(request_, deaths, sent, words):
    received = []

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    # A daemon dies with the request unread, or in the middle of its answer.
                    unread = len(received) % 2 == 0 and len(received) < deaths
                    received.append(connection.recv(4096, socket.MSG_PEEK if unread else 0))
                    answer = b'{"type":"Done","result":["answer"]}\n'
                    connection.sendall(answer if len(received) > deaths else answer[:20])

    with socket.socket(socket.AF_UNIX) as server:
        server.bind("")
        server.listen()
        threading.Thread(target=serve, daemon=True).start()
        name = server.getsockname()[1:].decode()
        daemon = client.Client(listed("/mnt", source=name, owner=os.geteuid()))
        if words:
            with pytest.raises(NoDaemon, match=words):
                daemon.call(request_, list[str])
        else:
            assert daemon.call(request_, list[str]) == ["answer"]
        server.shutdown(socket.SHUT_RDWR)
    assert received == received[:1] * sent
