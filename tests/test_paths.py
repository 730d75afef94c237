"""Every spelling of a model's path, and what names that lead nowhere cost."""

import errno
import os

import pytest

from tests.support.readers import MIB, content, fails

WEIGHTS = content(6 * MIB)


def test_every_spelling_shares_one_download(mount, hub):
    commit = hub.commit("Acme/Tiny", {"model.safetensors": WEIGHTS})
    hub.rename("tiny", "Acme/Tiny")
    hub.rename("old/name", "Acme/Tiny")
    models = mount().path / "models"
    for spelling in (
        "Acme/Tiny/main",
        "acme/tiny/main",
        "Acme/Tiny@main",
        f"Acme/Tiny/{commit}",
        f"Acme/Tiny/{commit[:7]}",
        f"Acme/Tiny@{commit[:12]}",
        "old/name/main",
        "tiny/main",
        "tiny@main",
        f"tiny/{commit}",
    ):
        assert (models / spelling / "model.safetensors").read_bytes() == WEIGHTS, spelling
    assert hub.sent() == len(WEIGHTS)
    assert hub.count("tree") == 1
    assert os.listdir(models) == ["Acme"]
    assert os.listdir(models / "Acme") == ["Tiny"]
    assert os.listdir(models / "Acme/Tiny") == ["main"]


@pytest.mark.parametrize(
    ("rev", "component"),
    [
        ("refs/pr/4", "refs%2Fpr%2F4"),
        ("feature/x", "feature%2fx"),
        ("fix#1", "fix#1"),
        ("fix#1", "fix%231"),
        ("a%20b", "a%2520b"),
        ("v1.0", "v1.0"),
        ("v1.0", "v1%2E0"),
        ("größe", "größe"),
    ],
)
def test_a_revision_is_decoded_once(mount, hub, rev, component):
    hub.commit("acme/tiny", {"which": b"main"})
    hub.commit("acme/tiny", {"which": rev.encode()}, branch=rev)
    repo = mount().path / "models/acme/tiny"
    assert (repo / component / "which").read_text() == rev
    assert (repo.with_name(f"tiny@{component}") / "which").read_text() == rev
    [listed] = os.listdir(repo)
    assert (repo / listed / "which").read_text() == rev


def test_a_name_can_be_an_owner_and_an_old_repo_at_once(mount, hub):
    hub.commit("org/gpt", {"which": b"old"})
    hub.commit("org/gpt", {"which": b"tag"}, branch="v2")
    hub.rename("gpt", "org/gpt")
    hub.commit("gpt/other", {"which": b"other"})
    owner = mount().path / "models/gpt"
    assert (owner / "main/which").read_text() == "old"
    assert (owner / "v2/which").read_text() == "tag"
    assert (owner / "other/main/which").read_text() == "other"
    assert os.listdir(owner) == ["main", "other", "v2"]


def test_a_repo_with_no_main_and_sha256_ids_works(mount, hub):
    commit = hub.commit("acme/new", {"config.json": b"{}"}, branch="dev", sha256=True)
    fs = mount()
    assert len(commit) == 64
    assert (fs.model("acme/new", commit) / "config.json").read_bytes() == b"{}"
    assert os.listdir(fs.model("acme/new", "dev")) == ["config.json"]


def test_a_revision_costs_two_api_calls_and_a_file_one_resolve(mount, hub):
    files = {"config.json": b"{}", "small.bin": content(2 * MIB), "big.bin": content(40 * MIB)}
    hub.commit("acme/tiny", files)
    folder = mount().model("acme/tiny")
    assert {name: (folder / name).read_bytes() for name in files} == files
    assert (hub.count("api"), hub.count("resolve")) == (2, 3)


def test_misses_are_enoent_and_are_asked_about_once(mount, hub):
    hub.commit("acme/tiny", {"config.json": b"{}"})
    fs = mount()
    misses = ["acme/typo/main", "acme/tiny/typo", "acme/tiny/main/typo", "acme/tiny@typo"]

    def miss_all():
        for miss in misses:
            for access in (os.stat, os.listdir, open):
                with fails(errno.ENOENT):
                    access(fs.path / "models" / miss)
            assert not os.access(fs.path / "models" / miss, os.F_OK)

    miss_all()
    hub.reset_counts()
    miss_all()
    assert hub.count() == 0
    causes = [fs.json("why", fs.path / "models" / miss, check=False)["cause"] for miss in misses]
    assert len(set(causes)) == 3
    assert all(cause in fs.log() for cause in causes)


def test_junk_names_cost_no_call(mount, hub):
    hub.commit("acme/tiny", {"config.json": b"{}"})
    fs = mount()
    os.listdir(fs.model("acme/tiny"))
    hub.reset_counts()
    for folder in (
        "",
        "engines",
        "models",
        "models/acme",
        "models/acme/tiny",
        "models/acme/tiny/main",
    ):
        for junk in (
            b".git",
            b".Trash",
            b".Trash-1000",
            b"\xff\xfe",
            b"a\nb",
            b"%2e%2e",
            b"x" * 600,
        ):
            with fails(errno.ENOENT):
                os.stat(os.path.join(bytes(fs.path / folder), junk))
    assert hub.count() == 0
    assert all(line.startswith(("20", '{"time":"20')) for line in fs.log().splitlines())


def test_an_old_name_that_is_taken_again_leads_to_the_new_repo(mount, hub):
    hub.commit("acme/first", {"which": b"first"})
    hub.rename("acme/first", "acme/renamed")
    fs = mount()
    assert (fs.model("acme/first") / "which").read_text() == "first"
    hub.commit("acme/second", {"which": b"second"})
    hub._repos["acme/first"] = hub.repo("acme/second")
    fs.cli("refresh", "acme/first")
    assert (fs.model("acme/first") / "which").read_text() == "second"
    assert (fs.model("acme/renamed") / "which").read_text() == "first"
