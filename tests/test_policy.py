"""`allow` and `deny`, by every way in."""

import errno
import os

import pytest

from modelfs.tree.policy import matching
from tests.support.readers import fails
from tests.support.recipes import add, builds, recipe

FILES = {"config.json": b"config", "tokenizer.json": b"tokens"}


def read(fs, repo, rev="main"):
    return (fs.model(repo, rev) / "config.json").read_bytes()


def blocked(fs, *command):
    answer = fs.json(*command, check=False)
    error = answer.get("error", answer)
    assert error["exit_code"] == 4 and "list covers" in error["cause"], answer
    return error["cause"]


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("acme/tiny", ["acme/tiny", "ACME/Tiny"], ["acme/tiny2", "xacme/tiny", "acme"]),
        ("acme", ["acme", "Acme/any"], ["acme2/any", "other/acme"]),
        ("acme/*", ["acme/any"], ["acme", "acme2/any"]),
        ("*/*-gguf", ["a/b-GGUF"], ["a/b-gguf2"]),
        ("a.b/*", ["a.b/c"], ["axb/c"]),
        ("*", ["gpt2", "a/b"], []),
    ],
)
def test_patterns(pattern, covered, not_covered):
    patterns = ("other/*a*b*", pattern)
    assert [matching(patterns, name) for name in covered] == [pattern] * len(covered)
    assert not any(matching(patterns, name) for name in not_covered)


def test_a_denied_name_never_reaches_the_hub(hub, mount):
    commit = hub.commit("acme/bad", FILES)
    hub.commit("acme/good", FILES)
    fs = mount(config=f'allow = ["acme"]\ndeny = ["acme/BAD"]\n{recipe("upper")}')
    for path in (
        "models/acme/bad/main",
        "models/Acme/Bad@main",
        f"models/acme/b%61d/{commit}",
        "engines/by-name/upper/acme/bad/main",
    ):
        with fails(errno.EACCES):
            os.listdir(fs.path / path)
    for command in (["why"], ["prefetch"], ["pin"], ["path"], ["engine", "add", "upper"]):
        assert "the pattern acme/BAD in" in blocked(fs, *command, "acme/bad")
    assert hub.count() == 0
    assert "EACCES: the pattern acme/BAD" in fs.log()
    assert read(fs, "acme/good") == b"config"


def test_old_names_are_judged_by_where_they_lead(hub, mount):
    for old, new in [("gpt2", "acme/gpt2"), ("acme/sold", "buyer/sold"), ("acme/old", "acme/bad")]:
        hub.commit(old, FILES)
        hub.rename(old, new)
    fs = mount(config='allow = ["acme/*"]\ndeny = ["acme/bad"]')
    for _ in range(3):
        for repo in ("acme/sold", "acme/old", "buyer/sold"):
            with fails(errno.EACCES):
                read(fs, repo)
    assert hub.count() == hub.count("info") <= 5
    assert blocked(fs, "why", "acme/sold").endswith("allow list covers buyer/sold")
    assert fs.json("ls") == []
    assert read(fs, "gpt2") == b"config"


def test_a_refusal_does_not_give_away_a_private_repos_new_name(hub, mount):
    hub.granted.add("hf_granted")
    hub.commit("acme/old", FILES, private=True)
    hub.rename("acme/old", "acme/secret")
    fs = mount(config='deny = ["acme/secret"]', env={"HF_TOKEN": "hf_granted"})
    assert "secret" not in blocked(fs, "why", "acme/old")


def test_what_is_cached_is_blocked_with_no_network_and_can_be_removed(hub, mount):
    commit = hub.commit("acme/old", FILES)
    hub.rename("acme/old", "acme/tiny")
    fs = mount(config=recipe("upper", options={"n": 0}))
    fs.cli("pin", "acme/old")
    built, unbuilt = add(fs, "upper"), add(fs, "upper", "acme/tiny", "n=1")
    fs.cli("pin", built)
    hub.stop()
    fs.config = f'deny = ["acme/old"]\n{fs.config}'
    fs.restart()

    # A listing hands the kernel folders that it then enters with no lookup.
    assert os.listdir(fs.path / "models/acme/tiny") == ["main"]
    for repo, rev in [("acme/tiny", "main"), ("ACME/old", "main"), ("acme/tiny", commit[:8])]:
        with fails(errno.EACCES):
            read(fs, repo, rev)
    os.listdir(fs.path / "engines")
    for engine in (built, unbuilt, fs.path / "engines/by-name/upper/acme/tiny/main"):
        with fails(errno.EACCES):
            (engine / "engine").read_bytes()
        blocked(fs, "why", engine)
    blocked(fs, "engine", "build", unbuilt)
    blocked(fs, "prefetch", "acme/tiny")
    assert builds(fs) == 1 and "pinned, blocked" in fs.cli("ls").stdout

    for target in ("acme/tiny", built):
        fs.cli("unpin", target)
        assert fs.json("rm", target)["freed"]


def test_a_cached_repo_is_blocked_once_the_hub_tells_of_its_denied_new_name(hub, mount):
    hub.commit("acme/tiny", FILES)
    fs = mount(config='deny = ["buyer"]\nbranch_ttl = 0\nbranch_hold = 0')
    fs.cli("prefetch", "acme/tiny")
    folder = os.open(fs.model("acme/tiny"), os.O_PATH)
    try:
        hub.rename("acme/tiny", "buyer/tiny")
        assert "buyer/tiny" in blocked(fs, "refresh", "acme/tiny")
        with fails(errno.EACCES):
            os.open("config.json", os.O_RDONLY, dir_fd=folder)
    finally:
        os.close(folder)


def test_hub_has_no_ref_tree_or_listing_of_a_blocked_repo(hub, mount):
    commit = hub.commit("acme/bad", FILES)
    hub.commit("acme/good", FILES)
    fs = mount(config="")
    for repo in ("acme/bad", "acme/good"):
        fs.cli("prefetch", repo)
    fs.reload('deny = ["acme/bad"]')
    folder = fs.path / "hub/models--acme--bad"
    assert os.listdir(folder.parent) == ["models--acme--good"]
    assert os.listdir(folder / "refs") == os.listdir(folder / "snapshots") == []
    for path in ("refs/main", f"trees/{commit}.json", f".no_exist/{commit}/a.json"):
        with fails(errno.EACCES):
            (folder / path).read_bytes()
