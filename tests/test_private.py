"""Private stays private."""

import errno
import grp
import os
import stat

import pytest

from tests.support.hub import Status
from tests.support.readers import MIB, as_user, content, eventually, fails, run

TOKEN = "hf_" + "s3cret" * 5
FILES = {"config.json": b"{}", "sub/model.safetensors": content(6 * MIB)}
GROUP = grp.getgrnam("users")


@pytest.fixture(autouse=True)
def repos(hub):
    hub.commit("acme/open", FILES)
    hub.commit("acme/gated", FILES, gated=True)
    hub.commit("acme/secret", FILES, private=True)
    hub.tokens.add("hf_other")
    hub.granted.add(TOKEN)


def load(fs, repo):
    assert {name: (fs.model(repo) / name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize("token", [None, "hf_other"])
def test_a_gated_repo_lists_then_refuses_until_the_token_file_changes(mount, token):
    fs = mount()
    if token:
        fs.token_file.write_text(token)
    assert os.listdir(fs.model("acme/gated")) == ["config.json", "sub"]
    for name in FILES:
        with fails(errno.EACCES):
            (fs.model("acme/gated") / name).open()
    assert "gated" in fs.json("why", "acme/gated", check=False)["cause"]
    with fails(errno.ENOENT):
        os.stat(fs.model("acme/secret"))
    fs.token_file.write_text(f"\ufeff{TOKEN}\r\n")
    load(fs, "acme/gated")
    load(fs, "acme/secret")
    assert fs.json("why", "acme/gated")["ok"]


def test_repeated_refusals_cost_no_call(mount, hub):
    fs = mount()
    for _ in range(5):
        for name in FILES:
            with fails(errno.EACCES):
                (fs.model("acme/gated") / name).open()
    assert (hub.count("api"), hub.count("resolve")) == (2, 1)


@pytest.mark.parametrize("token", ["hf_revoked", "hf_caf\u00e9"])
def test_a_bad_token_is_eacces_and_is_never_repeated(mount, token):
    fs = mount(env={"HF_TOKEN": token})
    with fails(errno.EACCES):
        (fs.model("acme/secret") / "config.json").open()
    answer = fs.cli("why", "acme/secret", check=False).stdout
    assert "token" in answer and token not in answer + fs.log()


def test_the_token_follows_a_rename_but_never_leaves_the_hub(mount, hub):
    hub.rename("acme/secret", "acme/renamed")
    fs = mount(env={"HF_TOKEN": TOKEN})
    load(fs, "acme/secret")
    assert hub.count("cdn") > 0
    for request in hub.requests:
        assert ("Authorization" in request.headers) == (request.kind != "cdn")
    assert TOKEN not in fs.log() + fs.cli("status", "--json").stdout
    assert run("grep", "-r", TOKEN, fs.cache).returncode == 1


@pytest.mark.parametrize(("status", "header"), [(200, "Link"), (307, "Location")])
def test_the_token_does_not_follow_a_listing_to_another_host(mount, hub, status, header):
    target = f"{hub.cdn_url}/elsewhere"
    value = f'<{target}>; rel="next"' if header == "Link" else target
    hub.fault("tree", Status(status, {header: value}, b"[]"), times=1)
    os.path.isdir(mount(env={"HF_TOKEN": TOKEN}).model("acme/secret"))
    [foreign] = [request for request in hub.requests if "elsewhere" in request.path]
    assert "Authorization" not in foreign.headers


@pytest.mark.parametrize("repo", ["acme/gated", "acme/secret"])
def test_only_the_group_reads_a_restricted_repo_through_any_spelling(mount, hub, repo):
    fs = mount(env={"HF_TOKEN": TOKEN}, config=f'group = "{GROUP.gr_name}"')
    commit = hub.repo(repo).refs["main"]
    for warm in (False, True):
        for folder in (f"{repo}/main", f"{repo}@main", f"{repo.upper()}/{commit}"):
            for command in (["ls"], ["cat", "config.json"], ["stat", "sub/model.safetensors"]):
                done = run(*as_user(), command[0], fs.path.joinpath("models", folder, *command[1:]))
                assert b"Permission denied" in done.stderr and not done.stdout, (warm, done)
        load(fs, repo)
    member = as_user(groups=[GROUP.gr_gid])
    assert run(*member, "cat", fs.model(repo) / "config.json").stdout == b"{}"
    assert run(*as_user(), "cat", fs.model("acme/open") / "config.json").stdout == b"{}"
    assert run(*as_user(), "ls", fs.path / "models/acme").stdout == b"open\n"
    assert repo[5:].encode() in run(*member, "ls", fs.path / "models/acme").stdout


def test_a_repo_that_turns_private_closes_at_its_next_check(mount, hub):
    fs = mount(env={"HF_TOKEN": TOKEN}, config='branch_ttl = "0s"')
    path = fs.model("acme/open") / "config.json"
    assert run(*as_user(), "cat", path).stdout == b"{}"
    hub.repo("acme/open").private = True
    eventually(lambda: run(*as_user(), "cat", path).returncode)
    hub.stop()
    fs.restart()
    assert b"Permission denied" in run(*as_user(), "cat", path).stderr


def test_the_cache_folder_is_closed_to_others(mount):
    fs = mount(start=False)
    fs.cache.mkdir(mode=0o755)
    load(fs.start(), "acme/open")
    assert stat.S_IMODE(fs.cache.stat().st_mode) == 0o700


def test_a_private_commit_stays_closed_when_its_name_goes_public(mount, hub):
    fs = mount(env={"HF_TOKEN": TOKEN})
    old = hub.repo("acme/secret").refs["main"]
    load(fs, "acme/secret")
    hub.delete("acme/secret")
    hub.commit("acme/secret", {"config.json": b"clean"})
    fs.cli("refresh", "acme/secret")
    assert run(*as_user(), "cat", fs.model("acme/secret") / "config.json").stdout == b"clean"
    assert b"denied" in run(*as_user(), "cat", fs.model("acme/secret", old) / "config.json").stderr
