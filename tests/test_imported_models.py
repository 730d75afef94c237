"""Imports where they meet the rest: hub/, engines, `deny`, `doctor` and `top`."""

import pytest

from tests.support.readers import absent, settled
from tests.support.recipes import add, recipe
from tests.test_import import QUICK, is_public, listed, read, write

PART = {"config.json": b"config"}


@pytest.fixture
def snapshot(tmp_path):
    """Makes a repo's folder of a Hugging Face cache."""

    def make(repo, commit):
        folder = tmp_path / "cache" / f"models--{repo.replace('/', '--')}"
        write(folder / "snapshots" / commit, PART)
        return write(folder, {"refs/main": commit.encode()})

    return make


def test_hub_stops_saying_that_a_file_is_missing_once_the_commit_is_whole(mount, hub, snapshot):
    commit = hub.commit("acme/tiny", PART | {"generation_config.json": b"more"})
    fs = mount(config=QUICK)
    fs.cli("import", snapshot("acme/tiny", commit))
    missing = fs.path / "hub/models--acme--tiny/.no_exist" / commit / "generation_config.json"
    hub.stop()
    assert missing.is_file()
    hub.start()
    fs.cli("refresh", "acme/tiny")
    assert absent(missing)


def test_a_load_by_name_begins_with_the_whole_commit(mount, hub, snapshot):
    commit = hub.commit("acme/tiny", PART | {"model.safetensors": b"more"})
    fs = mount()
    fs.cli("import", snapshot("acme/tiny", commit))
    assert (fs.path / "hub/models--acme--tiny/refs/main").read_text() == commit
    settled(fs)
    assert listed(fs, "imported") == [(False,)]


def test_the_hub_never_hears_the_name_of_a_folder(mount, hub, tmp_path):
    fs, commits = mount(), []
    for text in (b"first", b"second"):
        source = write(tmp_path / "run", {"config.json": text})
        commits += fs.json("import", source, "--name", "me/plan", "--public")["models"]
    snapshots = fs.path / "hub/models--me--plan/snapshots"
    assert read(snapshots / commits[0]["commit"]) == {"config.json": b"first"}
    assert hub.count() == 0


def test_doctor_asks_the_hub_about_no_import_and_no_blocked_repo(mount, hub, tmp_path):
    hub.commit("acme/bad", PART)
    fs = mount(config="")
    fs.cli("prefetch", "acme/bad")
    fs.cli("import", write(tmp_path / "run", PART), "--name", "me/plan", "--public")
    fs.reload('deny = ["acme"]')
    hub.reset_counts()
    fs.cli("doctor", check=False)
    assert [request.repo for request in hub.requests] == ["openai-community/gpt2"]


def test_closing_an_import_closes_its_engines_and_no_others(mount, hub, tmp_path):
    hub.commit("acme/tiny", {"config.json": b"theirs"})
    fs, source = mount(config=recipe("upper")), write(tmp_path / "run", PART)
    fs.cli("import", source, "--name", "acme/tiny@mine", "--public")
    theirs, mine = (add(fs, "upper", f"acme/tiny@{rev}") / "engine" for rev in ("main", "mine"))
    assert is_public(theirs) and is_public(mine)
    fs.cli("import", source, "--name", "acme/tiny@mine")
    assert is_public(theirs) and not is_public(mine)


def test_an_engine_of_an_import_still_builds_once_the_hub_has_confirmed_it(mount, hub, snapshot):
    fs = mount(config=QUICK + recipe("upper"))
    fs.cli("import", snapshot("acme/tiny", hub.commit("acme/tiny", PART)))
    hub.stop()
    engine = add(fs, "upper")
    hub.start()
    fs.cli("refresh", "acme/tiny")
    assert (engine / "engine").read_bytes() == b"CONFIG"


def test_one_repo_in_two_letter_cases_is_imported_once(mount, snapshot, tmp_path):
    fs, commit = mount(env={"HF_HUB_OFFLINE": "1"}), "a" * 40
    for name in ("Acme/Tiny", "acme/tiny"):
        fs.cli("import", snapshot(name, commit))
        fs.cli("import", write(tmp_path / "run", {"w": b"w"}), "--name", f"{name}@mine")
    assert read(fs.model("acme/tiny", commit)) == PART and len(fs.json("ls")) == 2
    settled(fs)
    fs.cli("rm", "acme/tiny")
    assert (fs.json("ls"), fs.json("status")["reserved"]) == ([], 0)


@pytest.mark.parametrize("known", [False, True])
def test_the_path_of_an_import_under_an_old_name_needs_no_network(mount, hub, snapshot, known):
    commit = hub.commit("gpt2", PART)
    hub.rename("gpt2", "acme/gpt2")
    fs = mount(config='open_timeout = "0.3s"')
    if known:
        fs.cli("path", f"gpt2@{commit}")
    fs.cli("import", snapshot("gpt2", commit))
    path = fs.cli("path", "gpt2").stdout.strip()
    hub.stop()
    assert read(fs.path / path) == PART and "acme/gpt2" in path


def test_a_blocked_repo_is_not_imported(mount, hub, snapshot):
    fs = mount(config='allow = ["acme"]\ndeny = ["acme/bad"]')
    for repo in ("acme/bad", "acme/good", "other/any"):
        cache = snapshot(repo, "a" * 40).parent
    done = fs.cli("import", cache, check=False)
    assert done.returncode == 4 and done.stderr.count("list covers") == 2
    assert (listed(fs, "repo"), hub.count()) == ([("acme/good",)], 0)


def test_top_says_what_room_an_import_holds(mount, snapshot):
    fs = mount()
    fs.cli("import", snapshot("acme/tiny", "a" * 40))
    [holder] = fs.json("top")["holders"]
    assert holder == {
        "name": f"acme/tiny@{'a' * 40}",
        "process": "an import",
        "files": 1,
        "size": 6,
    }
