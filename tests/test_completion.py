"""Tab, in real shells."""

import re
import shlex
import sys

import pytest

from tests.support.recipes import add, recipe
from tests.support.tmux import pane

SHELLS = {
    "bash": (["bash", "--norc"], 'PS1="> "; eval "$(modelfs completion bash)"'),
    "zsh": (
        ["zsh", "-f"],
        'PS1="> "; autoload compinit; compinit -Du; . <(modelfs completion zsh)',
    ),
    "fish": (
        ["fish", "--no-config", "--private"],
        "function fish_prompt; printf '> '; end; set fish_autosuggestion_enabled 0; "
        "modelfs completion fish | source",
    ),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_and_what_the_host_knows_complete(shell, hub, mount, tmp_path):
    for branch in ("main", "refs/pr/4", "x;$(id)"):
        hub.commit("acme/Tiny", {"config.json": b"{}"}, branch=branch)
    hub.commit("acme/Tinier", {"config.json": b"{}"})  # the host has never heard of it
    fs = mount(config=recipe("upper"))
    for branch in ("refs/pr/4", "x;$(id)"):
        assert (fs.model("acme/Tiny", branch) / "config.json").exists()
    engine = add(fs, "upper", "acme/Tiny").name
    hub.reset_counts()

    program = tmp_path / "modelfs"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m modelfs "$@"\n')
    program.chmod(0o755)
    env = fs.environment() | {"MODELFS_MOUNT": str(fs.path), "HOME": str(tmp_path)}
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)  # or fish makes it
    command, setup = SHELLS[shell]
    with pane(env, *command, size=(200, 24)) as user:
        user.type(f"{setup}; cd; echo set''up", "Enter")
        user.expect("^setup")
        for typed, completed in [
            ("pref", "prefetch"),
            ("prefetch --dr", "prefetch --dry-run"),
            ("rm acm", "rm acme/Tiny"),
            ("why ACME/t", "why ACME/tiny"),
            ("pin --force acme/Tiny@r", "pin --force acme/Tiny@refs/pr/4"),
            ("path acme/Tiny@x", "path acme/Tiny@x%3B%24%28id%29"),
            ("engine add u", "engine add upper"),
            ("engine add upper ", "engine add upper acme/Tiny"),
            ("engine log ", f"engine log {engine[:12]}"),
            ("why ./mod", "why ./modelfs"),
        ]:
            user.type(f"modelfs {typed}", "Tab")
            line = re.escape(completed).replace("%", r"\\?%")  # fish escapes it
            user.expect(f"^> modelfs {line} *$")
            user.type("", "C-u")
    assert hub.count() == 0


def test_a_key_that_a_shell_would_run_is_not_offered(mount, public_tmp):
    (bucket := public_tmp / "store/bucket").mkdir(parents=True)
    for key in ("plain", "x;$(id)", "y\nplain,z"):
        (bucket / key).write_bytes(b"data")
    fs = mount(config=f'[stores.nfs]\nkind = "local"\npath = "{bucket.parent}"')
    fs.cli("prefetch", "stores/nfs/bucket")
    fs.env = {"COMP_WORDS": "modelfs rm s", "COMP_PIECE": "s", "_MODELFS_COMPLETE": "bash_complete"}
    assert fs.cli().stdout == "plain,stores/nfs/bucket/plain\n"


def test_with_no_daemon_tab_is_silent(mount):
    words = {"COMP_WORDS": "modelfs rm a", "COMP_PIECE": "a", "_MODELFS_COMPLETE": "bash_complete"}
    done = mount(start=False, env=words).cli()
    assert (done.stdout.strip(), done.stderr) == ("", "")
