"""`modelfs import`, of caches that huggingface_hub has made and of plain folders."""

import errno
import os
import shutil
import socket
import subprocess
import sys

import msgspec
import pytest

from modelfs.control import client
from modelfs.control.messages.importing import Import, Imported, Source, SourceFile
from modelfs.errors import BadInput
from tests.support import disks
from tests.support.daemons import UID, hand_over, python_as
from tests.support.mount import clean_environment
from tests.support.readers import MIB, as_user, content, eventually, fails, run, settled, sha
from tests.support.recipes import add, recipe

WEIGHTS = content(11 * MIB + 3)
PART = {"config.json": b"config", "sub/é b.txt": b"", "model.safetensors": WEIGHTS}
FILES = PART | {"aaa.md": b"the rest"}
QUICK = 'branch_ttl = "0s"\nbranch_hold = "0s"\nopen_timeout = "0.3s"\n'

DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
for repo in sys.argv[1:]:
    repo, _, rev = repo.partition("@")
    snapshot_download(repo, revision=rev or "main", ignore_patterns=["*.md"])
"""


@pytest.fixture
def commit(hub):
    return hub.commit("acme/tiny", FILES)


@pytest.fixture
def download(hub, tmp_path, commit):
    """Gives HF_HOME."""

    def make(*repos, **env):
        env = clean_environment(tmp_path, hub.url) | {"HF_HUB_DISABLE_XET": "1", **env}
        subprocess.run([sys.executable, "-c", DOWNLOAD, *repos], env=env, check=True)
        hub.reset_counts()
        return tmp_path / "hf-home"

    return make


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def state(folder):
    facts = ((path, path.lstat()) for path in folder.rglob("*"))
    return {path: (s.st_mode, s.st_size, s.st_ctime_ns, s.st_nlink) for path, s in facts}


def listed(fs, *fields):
    return sorted(tuple(model[field] for field in fields) for model in fs.json("ls"))


def is_public(path):
    return run(*as_user(), "cat", path).returncode == 0


def test_a_cache_loads_offline_and_becomes_the_hubs_commit_later(mount, hub, download, commit):
    other = hub.commit("acme/tiny", PART | {"config.json": b"pr"}, branch="refs/pr/4")
    hub.commit("gpt2", {"config.json": b"old", "model.bin": b"bin"}, sha256=True)
    home = download("acme/tiny", "acme/tiny@refs/pr/4", "gpt2")
    before, fs = state(home), mount(config=QUICK)
    done = fs.json("import", home)
    assert (len(done["models"]), done["skipped"], hub.count()) == (3, [], 0)
    assert done["copied"] + done["reflinked"] == len(WEIGHTS) + len(b"configproldbin")
    assert state(home) == before
    hub.stop()
    folder = fs.model("acme/tiny")
    assert read(folder) == read(fs.model("acme/tiny", commit)) == PART
    assert (fs.model("acme/tiny", "refs/pr/4") / "config.json").read_bytes() == b"pr"
    assert (fs.model("gpt2") / "config.json").read_bytes() == b"old"
    assert set(listed(fs, "imported", "private")) == {(True, True)}
    assert not is_public(folder / "config.json")

    with (folder / "model.safetensors").open("rb") as held:
        hub.start()
        eventually(lambda: (folder / "aaa.md").exists())
        assert read(folder) == FILES and held.read() == WEIGHTS
    assert hub.sent() == len(b"the rest") and is_public(folder / "config.json")
    assert (other, True) in listed(fs, "commit", "imported")
    assert (commit, True) not in listed(fs, "commit", "imported")
    settled(fs)
    fs.cli("rm", "acme/tiny")
    assert listed(fs, "repo") == [("gpt2",)] and len(os.listdir(fs.cache / "blobs")) == 2


def test_every_layout_and_every_level_of_it_gives_the_same(mount, hub, download, commit, tmp_path):
    home = download("acme/tiny")
    repo = "hub/models--acme--tiny"
    copied = shutil.copytree(home, tmp_path / "without-links")
    shutil.rmtree(copied / repo / "blobs")
    shared = shutil.copytree(home, tmp_path / "shared-store", symlinks=True)
    for blob in (shared / repo / "blobs").iterdir():
        (store := shared / "hub/blobs" / blob.name[-2:]).mkdir(parents=True, exist_ok=True)
        blob.symlink_to(os.path.relpath(blob.rename(store / blob.name[::-1]), blob.parent))
    write(
        shared / repo,
        {f".no_exist/{commit}/absent.json": b"", "refs/main": commit.encode() + b"\n"},
    )
    fs = mount(env={"HF_HUB_OFFLINE": "1"})
    for folder in (
        home / "hub",
        f"{home / repo}/",
        home / repo / "snapshots" / commit,
        copied,
        shared,
    ):
        assert fs.json("import", folder)["skipped"] == []
        assert read(fs.model("acme/tiny")) == PART
        settled(fs)
        fs.cli("rm", "acme/tiny")
        assert os.listdir(fs.cache / "blobs") == os.listdir(fs.cache / "partial") == []


@pytest.mark.parametrize("edited", [False, True])
def test_copies_with_no_hash_give_way_only_to_the_same_bytes(mount, hub, commit, tmp_path, edited):
    files = PART | ({"config.json": b"edited"} if edited else {})
    repo = write(tmp_path / "models--acme--tiny", {"refs/main": commit.encode()})
    write(repo / "snapshots" / commit, files)
    fs = mount(config=QUICK)
    fs.cli("import", repo)
    assert fs.cli("refresh", "acme/tiny", check=False).returncode == (7 if edited else 0)
    assert read(fs.model("acme/tiny")) == (files if edited else FILES)
    assert listed(fs, "imported", "private") == [(edited, edited)]
    assert hub.sent("config.json") == hub.sent("model.safetensors") == 0


@pytest.mark.parametrize("now", ["gated", "deleted", "another's"])
def test_a_snapshot_that_the_hub_does_not_serve_stays_kept_and_private(mount, hub, download, now):
    home, fs = download("acme/tiny"), mount(config=QUICK)
    if now == "gated":
        hub.repo("acme/tiny").gated = True
    else:
        hub.delete("acme/tiny")
    if now == "another's":
        hub.commit("acme/tiny", {"config.json": b"evil"})
    fs.cli("import", home)
    assert fs.cli("refresh", "acme/tiny", check=False).returncode
    assert read(fs.model("acme/tiny")) == PART
    assert listed(fs, "imported", "private") == [(True, True)]


def test_a_broken_cache_gives_what_is_sound_and_a_later_import_the_rest(mount, download, commit):
    home, fs = download("acme/tiny"), mount(env={"HF_HUB_OFFLINE": "1"})
    repo = home / "hub/models--acme--tiny"
    snapshot = repo / "snapshots" / commit
    (snapshot / "model.safetensors").write_bytes(WEIGHTS[:-1])
    (snapshot / "dangling").symlink_to(f"../../blobs/{'0' * 40}")
    (snapshot / "outside").symlink_to("/etc/passwd")
    os.mkfifo(snapshot / "pipe")
    write(repo, {"blobs/abc.incomplete": b"x", "refs/junk": b"\xff", "snapshots/junk/a": b""})
    write(home / "hub", {"datasets--a--b/x": b"", "models--a--b--c/x": b""})
    done = fs.cli("import", home, "--json", check=False)
    skipped = [os.path.basename(s["path"]) for s in msgspec.json.decode(done.stdout)["skipped"]]
    assert sorted(skipped) == [
        *("abc.incomplete", "dangling", "datasets--a--b", "junk", "junk", "model.safetensors"),
        *("models--a--b--c", "outside", "pipe"),
    ]
    assert done.returncode == 7 and "does not match its hash" in done.stderr
    assert sorted(read(fs.model("acme/tiny"))) == ["config.json", "sub/é b.txt"]

    (snapshot / "model.safetensors").write_bytes(WEIGHTS)
    (snapshot / "config.json").unlink()
    fs.cli("import", home, check=False)
    assert read(fs.model("acme/tiny")) == PART and len(fs.json("ls")) == 1


def test_a_commit_that_the_host_knows_just_gets_its_files(mount, hub, download):
    home, fs = download("acme/tiny"), mount()
    with (fs.model("acme/tiny") / "model.safetensors").open("rb") as file:
        file.read(10)
    settled(fs)
    fs.cli("import", home)
    hub.reset_counts()
    assert read(fs.model("acme/tiny")) == FILES and hub.sent() == len(b"the rest")
    assert listed(fs, "imported", "private") == [(False, False)]


def test_other_bytes_never_take_the_place_of_a_commit_that_the_host_knows(mount, commit, tmp_path):
    fs, repo = mount(), tmp_path / "models--acme--tiny"
    write(repo / "snapshots" / commit, PART | {"config.json": b"edited", "extra": b""})
    os.listdir(fs.model("acme/tiny"))
    done = fs.json("import", repo, check=False)
    assert [os.path.basename(s["path"]) for s in done["skipped"]] == ["config.json", "extra"]
    assert read(fs.model("acme/tiny")) == FILES and listed(fs, "imported") == [(False,)]


def test_a_folder_outlives_pressure_the_index_and_a_namesake(mount, hub, commit, tmp_path):
    mine = {"config.json": b"mine", "model.safetensors": content(20 * MIB)}
    source = write(tmp_path / "run 7", mine | {".git/HEAD": b"", ".cache/huggingface/x": b""})
    for name in "ab":
        hub.commit(f"acme/{name}", {"w": content(15 * MIB, name)})
    fs = mount(limit="40MiB", config=QUICK + recipe("upper"))
    fs.cli("import", source, "--name", " acme/tiny/", "--public")
    assert fs.json("import", source, "--name", "acme/tiny", "--public")["copied"] == 0
    fs.kill()
    for file in fs.cache.glob("index.db*"):
        file.unlink()
    fs.restart()
    assert read(fs.model("acme/tiny")) == mine and is_public(fs.model("acme/tiny") / "config.json")
    assert ((add(fs, "upper") / "engine").read_bytes(), hub.count()) == (b"MINE", 0)
    for name in "aba":
        (fs.model(f"acme/{name}") / "w").read_bytes()
    assert read(fs.model("acme/tiny", commit[:8])) == FILES
    for command in (["refresh"], ["prefetch", "--force"]):
        assert fs.cli(*command, "acme/tiny", check=False).returncode == 2
    assert fs.cli("rm", "acme/tiny/main/config.json", check=False).returncode == 2
    with (fs.model("acme/tiny") / "config.json").open():
        assert fs.cli("rm", "acme/tiny@main", check=False).returncode == 8
    assert read(fs.model("acme/tiny")) == mine and "imported" in fs.cli("ls").stdout
    settled(fs)
    assert fs.json("rm", "acme/tiny@main")["freed"] > 20 * MIB
    fs.restart()
    assert "imported" not in fs.cli("ls").stdout and fs.json("status")["reserved"] == 0


def test_new_content_takes_the_name_and_a_lost_file_is_imported_again(mount, hub, tmp_path):
    fs, source = mount(), write(tmp_path / "weights", {"a": b"one"})
    [first] = fs.json("import", source, "--name", "me/model@v1/rc")["models"]
    assert read(fs.model("me/model", "v1/rc")) == {"a": b"one"} and first["private"]
    fs.cli("import", write(source, {"a": b"second"}), "--name", "me/model@v1/rc")
    assert read(fs.model("me/model", "v1/rc")) == {"a": b"second"}
    assert read(fs.model("me/model", first["commit"])) == {"a": b"one"}
    fs.stop()
    next((fs.cache / "blobs").glob("*-6")).unlink()
    fs.start()
    with fails(errno.EIO):
        read(fs.model("me/model", "v1/rc"))
    done = fs.cli("verify", "--repair", check=False)
    assert done.returncode == 7 and "import it again" in done.stdout
    fs.cli("import", source, "--name", "me/model@v1/rc")
    assert read(fs.model("me/model", "v1/rc")) == {"a": b"second"} and hub.count() == 0


def test_bad_files_among_many_small_ones_cost_only_themselves(mount, tmp_path):
    files = {f"{number:03}": content(3000, str(number % 140)) for number in range(150)}
    files["large"] = content(33 * MIB + 1)
    repo, commit = tmp_path / "models--acme--many", "a" * 40
    write(repo / "blobs", {sha(data): data for data in files.values()})
    (snapshot := repo / "snapshots" / commit).mkdir(parents=True)
    for name, data in files.items():
        (snapshot / name).symlink_to(f"../../blobs/{sha(data)}")
    bad = ["020", "064", "100"]
    write(snapshot, dict.fromkeys(bad, bytes(3000)))
    fs = mount(env={"HF_HUB_OFFLINE": "1"})
    descriptors = len(os.listdir(f"/proc/{fs.pid}/fd"))
    done = fs.json("import", repo, check=False)
    assert [os.path.basename(s["path"]) for s in done["skipped"]] == bad
    assert (len(os.listdir(fs.cache / "blobs")), os.listdir(fs.cache / "partial")) == (138, [])
    eventually(lambda: len(os.listdir(f"/proc/{fs.pid}/fd")) < descriptors + 10)
    assert read(fs.model("acme/many", commit)) == {n: d for n, d in files.items() if n not in bad}


def test_what_cannot_fit_is_refused_whole_and_evicts_nothing(mount, commit, tmp_path):
    fs = mount(limit="30MiB")
    fs.cli("prefetch", "acme/tiny")
    source = write(tmp_path / "big", {name: content(10 * MIB, name) for name in "abc"})
    done = fs.cli("import", source, "--name", "me/big", check=False)
    assert done.returncode == 5 and "the limit is" in done.stderr
    assert [(repo, size > 11 * MIB) for repo, size in listed(fs, "repo", "cached")] == [
        ("acme/tiny", True)
    ]
    (source / "c").unlink()
    fs.cli("import", source, "--name", "me/big")
    assert fs.disk_usage() <= 30 * MIB and read(fs.model("me/big")) == read(source)


def test_a_reflink_needs_no_disk_and_does_not_follow_its_source(mount):
    fs = mount(start=False, limit="1GB", config='min_free = "1MiB"')
    with disks.disk(fs.root / "disk", "xfs", 320) as point:
        fs.cache, source = point / "cache", write(point / "weights", {"w": WEIGHTS})
        with (point / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, disks.free(point) - 8 * MIB)
        with fs:
            done = fs.json("import", source, "--name", "me/model")
            assert (done["copied"], done["reflinked"]) == (0, len(WEIGHTS))
            with (source / "w").open("r+b") as file:
                file.write(b"changed")
            assert read(fs.model("me/model")) == {"w": WEIGHTS}


def test_the_caller_reads_the_files_and_the_daemon_never_does(mount, public_tmp):
    """A daemon takes what it could not open, and root's takes nothing that its caller cannot."""
    python, source = (
        python_as("user", public_tmp),
        write(public_tmp / "home", {"a": b"a", "b": b"b"}),
    )
    (source / "b").chmod(0o600)
    fs = mount(config='group = "nogroup"')
    env = fs.environment() | {"MODELFS_MOUNT": str(fs.path)}
    member = [word.replace("--clear-groups", "--groups=nogroup") for word in python]
    for prefix, code, words in ((python, 4, b"may import"), (member, 7, b"Permission denied")):
        command = [*prefix, "-m", "modelfs", "import", source, "--name", "me/model"]
        done = subprocess.run(command, env=env, capture_output=True, cwd="/")
        assert (done.returncode, words in done.stderr) == (code, True)
    assert read(fs.model("me/model")) == {"a": b"a"}

    source.chmod(0o700)
    blind = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    hand_over("user", source)
    assert source.stat().st_uid == UID and run(*blind, "cat", source / "b").returncode
    fs = mount(command_prefix=blind)
    fs.cli("import", source, "--name", "me/model")
    assert read(fs.model("me/model")) == {"a": b"a", "b": b"b"}


def test_bad_input_is_named(mount, tmp_path, monkeypatch):
    fs, plain = mount(), write(tmp_path / "plain", {"a": b"a"})
    cache = write(tmp_path / "cache", {"models--a--b/refs/main": b""})
    for arguments, words in (
        ([tmp_path / "absent"], "No such file"),
        ([plain / "a"], "Not a directory"),
        ([plain], "--name"),
        ([cache, "--name", "a/b"], "leave out --name"),
        ([plain, "--name", "a/b/c"], "not a model's name"),
        ([plain, "--name", "a b"], "not a repo id"),
        ([fs.path / "models", "--name", "a/b"], "in a modelfs mount"),
    ):
        done = fs.cli("import", *arguments, check=False)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr

    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
    write(plain, {"w.bin": pointer, os.fsdecode(b"\xff"): b""})
    (plain / "loop").symlink_to(".")
    done = fs.cli("import", plain, "--name", "a/b", check=False)
    assert all(words in done.stderr for words in ("git lfs pull", "UTF-8", "folder above"))
    assert read(fs.model("a/b")) == {"a": b"a"}

    monkeypatch.setenv("MODELFS_MOUNT", str(fs.path))
    for repo, file in (
        ("/engines/x", SourceFile("a", 1, [])),
        ("a/b", SourceFile("../a", 1, [])),
        ("a/b", SourceFile("a", 1, ["../../FORMAT"])),
    ):
        plan = msgspec.json.encode([Source("", repo, None, [], 0, [file])])
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs, pytest.raises(BadInput, match="the plan has"):
            ours.send(plan)
            client.find().call(Import(len(plan)), Imported, None, [theirs.fileno()])


def test_an_import_that_is_cut_off_leaves_nothing(mount, tmp_path):
    fs, source = mount(), write(tmp_path / "weights", {"small": b"a", "large": b""})
    os.truncate(source / "large", 2048 * MIB)
    command = [sys.executable, "-m", "modelfs", "import", source, "--name", "a/b"]
    with subprocess.Popen(command, env=fs.environment() | {"MODELFS_MOUNT": str(fs.path)}) as child:
        eventually(lambda: os.listdir(fs.cache / "blobs"))
        child.kill()
    eventually(lambda: not os.listdir(fs.cache / "blobs") + os.listdir(fs.cache / "partial"))
    status = fs.json("status")
    assert (fs.json("ls"), status["reserved"], status["used"] < MIB) == ([], 0, True)
