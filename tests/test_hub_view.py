"""hub/ as the HF_HUB_CACHE of real clients, old and new, that are not root."""

import errno
import grp
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelfs import hub_layout, names
from tests.support.clients import client_environment, start_client
from tests.support.daemons import python_as
from tests.support.hub import Hang, Status
from tests.support.readers import as_user, fails, run, sha
from tests.support.tools import tool

PAST_LEASE = 1.2
GROUP = grp.getgrnam("users")
NO_FILE = ("EntryNotFoundError", "RemoteEntryNotFoundError", "LocalEntryNotFoundError")
# What an online 0.36 logs: it writes these without looking whether they are there.
OLD_WRITES = ("Ignored error while writing commit hash", "Could not cache non-existence")

versions = pytest.mark.parametrize("version", ["current", "0.36"])
modes = pytest.mark.parametrize("online", [False, True], ids=["offline", "online"])


def files(label):
    paths = ("config.json", "model.safetensors", "unet/config.json")
    return {path: f"{path} of {label}".encode() for path in paths}


@pytest.fixture(autouse=True)
def first(hub):
    return hub.commit("acme/Tiny", files("first"))


@pytest.fixture
def client(mount, public_tmp):
    def start(fs, version="current", *, online=False):
        libraries = []
        if version != "current":
            libraries.append(public_tmp / version)
            package = tool(f"hub-{version}") / "huggingface_hub"
            shutil.copytree(package, libraries[0] / package.name, dirs_exist_ok=True)
        env = client_environment(fs, public_tmp / "home", online=online)
        started = stack.enter_context(start_client(python_as("user", public_tmp), env, libraries))
        assert started("hf.__version__").startswith("0.36") == (version == "0.36")
        return started

    with ExitStack() as stack:
        yield start


def assert_quiet(hf, version, online):
    allowed = OLD_WRITES if online and version == "0.36" else ()
    assert [line for line in hf.said if not line.startswith(allowed)] == []


@versions
@modes
def test_models_never_seen_before_load_by_every_kind_of_name(mount, hub, client, version, online):
    revs = ("v1.0", "refs/pr/4", "release/2025/q1", "a%20b")
    commits = {rev: hub.commit("acme/Tiny", files(rev), rev) for rev in revs}
    unnamed = hub.commit("acme/Tiny", files("unnamed"), "unused")
    for repo in ("acme/whole", "acme/new", "acme/gpt"):
        commits[repo] = hub.commit(repo, files(repo))
    hub.rename("acme/old", "acme/new")
    hub.rename("gpt", "acme/gpt")
    fs = mount()
    hf = client(fs, version, online=online)

    for repo, label in [
        ("acme/Tiny", "first"),
        ("ACME/tiny", "first"),
        ("acme/old", "acme/new"),
        ("gpt", "acme/gpt"),
    ]:
        assert hf.fetch(repo, "config.json") == f"config.json of {label}"
        assert hf.fetch(repo, "config.json", subfolder="unet") == f"unet/config.json of {label}"
    for rev, label in [*zip(revs, revs, strict=True), (unnamed, "unnamed")]:
        assert hf.fetch("acme/Tiny", "config.json", revision=rev) == f"config.json of {label}"
    short = commits["v1.0"][:8]
    assert hf.fetch("acme/Tiny", "config.json", revision=short) == "config.json of v1.0"
    for absent in ("adapter_config.json", "unet/absent.json", "absent/config.json", "LICENSE"):
        assert hf.fetch("acme/Tiny", absent) in NO_FILE
    assert hub.sent("model.safetensors") == 0

    hub.reset_counts()
    folder = fs.path / "hub/models--acme--whole/snapshots" / commits["acme/whole"]
    assert hf("hf.snapshot_download('acme/whole')") == str(folder)
    assert hub.sent() == 0
    assert {path: (folder / path).read_bytes() for path in files("")} == files("acme/whole")
    assert_quiet(hf, version, online)
    assert "WARNING" not in fs.log()


@versions
def test_wrong_names_raise_the_clients_own_errors(mount, client, version):
    hf = client(mount(), version)
    for arguments in ("'acme/absent'", "'acme/Tiny', revision='typo'"):
        assert hf(f"hf.snapshot_download({arguments})") == "LocalEntryNotFoundError"
        assert hf(f"hf.hf_hub_download({arguments}, filename='a')") == "LocalEntryNotFoundError"


@versions
def test_a_client_is_told_which_files_a_commit_lacks(mount, hub, client, version, first):
    hf = client(mount(), version, online=True)
    for file in ("config.json", "unet/config.json", "a.json", "unet/a.json", "absent/a.json"):
        found = hf(f"type(hf.try_to_load_from_cache('acme/Tiny', {file!r}, revision={first!r}))")
        assert found == str(str if file in files("") else object)
    assert hub.count("resolve") == 0


@versions
@pytest.mark.parametrize("ask", ["file", "absent file", "snapshot"])
def test_an_online_client_gets_ahead_of_a_branch_that_holds_still_for_others(
    mount, hub, client, version, ask
):
    fs = mount()
    ahead, behind = client(fs, version, online=True), client(fs, version)
    assert ahead.fetch("acme/Tiny", "config.json") == "config.json of first"
    assert behind.fetch("acme/Tiny", "config.json") == "config.json of first"
    second = hub.commit("acme/Tiny", files("second"))
    if ask == "absent file":
        assert ahead.fetch("acme/Tiny", "absent.json") in NO_FILE
    elif ask == "snapshot":
        assert ahead("hf.snapshot_download('acme/Tiny')").endswith(second)

    def read(hf):
        return {hf.fetch("acme/Tiny", "unet/config.json") for _ in range(20)}

    with ThreadPoolExecutor() as pool:
        seen = list(pool.map(read, (ahead, behind)))
    assert seen == [{"unet/config.json of second"}, {"unet/config.json of first"}]
    assert ahead.fetch("acme/Tiny", "config.json", local_files_only=True).endswith("second")
    assert (fs.model("acme/Tiny") / "config.json").read_text() == "config.json of first"
    assert_quiet(ahead, version, online=True)
    fs.cli("refresh", fs.path / "hub/models--acme--Tiny/refs/main")
    assert behind.fetch("acme/Tiny", "config.json") == "config.json of second"


def test_clients_that_start_together_all_get_ahead_to_a_commit_that_was_known(mount, hub, client):
    fs = mount()
    ranks = [client(fs, "0.36", online=True) for _ in range(3)]
    (fs.model("acme/Tiny") / "config.json").read_text()
    second = hub.commit("acme/Tiny", files("second"))
    assert fs.model("acme/Tiny", second).is_dir()
    with ThreadPoolExecutor() as pool:
        seen = set(pool.map(lambda hf: hf.fetch("acme/Tiny", "config.json"), ranks))
    assert seen == {"config.json of second"}


def test_a_client_that_is_ahead_follows_every_push_and_moves_no_branch_early(mount, hub, client):
    fs = mount(config='branch_hold = "0s"')
    hf = client(fs, "0.36", online=True)
    assert hf.fetch("acme/Tiny", "config.json") == "config.json of first"
    for label in ("second", "third"):
        hub.commit("acme/Tiny", files(label))
        assert hf.fetch("acme/Tiny", "config.json") == f"config.json of {label}"
    time.sleep(PAST_LEASE)
    assert (fs.model("acme/Tiny") / "config.json").read_text() == "config.json of first"


def test_a_cached_commit_loads_by_id_while_the_hub_hangs(mount, hub):
    fs = mount()
    os.listdir(fs.model("acme/Tiny"))
    second = hub.commit("acme/Tiny", files("second"))
    data = (fs.model("acme/Tiny", second) / "config.json").read_bytes()
    hub.fault("any", Hang())
    snapshot = fs.path / "hub/models--acme--Tiny/snapshots" / second
    assert (snapshot / "config.json").read_bytes() == data


def test_an_idle_branch_moves_and_a_cached_one_needs_no_hub(mount, hub, client):
    fs = mount(config='branch_ttl = "0s"\nbranch_hold = "0s"')
    hf = client(fs)
    hub.commit("acme/Tiny", files("nested"), "release/v1")
    assert hf.fetch("acme/Tiny", "config.json", revision="release/v1") == "config.json of nested"
    assert hf.fetch("acme/Tiny", "config.json") == "config.json of first"
    hub.commit("acme/Tiny", files("second"))
    time.sleep(PAST_LEASE)
    assert hf.fetch("acme/Tiny", "config.json") == "config.json of second"
    fs.env["HF_HUB_OFFLINE"] = "1"
    hf = client(fs.restart())
    assert hf.fetch("acme/Tiny", "config.json") == "config.json of second"
    assert hf.fetch("acme/Tiny", "config.json", revision="release/v1") == "config.json of nested"


def test_a_mirror_that_lists_no_refs_still_has_pull_requests(mount, hub):
    commit = hub.commit("acme/Tiny", files("pr"), "refs/pr/1")
    hub.fault("any", Status(403), path="/acme/Tiny/refs")
    refs = mount().path / "hub/models--acme--Tiny/refs"
    assert (refs / "refs/pr/1").read_text() == commit
    with fails(errno.ENOENT):
        os.stat(refs / "typo")
    assert hub.count("refs") == 1


def test_many_first_readers_of_a_ref_share_one_call(mount, hub, first):
    ref = mount().path / "hub/models--acme--Tiny/refs/main"
    hub.shape(latency=0.2)
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: ref.read_text(), range(16))) == {first}
    assert hub.count("api") == 2


def test_a_copy_to_a_local_folder_comes_from_the_mount(mount, hub, client, public_tmp):
    fs, out = mount(), public_tmp / "out"
    out.mkdir()
    out.chmod(0o777)
    fs.cli("prefetch", "acme/Tiny", "--include", "*")
    hub.reset_counts()
    client(fs, online=True)(f"hf.snapshot_download('acme/Tiny', local_dir={str(out)!r})")
    assert {path: (out / path).read_bytes() for path in files("")} == files("first")
    assert hub.sent() == 0


@pytest.mark.parametrize("sha256", [False, True])
def test_the_tree_file_has_the_hubs_own_ids(mount, hub, client, sha256):
    hub.commit("acme/ids", files("ids"), sha256=sha256)
    hf = client(mount(), online=True)
    ids = "sorted((f.path, f.size, f.blob_id) for f in {} if hasattr(f, 'size'))"
    cached = hf(ids.format("hf.get_cached_repo_tree('acme/ids')"))
    assert cached == hf(ids.format("hf.list_repo_tree('acme/ids', recursive=True)"))
    assert len(cached) == len(files(""))


@versions
def test_scans_and_crawlers_see_what_the_host_knows_and_fetch_nothing(
    mount, hub, client, version, first
):
    pr = hub.commit("acme/Tiny", files("pr"), "refs/pr/4")
    other = hub.commit("acme/new", files("new"))
    hub.rename("old", "acme/new")
    fs = mount(config='branch_ttl = "0s"')
    hf = client(fs, version)
    for folder in (fs.model("acme/tiny"), fs.model("acme/tiny", "refs/pr/4"), fs.model("old")):
        os.listdir(folder)
    hub.reset_counts()
    scan = "[r.repo_id, c.commit_hash, sorted(c.refs), c.nb_files]"
    assert hf(f"sorted({scan} for r in hf.scan_cache_dir().repos for c in r.revisions)") == sorted(
        [
            ["acme/Tiny", first, ["main"], 3],
            ["acme/Tiny", pr, ["refs/pr/4"], 3],
            ["acme/new", other, ["main"], 3],
        ]
    )
    assert hf("hf.scan_cache_dir().warnings") == []
    for command in (["find"], ["du", "-a"], ["ls", "-lRa"]):
        done = run(*command, fs.path / "hub")
        assert done.returncode == 0 and b"model.safetensors" in done.stdout
    assert hub.count("resolve", "tree", "cdn") == 0


def test_hf_cache_ls_lists_the_models(mount, tmp_path):
    fs = mount()
    os.listdir(fs.model("acme/tiny"))
    env = [f"{k}={v}" for k, v in client_environment(fs, tmp_path, online=False).items()]
    python = python_as("root", tmp_path)
    done = run("env", *env, *python, "-m", "huggingface_hub.cli.hf", "cache", "ls", "--json")
    assert [entry["repo_id"] for entry in json.loads(done.stdout)] == ["acme/Tiny"]
    assert "hub/blobs" not in fs.log()


@pytest.mark.parametrize("kind", ["private", "gated"])
def test_an_outsider_learns_nothing_of_a_restricted_repo(mount, hub, client, kind):
    commit = hub.commit("acme/secret", files("secret"), "hidden/branch", **{kind: True})
    hub.granted.add("hf_granted")
    fs = mount(env={"HF_TOKEN": "hf_granted"}, config=f'group = "{GROUP.gr_name}"')
    repo = fs.path / "hub/models--acme--secret"
    closed = {
        "refs/hidden/branch": commit.encode(),
        f"snapshots/{commit}/config.json": b"config.json of secret",
        f".no_exist/{commit}/absent.json": b"",
        f"trees/{commit}.json": b'{"format_version":1',
    }
    for _ in ("cold", "warm"):
        for path, start in closed.items():
            done = run(*as_user(), "cat", repo / path)
            assert b"Permission denied" in done.stderr and not done.stdout, path
            done = run(*as_user(groups=[GROUP.gr_gid]), "cat", repo / path)
            assert done.returncode == 0 and done.stdout.startswith(start), path
    assert os.listdir(fs.path / "hub") == [repo.name]
    assert run(*as_user(), "ls", "-A", fs.path / "hub").stdout == b""
    assert run(*as_user(), "find", repo, "-mindepth", "2").stdout == b""
    assert client(fs).fetch("acme/secret", "config.json", revision="hidden/branch") == (
        "PermissionError"
    )


def test_a_snapshot_shares_its_files_and_their_attributes_with_models(mount, hub, first):
    fs = mount()
    file = fs.path / "hub/models--acme--Tiny/snapshots" / first / "model.safetensors"
    assert os.getxattr(file, "user.modelfs.cached") == b"0"
    data = file.read_bytes()
    assert file.samefile(fs.model("acme/tiny") / file.name)
    assert {name: os.getxattr(file, name).decode() for name in os.listxattr(file)} == {
        "user.modelfs.commit": first,
        "user.modelfs.digest": f"sha256:{sha(data)}",
        "user.modelfs.cached": str(len(data)),
    }
    assert os.listxattr(file.parents[2] / "refs/main") == []


def test_commands_take_paths_under_hub(mount, hub, first):
    fs = mount()
    repo = fs.path / "hub/models--acme--Tiny"
    snapshot = repo / "snapshots" / first
    fetched = fs.json("prefetch", snapshot / "unet/config.json")
    assert [file["path"] for file in fetched["files"]] == ["unet/config.json"]
    assert fs.cli("path", repo / "refs/main").stdout.strip() == str(fs.model("acme/Tiny"))
    for path in (repo.parent, repo, snapshot, f"hub/{repo.name}/trees/{first}.json"):
        assert fs.json("why", path)["ok"]
    for path, cause in [
        (snapshot / "absent", "no such file"),
        (repo / ".no_exist" / first / "absent.json", "no such file"),
        (repo / "typo", "no such path"),
        (repo / "refs/typo", "no such branch"),
        (repo / "snapshots/main", "no such path"),
        (repo.with_name("models--acme--absent"), "no such repo"),
        (repo.with_name("datasets--acme--rows") / "refs/main", "only models"),
    ]:
        assert cause in fs.json("why", path, check=False)["cause"]
    assert fs.json("rm", repo)["removed"] == [f"acme/Tiny@{first}"]


def test_names_that_no_model_has_cost_no_call(mount, hub):
    root = mount().path / "hub"
    for name in ("acme", "models--", "models--a--b--c", "models--a---b", "kernels--a--b", ".git"):
        with fails(errno.ENOENT):
            os.stat(root / name)
    assert (root / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f59")
    assert hub.count() == 0


@given(st.from_regex(r"[a_][a_.-]{0,3}[a_](/[a_][a_.-]{0,3}[a_])?", fullmatch=True))
def test_a_folders_name_gives_its_repo_back(repo):
    assert (hub_layout.repo_of(hub_layout.folder_of(repo)) == repo) == names.is_repo_id(repo)


def test_each_new_commit_is_in_the_very_next_listing_of_snapshots(mount, hub):
    """Short listings end in another way than long ones."""
    repo, commits = mount().path / "hub/models--acme--Tiny", []
    for number in range(12):
        commits.append(hub.commit("acme/Tiny", files(number), branch=f"b{number}"))
        assert (repo / "refs" / f"b{number}").read_text() == commits[-1]
        assert os.listdir(repo / "snapshots") == sorted(commits)
