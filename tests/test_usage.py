"""Usage events and the report, through real mounts."""

import errno
import fcntl
import grp
import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import click
import pytest

from modelfs import cli, mounts
from modelfs.telemetry import events, files
from tests.support.hub import Hang
from tests.support.readers import (
    MIB,
    NOBODY,
    absent,
    content,
    eventually,
    python,
    run,
    settled,
    shards,
)
from tests.support.recipes import UPPER, add, recipe
from tests.support.telemetry import Metrics, cli_as, kept, load, printed

SIZE = 6 * MIB
WEIGHTS = "model.safetensors"
TOKEN = "hf_granted"
GROUP = grp.getgrnam("users")

SENDER = """
import os, socket, sys
address, uid, times, line = sys.argv[1:]
os.setgroups([]); os.setgid(int(uid)); os.setuid(int(uid))
for _ in range(int(times)):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\\0" + address)
        connection.sendall(line.encode() + b"\\n")
        connection.makefile().read()
"""


@pytest.fixture(autouse=True)
def repos(hub):
    for name in ("one", "two", "hush"):
        weights = {"config.json": name.encode(), WEIGHTS: content(SIZE, name)}
        hub.commit(f"acme/{name}", weights, private=name == "hush")
    hub.commit("acme/tiny", {"config.json": b"tiny"})
    hub.granted.add(TOKEN)


def rows(fs):
    return {(row["model"], row["recipe"]): row for row in fs.json("usage")["models"]}


def pick(event, *names):
    return tuple(event[name] for name in names)


def send(fs, uid=0, times=1, **fields):
    ran = {"type": "CommandRan", "name": "ls", "seconds": 1, "error": None, "exit_code": 0}
    [address] = [found.source for found in mounts.modelfs_mounts() if found.point == fs.path]
    with python(SENDER, address, uid, times, json.dumps(ran | fields)) as sender:
        assert sender.wait() == 0


def test_each_kind_of_event_reaches_the_journal_and_the_log(mount):
    fs = mount(config=recipe("upper") + recipe("broken", "exit 3"))
    fs.cli("prefetch", "acme/one")
    fs.cli("path", "acme/missing", check=False)
    fs.cli("why", "acme/one/main/missing", check=False)
    fs.cli("ls", "--wrong", check=False)
    fs.cli("hf_pasted_by_mistake", check=False)
    fs.cli("engine", "build", add(fs, "upper", "acme/one"))
    fs.cli("engine", "build", add(fs, "broken", "acme/one"), check=False)
    eventually(lambda: len(kept(fs, "commands")) == 9 and printed(fs, "fetch"))
    fs.stop()

    assert [pick(event, "name", "error", "exit_code") for event in printed(fs, "command")] == [
        ("prefetch", None, 0),
        ("path", "NoSuchRepo", 3),
        ("why", "NotFound", 3),
        ("ls", "BadInput", 2),
        ("other", "BadInput", 2),
        ("engine add", None, 0),
        ("engine build", None, 0),
        ("engine add", None, 0),
        ("engine build", "ModelfsError", 1),
    ]
    [start], [fetch] = printed(fs, "start"), printed(fs, "fetch")
    assert start["gpu"] is os.path.exists("/dev/nvidiactl")
    assert pick(fetch, "model", "format", "files", "size") == (
        "acme/one",
        "safetensors",
        2,
        SIZE + 3,
    )
    built, failed = printed(fs, "build")
    assert pick(built, "model", "format", "error") == ("acme/one", "upper", None) and built["size"]
    assert pick(failed, "format", "size", "error") == ("broken", 0, "ModelfsError")
    assert all(event["seconds"] > 0 for event in printed(fs) if event != start)
    assert {event["version"] for event in printed(fs)} == {version("modelfs")}
    assert kept(fs, "commands") == printed(fs, "command")
    assert kept(fs, "events") == [event for event in printed(fs) if event["event"] != "command"]


def test_an_interrupted_command_says_so(mount, hub):
    fs = mount()
    hub.fault("content", Hang())
    command = [sys.executable, "-m", "modelfs", "prefetch", "acme/one"]
    with subprocess.Popen(command, env=fs.environment() | {"MODELFS_MOUNT": str(fs.path)}) as child:
        eventually(lambda: hub.count("resolve"))
        child.send_signal(signal.SIGINT)
    eventually(lambda: printed(fs, "command"))
    assert pick(printed(fs, "command")[0], "error", "exit_code") == ("Interrupted", 130)


def test_every_command_has_a_name_in_the_events():
    context = click.Context(cli.modelfs)
    names = set(cli.modelfs.list_commands(context)) - {"mount"}
    engine = cli.modelfs.get_command(context, "engine")
    assert names | {f"engine {name}" for name in engine.list_commands(context)} <= events.COMMANDS


def test_savings_rest_on_measured_times_and_outlast_a_restart(mount, hub):
    parts = shards(3, SIZE)
    hub.commit("acme/sharded", parts)
    hub.shape(total=30e6)
    fs = mount(config=recipe("slow", f"sleep 0.5; {UPPER}"))
    engine = add(fs, "slow")
    fs.cli("prefetch", "acme/one")
    for times in (1, 2, 3):
        load(fs.model("acme/sharded"), *parts, *parts)
        load(fs.model("acme/one"), "config.json", WEIGHTS)
        load(engine, "engine", "modelfs-manifest.json")
        if times == 1:  # siblings, a prefetch and a build all came for this very load
            assert pick(fs.json("usage")["total"], "loads", "saved_bytes") == (3, 0)
        elif times == 2:
            fs.restart()
    load(fs.model("acme/one"), WEIGHTS)

    found = rows(fs)
    assert next(iter(found)) == ("acme/one", None)
    assert pick(found["acme/one", None], "loads", "saved_bytes") == (4, 3 * SIZE + 6)
    sharded, built = found["acme/sharded", None], found["acme/tiny", "slow"]
    assert pick(sharded, "loads", "fetched_bytes", "saved_bytes") == (3, 3 * SIZE, 6 * SIZE)
    assert sharded["fetch_seconds"] > 0.4 and built["build_seconds"] > 0.5
    assert sharded["saved_seconds"] == pytest.approx(2 * sharded["fetch_seconds"])
    assert built["saved_seconds"] == pytest.approx(2 * built["build_seconds"])
    text = fs.cli("usage").stdout
    assert re.search(r"acme/sharded +3 +18\.9 MB +37\.7 MB", text) and "with 2 starts" in text


def test_ranks_and_reopened_files_are_one_load_and_no_event(mount):
    fs = mount()
    path = fs.model("acme/one") / WEIGHTS
    path.read_bytes()
    for _ in range(2000):
        os.close(os.open(path, os.O_RDONLY))
    for _ in range(4):
        load(path.parent, WEIGHTS)
    assert pick(rows(fs)["acme/one", None], "loads", "saved_bytes") == (1, 0)
    fs.stop()
    assert [event["event"] for event in kept(fs, "events")] == ["start", "fetch"]


def test_what_was_evicted_and_came_back(mount, hub):
    fs = mount(limit="12MiB", config="max_engines = 1\n" + recipe("a") + recipe("b"))
    for name in ("one", "two", "one"):
        load(fs.model(f"acme/{name}"), WEIGHTS)
        settled(fs)
        if name == "two":
            fs.restart()
    for name in "aba":
        fs.cli("engine", "build", add(fs, name))
    found, names = rows(fs), ("evictions", "returns", "returned_bytes")
    assert pick(found["acme/one", None], *names) == (1, 1, SIZE)
    assert pick(found["acme/two", None], *names) == (1, 0, 0)
    assert pick(found["acme/tiny", "a"], "builds", "evictions", "returns") == (2, 1, 1)
    back = fs.cli("usage").stdout.partition("EVICTED AND BACK")[2]
    assert re.search(r"acme/one +1 +1 +6\.3 MB", back) and "acme/two" not in back
    fs.stop()
    assert [e["again"] for e in printed(fs, "fetch") if e["size"] == SIZE] == [0, 0, SIZE]
    assert pick(printed(fs, "evict")[0], "model", "size") == ("acme/one", SIZE)


def test_outsiders_see_no_private_name(mount, hub):
    config = f'group = "{GROUP.gr_name}"\n' + recipe("upper")
    fs = mount(limit="12MiB", env={"HF_TOKEN": TOKEN}, config=config)
    load(fs.model("acme/hush"), WEIGHTS)
    load(add(fs, "upper", "acme/hush"), "engine")
    settled(fs)
    load(fs.model("acme/one"), WEIGHTS)
    load(fs.model("acme/tiny"), "config.json")
    for words in (["usage"], ["usage", "--json"]):
        assert "acme/hush" in cli_as(fs, *words, groups=[GROUP.gr_gid])
        shown = cli_as(fs, *words)
        assert "acme/one" in shown and "hush" not in shown

    hub.repo("acme/tiny").private = True
    fs.cli("refresh", "acme/tiny")
    assert "tiny" not in cli_as(fs, "usage", "--json")
    for repo in ("acme/tiny", "acme/hush"):
        fs.cli("rm", repo)
    report = json.loads(cli_as(fs, "usage", "--json"))
    assert [row["model"] for row in report["models"]] == ["acme/one"] and report["hidden"] == 3
    fs.stop()
    assert {e["event"] for e in printed(fs) if e.get("model", 0) is None} == {
        "fetch",
        "build",
        "evict",
    }
    assert "hush" not in json.dumps([printed(fs), kept(fs, "")])


def test_a_flood_of_commands_displaces_nothing_and_injects_no_text(mount):
    fs = mount(limit="4MiB")
    send(fs, name="pin")
    send(fs, NOBODY, name='ls"}\n{"forged', error="forged", version="forged")
    send(fs, NOBODY, seconds=-1)
    send(fs, NOBODY, exit_code="forged")
    send(fs, NOBODY, times=1000)
    commands = fs.json("usage")["commands"]
    fs.stop()
    assert {name: runs["runs"] for name, runs in commands.items()} == {
        "pin": 1,
        "other": 1,
        "ls": 1000,
    }
    assert 200 <= len(printed(fs, "command")) < 400 and "forged" not in fs.log()
    assert kept(fs, "events")[0]["event"] == "start" and kept(fs, "commands")[0]["name"] == "pin"
    assert int(run("du", "-sB1", fs.cache / "usage").stdout.split()[0]) <= files.share(4 * MIB)


def test_the_budget_leaves_room_for_the_log(mount):
    fs = mount(limit="4GiB", config="min_free = 0")
    disk = os.statvfs(fs.path)
    assert (disk.f_bfree - disk.f_bavail) * disk.f_frsize >= files.share(4096 * MIB) == 8 * MIB


@pytest.mark.parametrize("variable", ["DO_NOT_TRACK", "MODELFS_DO_NOT_TRACK"])
def test_do_not_track_in_the_daemon_or_in_one_command(mount, variable):
    metrics = Metrics()
    fs = mount(env={variable: "On"}, config=metrics.setting)
    fs.env = {}
    load(fs.model("acme/one"), WEIGHTS)
    assert "records nothing" in fs.cli("usage").stdout
    assert pick(fs.json("usage"), "tracking", "models", "commands") == (False, [], {})
    assert metrics("opens_total") == 1
    fs.stop()
    assert not printed(fs) and not (fs.cache / "usage").exists()

    fs.start().cli("ls")
    fs.env = {variable: "TRUE"}
    fs.cli("status")
    assert list(fs.json("usage")["commands"]) == ["ls"]


def test_the_hub_is_told_nothing_and_asked_only_for_the_model(mount, hub):
    fs = mount(env={"AI_AGENT": "some-agent", "HF_HUB_DISABLE_TELEMETRY": "0"})
    fs.cli("prefetch", "acme/one")
    fs.cli("usage")
    fs.stop()
    assert {request.repo for request in hub.requests} == {"acme/one"}
    assert {request.method for request in hub.requests} <= {"GET", "HEAD"}
    agents = " ".join(request.headers["User-Agent"] for request in hub.requests)
    assert set(re.findall(r"([\w-]+)/", agents)) == {"modelfs", "hf_hub", "python"}


def test_a_command_finds_its_own_daemon_among_several_and_needs_none(mount):
    other, fs = mount(), mount()
    command = [sys.executable, "-m", "modelfs", "path", fs.model("acme/one")]
    subprocess.run(command, env=fs.environment(), check=True)
    assert (list(fs.json("usage")["commands"]), other.json("usage")["commands"]) == (["path"], {})
    fs.kill()
    done = fs.cli("usage", check=False)
    assert done.returncode == 9 and len(done.stderr.splitlines()) == 1


def test_a_damaged_log_begins_again(mount):
    fs = mount()
    fs.stop()
    (fs.cache / "usage/totals.json").write_bytes(b'{"starts": "\xff')
    (fs.cache / "usage/events.jsonl").write_bytes(b'{"time":"20')
    load(fs.start().model("acme/one"), WEIGHTS)
    assert rows(fs)["acme/one", None]["loads"] == 1 and "it is damaged" in fs.log()
    fs.stop()
    lines = (fs.cache / "usage/events.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines[1:]] == ["start", "fetch"]


def test_a_full_disk_stops_no_read_or_command_and_loses_no_total(mount):
    fs = mount(start=False)
    fs.start().stop()
    folder = fs.cache / "usage"
    assert run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder).returncode == 0
    try:
        (folder / "filler").write_bytes(bytes(64 * 1024))
        load(fs.start().model("acme/one"), WEIGHTS)
        eventually(lambda: os.strerror(errno.ENOSPC) in fs.log())
        assert rows(fs)["acme/one", None]["loads"] == 1
        (folder / "filler").unlink()
        assert rows(fs.restart())["acme/one", None]["loads"] == 1
        assert fs.log().count("cannot write the usage log") == 1
    finally:
        fs.stop()
        run("umount", "-l", folder)


def test_a_stderr_that_nobody_reads_stops_nothing(mount, public_tmp):
    os.mkfifo(fifo := public_tmp / "stderr")
    metrics = Metrics()
    with open(os.open(fifo, os.O_RDWR), "rb", buffering=0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        fs = mount(command_prefix=["sh", "-c", 'exec "$@" 2>"$0"', fifo], config=metrics.setting)
        for number in range(4300):
            assert absent(fs.model("acme/one") / f"missing-{number}")
        load(fs.model("acme/one"), WEIGHTS)
        assert rows(fs)["acme/one", None]["loads"] == 1
        assert metrics("telemetry_lost_total", at="stderr") > 0
        assert fs.stop() == 0
        assert b'"event":"start"' in pipe.read(4096)


def test_with_stderr_closed_no_line_lands_in_the_file_that_took_its_number(mount):
    fs = mount(command_prefix=["sh", "-c", 'exec "$@" 2>&-', "sh"])
    load(fs.model("acme/one"), WEIGHTS)
    assert fs.stop() == 0
    assert run("grep", "-rlE", 'INFO|"event"', fs.cache).stdout.split() == [
        bytes(fs.cache / "usage/events.jsonl")
    ]
