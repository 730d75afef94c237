"""`modelfs top`, in a real terminal."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from modelfs.cli.top_view import View
from modelfs.control import messages
from tests.support.daemons import python_as
from tests.support.hub import Stall
from tests.support.readers import content, eventually
from tests.support.recipes import add, recipe
from tests.support.tmux import pane

MB = 10**6
MODELFS = [sys.executable, "-m", "modelfs"]
SLOW = recipe("slow", r"printf 'step \033]0;x\a[bold] 1\n'; sleep 60")


def environment(fs):
    return fs.environment() | {"MODELFS_MOUNT": str(fs.path), "PS1": "ready> ", "HISTFILE": ""}


@pytest.fixture
def busy(hub, mount):
    """Makes a host with a transfer, a build, an open file, a pin and two idle models."""
    with ExitStack() as stack:

        def make(private=False):
            hub.granted.add("hf_granted")
            for name in ("old", "new", "pinned", "open", "source"):
                files = {"config.json": name.encode(), "model.safetensors": content(MB, name)}
                hub.commit(f"acme/{name}", files, private=private)
            hub.commit("acme/coming", {"model.safetensors": bytes(200 * MB)}, private=private)
            config = f'bandwidth = "4MB/s"\npins = ["acme/pinned", "acme/absent"]\n{SLOW}'
            fs = mount(config=config, limit="400MB", env={"HF_TOKEN": "hf_granted"})
            for name in ("old", "new"):
                (fs.model(f"acme/{name}") / "model.safetensors").read_bytes()
            stack.enter_context((fs.model("acme/open") / "model.safetensors").open("rb"))
            engine = add(fs, "slow", "acme/source")
            for words in (["engine", "build", engine], ["prefetch", "acme/coming"]):
                job = stack.enter_context(subprocess.Popen([*MODELFS, *words], env=environment(fs)))
                stack.callback(job.kill)
            eventually(lambda: any(build["last_line"] for build in fs.json("top")["builds"]))
            return fs

        yield make


def test_it_shows_everything_at_80_by_24_and_follows_a_resize(busy):
    fs = busy()
    everything = [
        r"^cache .* of 400.0 MB used, 2\d\d.\d MB reserved$",
        r"^config +1 pin failing; acme/absent: the Hub has no such repo",
        r"^acme/coming/model.safetensors .* \d+%  200.0 MB +[\d.]+ .B/s +\d+ (s|min) +1$",
        r"^slow of acme/source \(\w{12}\) +\d+ s  step \\x1b\]0;x\\x07\[bold\] 1$",
        rf"^acme/open@\w{{7}} +\S+ \(pid {os.getpid()}\) +1 +1.0 MB$",
        r"^acme/pinned@\w{7} +a pin +2 +1.0 MB$",
        r"^EVICTED NEXT.*\nacme/old@.* s ago +1.0 MB\nacme/new@",
    ]
    with pane(environment(fs), *MODELFS, "top") as top:
        top.expect(r"\Amodelfs .{65}q quits$", *everything)
        top.resize(140, 40)
        top.expect(r"\Amodelfs .{125}q quits$", *everything)
        top.resize(50, 12)
        top.expect(r"\Amodelfs .{35}q quits$", "^EVICTED NEXT.*\nacme/old@")

    plain = fs.cli("top").stdout
    assert "\x1b" not in plain and "q quits" not in plain
    assert all(re.search(pattern, plain, re.MULTILINE) for pattern in everything), plain


def test_outsiders_see_no_private_name(busy, public_tmp):
    fs = busy(private=True)
    command = [*python_as("user", public_tmp), "-m", "modelfs", "top", "--json"]
    seen = subprocess.run(command, env=environment(fs), capture_output=True, text=True).stdout
    assert "acme" not in seen and "step" not in seen and f"pid {os.getpid()}" not in seen
    activity = json.loads(seen)
    assert activity["builds"] and activity["holders"] and len(activity["next_out"]) == 2


def test_what_it_lists_next_is_what_goes(hub, mount):
    fs = mount(limit="16MB")
    for name in "abcd":
        hub.commit(f"acme/{name}", {"model.safetensors": content(4 * MB, name)})
    for name in "bac":
        fs.cli("prefetch", f"acme/{name}")
    before = [idle["name"][:6] for idle in fs.json("top")["next_out"]]
    fs.cli("prefetch", "acme/d")
    after = [idle["name"][:6] for idle in fs.json("top")["next_out"]]
    assert (before, after) == (["acme/b", "acme/a", "acme/c"], ["acme/a", "acme/c", "acme/d"])


def test_every_way_out_leaves_the_terminal_sound(mount):
    fs = mount()
    with pane(environment(fs), "bash", "--norc") as shell:
        shell.type("before=$(stty -g)", "Enter")
        for start, key, status in [
            (shlex.join([*MODELFS, "top"]), "q", 0),
            (shlex.join([*MODELFS, "top"]), "C-z", 148),
            ("fg", "C-c", 130),
        ]:
            shell.type(f"clear; {start}", "Enter")
            shell.expect("nothing is being fetched")
            shell.type("", key)
            shell.expect("^ready>")
            shell.type('echo "status $? $([[ $(stty -g) == "$before" ]] && echo sound)"', "Enter")
            shell.expect(f"^status {status} sound")
            assert shell.tmux("display", "-p", "#{alternate_on} #{cursor_flag}") == "0 1\n"


def test_it_says_when_the_daemon_is_gone_and_goes_on_with_the_next(hub, mount):
    hub.commit("acme/tiny", {"model.safetensors": content(6 * MB)})
    fs = mount(config='pins = ["acme/tiny"]\nstall_timeout = "1s"', start=False)
    stall = hub.fault("content", Stall())
    with fs.start(), pane(environment(fs), *MODELFS, "top") as top:
        top.expect("a pin in the config", r"^acme/tiny/model.safetensors .*\n  \w")
        fs.stop()
        top.expect("^stale +the daemon of")
        stall.clear()
        fs.start()
        assert "stale" not in top.expect(r"^acme/tiny@\w+ +a pin +1")


names = st.text(st.sampled_from("ab/ 模\x1b\n"), max_size=120)
sizes = st.integers(0, 10**13)


@given(
    st.lists(st.builds(messages.Transfer, names, sizes, st.just(0), sizes, st.none() | names)),
    st.lists(st.builds(messages.Holder, names, names, sizes, sizes)),
    st.lists(st.builds(messages.Build, names, names, st.just(5), names)),
    st.integers(1, 200),
    st.integers(1, 60),
)
def test_the_view_fits_any_terminal(transfers, holders, builds, width, height):
    status = messages.Status("1", 1, "/m", "/c", "hub", False, "served", "", *[0] * 7, transfers)
    view = View(messages.Activity(status, builds, holders, []))
    console = Console(width=width, file=io.StringIO())
    console.print(view.render(width, height))
    shown = console.file.getvalue()
    assert shown.count("\n") <= height and "\x1b" not in shown
    assert width < 40 or height < 12 or "EVICTED NEXT" in shown
