"""New settings for a running daemon."""

import errno
import sys

import pytest

from modelfs.cli import reload
from modelfs.errors import BadInput
from tests.support.readers import MIB, absent, content, fails
from tests.support.recipes import add, recipe, states

# A flag would beat the file.
NO_CACHE_FLAG = """
import os, sys
at = sys.argv.index("--cache-dir")
os.execv(sys.executable, sys.argv[1:at] + sys.argv[at + 2 :])
"""


@pytest.fixture(autouse=True)
def commit(hub):
    for name in ("one", "two", "tiny"):
        hub.commit(f"acme/{name}", {"config.json": b"abc", "model.bin": content(12 * MIB, name)})


def cached(fs):
    return {model["repo"] for model in fs.json("ls") if model["cached"]}


def test_a_new_limit_applies_at_once_and_spares_what_is_open(mount):
    fs = mount(config='limit = "40MiB"')
    for name in ("one", "two"):
        fs.cli("prefetch", f"acme/{name}")
    with (fs.model("acme/one") / "model.bin").open("rb"):
        assert fs.reload('limit = "20MiB"').stdout == "changed: limit\n"
        assert cached(fs) == {"acme/one"} and fs.disk_usage() <= 20 * MIB
        with fails(errno.ENOSPC):
            (fs.model("acme/two") / "model.bin").open("rb")
        fs.reload('limit = "40MiB"')
        assert (fs.model("acme/two") / "model.bin").read_bytes() == content(12 * MIB, "two")


def test_recipes_come_change_and_go(mount):
    fs = mount(config="")
    link = fs.path / "engines/by-name/mine/acme/tiny/main/engine"
    assert absent(link)
    mine = recipe("mine", options={"size": "s"}, choices={"size": ["s", "m"]})
    fs.reload(mine)
    assert link.read_text() == "ABC"
    assert fs.reload(mine).stdout == "changed: nothing\n"
    fs.reload(recipe("mine", 'echo new > "$2/engine"'))
    engine = add(fs, "mine")
    assert (engine / "engine").read_text() == "new\n"
    fs.reload("")
    assert fs.cli("engine", "add", "mine", "acme/tiny", check=False).returncode
    assert (engine / "engine").read_text() == "new\n"


@pytest.mark.parametrize("bad", ["limit = 30MiB", 'limit = "30MiB"\nlimt = 1', "[recipes.x]"])
def test_a_bad_config_is_refused_and_the_old_one_stays(mount, bad):
    fs = mount(config='limit = "40MiB"')
    done = fs.reload(bad, check=False)
    assert done.returncode == BadInput.exit_code and "config.toml" in done.stderr
    assert fs.json("status")["limit"] == 40 * MIB and "not reloaded" in fs.log()


@pytest.mark.deadline(20)
def test_a_cache_folder_inside_the_mount_is_refused_at_a_reload_and_a_restart(mount):
    fs = mount(config="", kept=True, start=False)
    fs.command_prefix = ["env", f"CACHE_DIRECTORY={fs.cache}", sys.executable, "-c", NO_CACHE_FLAG]
    fs.start()
    done = fs.reload(f'cache_dir = "{fs.path}/cache"', check=False)
    assert done.returncode == BadInput.exit_code and "inside the mount" in done.stderr
    assert (fs.replace().model("acme/tiny") / "config.json").read_bytes() == b"abc"


def test_a_lower_cap_on_engines_applies_at_once(mount):
    recipes = recipe("mine", options={"n": 0})
    fs = mount(config=recipes)
    for number in range(3):
        fs.cli("engine", "build", add(fs, "mine", "acme/tiny", f"n={number}"))
    fs.reload(f"max_engines = 2\n{recipes}")
    assert sorted(states(fs).values()) == ["built", "built", "not built"]


def test_longer_timeouts_apply_at_once(mount, hub):
    fs = mount(config='open_timeout = "0.1s"\nread_timeout = "0.1s"')
    fs.reload("")
    hub.shape(latency=0.6)
    assert fs.model("acme/tiny").is_dir()


def test_what_needs_a_restart_is_named(mount):
    fs = mount(config="")
    assert "at the next restart: connections" in fs.reload("connections = 3").stdout


def test_a_new_token_replaces_the_credential(mount, hub, tmp_path):
    hub.commit("acme/secret", {"config.json": b"secret"}, private=True)
    hub.granted.add("hf_new")
    fs = mount(start=False)
    fs.env["CREDENTIALS_DIRECTORY"] = str(fs.token_file.parent)
    fs.start()
    assert absent(fs.model("acme/secret"))
    (token := tmp_path / "token").write_bytes("\ufeffhf_new\r\n".encode())
    assert fs.cli("reload", "--token-file", token).stdout == "changed: token\n"
    assert (fs.model("acme/secret") / "config.json").read_bytes() == b"secret"
    token.write_bytes(b"hf_\xff")
    assert fs.cli("reload", "--token-file", token, check=False).returncode == BadInput.exit_code
    mistyped = fs.cli("reload", "--token-file", tmp_path / "tokn", check=False)
    assert mistyped.returncode == BadInput.exit_code and "tokn: No such file" in mistyped.stderr
    hub.commit("acme/more", {"config.json": b"secret"}, private=True)
    assert fs.model("acme/more").exists()
    token.write_bytes(b"")
    fs.cli("reload", "--token-file", token)
    hub.commit("acme/other", {"config.json": b"secret"}, private=True)
    assert absent(fs.model("acme/other")) and "hf_new" not in fs.log()


def test_the_service_needs_no_token_file(monkeypatch, tmp_path):
    monkeypatch.setattr(reload, "TOKEN_FILE", token := tmp_path / "token")
    assert reload.read_token(token) == ""
    token.symlink_to("moved")
    with pytest.raises(BadInput, match="No such file"):
        reload.read_token(token)


def test_a_token_file_that_cannot_be_looked_at_clears_no_token(monkeypatch, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setattr(reload, "TOKEN_FILE", token := tmp_path / "loop/token")
    with pytest.raises(BadInput, match="Too many levels"):
        reload.read_token(token)
