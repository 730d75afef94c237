"""An engine's path: what names it, when it is built, and how long it stays."""

import errno
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.readers import (
    MIB,
    absent,
    as_user,
    content,
    eventually,
    fails,
    python,
    run,
    settled,
)
from tests.support.recipes import UPPER, add, builds, recipe, states

FILES = {"config.json": b"config", "model.safetensors": content(6 * MIB)}
NONCE = 'head -c 16 /dev/urandom > "$2/engine"'
PAST_LEASE = 1.2


def sized(mib):
    return f'head -c {mib}M /dev/urandom > "$2/engine"'


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", FILES | {"pytorch_model.bin": b"other format"})


def test_add_builds_nothing_and_the_first_read_builds_once(mount, hub, commit):
    script = f'sleep 0.5; {UPPER}; mkdir "$2/sub"; ls "$1" > "$2/sub/inputs"'
    fs = mount(config=recipe("upper", script))
    path = add(fs, "upper")
    assert path.parent == fs.path / "engines"
    assert (hub.sent(), states(fs)) == (0, {path.name: "not built"})
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: (path / "engine").read_bytes(), range(8))) == {b"CONFIG"}
    assert (builds(fs), states(fs)) == (1, {path.name: "built"})
    assert os.listdir(path) == ["engine", "modelfs-manifest.json", "sub"]
    assert (path / "sub/inputs").read_text().split() == sorted(FILES)
    assert hub.sent("pytorch_model.bin") == fs.json("status")["served_reads"] == 0
    manifest = json.loads((path / "modelfs-manifest.json").read_text())
    assert (manifest["hash"], manifest["commit"]) == (path.name, commit)
    assert manifest["tools"]["builder"] == "1.0"
    assert run(*as_user(), "cat", path / "engine").stdout == b"CONFIG"


def test_by_name_is_a_relative_link_that_needs_no_command(mount, hub):
    hub.rename("tiny", "acme/tiny")
    fs = mount(config=recipe("upper"))
    by_name = fs.path / "engines/by-name/upper"
    target = os.readlink(by_name / "acme/tiny/main")
    assert builds(fs) == 0
    assert target == f"../../../../{add(fs, 'upper').name}"
    for spelling in ("acme/tiny/main", "acme/tiny@main", "tiny/main", "tiny@main"):
        assert (by_name / spelling / "engine").read_bytes() == b"CONFIG"
    assert builds(fs) == 1
    assert fs.cli("path", by_name / "acme/tiny/main").stdout.strip() == str(add(fs, "upper"))


def test_by_name_holds_still_while_in_use_and_follows_refresh(mount, hub):
    fs = mount(config='branch_ttl = "0s"\n' + recipe("upper"))
    engine = fs.path / "engines/by-name/upper/acme/tiny/main/engine"
    assert engine.read_bytes() == b"CONFIG"
    hub.commit("acme/tiny", {"config.json": b"second"})
    time.sleep(PAST_LEASE)
    assert engine.read_bytes() == b"CONFIG"
    fs.cli("refresh", "acme/tiny")
    assert engine.read_bytes() == b"SECOND"


def test_unknown_names_are_enoent(mount, hub):
    fs = mount(config=recipe("upper"))
    for path in ("0" * 64, "junk", "by-name/typo", "by-name/upper/.git"):
        with fails(errno.ENOENT):
            os.stat(fs.path / "engines" / path)
    assert hub.count() == 0
    with fails(errno.ENOENT):
        os.stat(fs.path / "engines/by-name/upper/acme/typo/main")


def test_the_hash_follows_content_options_and_tools_and_nothing_else(mount, hub):
    hub.commit("other/copy", FILES | {"pytorch_model.bin": b"not an input"}, branch="v2")
    hub.commit("acme/tuned", FILES | {"model.safetensors": content(6 * MIB, 1)})
    options = {"options": {"batch": 8, "fast": False, "threads": 1}, "ignore": ["threads"]}
    config = recipe("upper", UPPER, "{batch}", "{fast}", "{threads}", **options)
    fs, like = mount(config=config), mount(config=config)
    base = add(fs, "upper").name
    assert {
        add(like, "upper").name,
        add(fs, "upper", "other/copy@v2").name,
        add(fs, "upper", "acme/tiny", "fast=no", "batch=08", "threads=4").name,
    } == {base}
    upgraded = mount(config=config.replace('"1.0"', '"1.0.1"'))
    different = [
        base,
        add(fs, "upper", "acme/tuned").name,
        add(fs, "upper", "acme/tiny", "batch=9").name,
        add(upgraded, "upper").name,
    ]
    assert len(set(different)) == 4


def test_an_old_hash_is_never_built_with_new_tools(mount):
    fs = mount(config=recipe("upper"))
    old = add(fs, "upper")
    (old / "engine").read_bytes()
    fs.config = recipe("upper", version="2.0")
    fs.restart()
    assert (old / "engine").read_bytes() == b"CONFIG"
    fs.cli("rm", old)
    with fails(errno.EIO):
        (old / "engine").read_bytes()
    why = fs.json("why", old, check=False)
    assert "'1.0'" in why["cause"] and "'2.0'" in why["cause"]
    new = fs.path / why["remedy"].split()[-1]
    assert (new / "engine").read_bytes() == b"CONFIG"
    assert new == add(fs, "upper") != old and builds(fs) == 2


def test_option_values_stay_one_argument_of_plain_text(mount):
    fs = mount(config=recipe("say", 'printf %s "$3" > "$2/engine"', "{text}", options={"text": ""}))
    text = "a b; $(id) `id` {out} 'q\" é=1"
    assert (add(fs, "say", "acme/tiny", f"text={text}") / "engine").read_text() == text


def test_a_wrong_recipe_or_option_lists_the_right_ones(mount, hub):
    fs = mount(config=recipe("upper", UPPER, "{batch}", options={"batch": 8}))
    for words, listed in [
        (["typo", "acme/tiny"], "upper"),
        (["upper", "acme/tiny", "-o", "typo=1"], "batch"),
        (["upper", "acme/tiny", "-o", "batch=many"], "batch"),
    ]:
        done = fs.cli("engine", "add", *words, check=False)
        assert (done.returncode, done.stdout) == (2, "") and listed in done.stderr
    assert hub.count() == 0


def test_stages_are_cached_on_their_own(mount):
    second = 'cat "$1"/* > "$2/final"; echo "$3" >> "$2/final"'
    config = recipe("upper") + recipe("tag", second, "{tag}", input="upper", options={"tag": "a"})
    fs = mount(config=config)
    assert (add(fs, "tag") / "final").read_text() == "CONFIGa\n"
    assert (add(fs, "tag", "acme/tiny", "tag=b") / "final").read_text() == "CONFIGb\n"
    assert (add(fs, "upper") / "engine").read_text() == "CONFIG"
    assert builds(fs) == 3
    assert fs.cli("engine", "forget", add(fs, "upper"), check=False).returncode == 8


def test_a_spec_outlives_rm_and_restarts_until_it_is_forgotten(mount, hub):
    fs = mount(config=recipe("upper"))
    path = add(fs, "upper")
    fs.cli("engine", "build", path.name[:12])
    fs.kill()
    hub.stop()
    assert (fs.restart().path / "engines" / path.name / "engine").read_bytes() == b"CONFIG"
    hub.start()
    hub.commit("acme/tiny", {"config.json": b"moved on"})
    assert fs.json("rm", path)["freed"] > 0
    fs.cli("rm", "acme/tiny")
    fs.restart()
    assert (path / "engine").read_bytes() == b"CONFIG"
    assert builds(fs) == 2
    fs.cli("engine", "forget", path)
    fs.restart()
    assert absent(path) and states(fs) == {}


def test_force_builds_again_unless_the_engine_is_open(mount):
    fs = mount(config=recipe("nonce", NONCE))
    path = add(fs, "nonce")
    with (path / "engine").open("rb") as file:
        first = file.read()
        fs.cli("engine", "build", path)
        assert fs.cli("engine", "build", "--force", path, check=False).returncode == 8
        assert builds(fs) == 1
    fs.cli("engine", "build", "--force", path)
    assert (path / "engine").read_bytes() != first
    fs.cli("engine", "forget", path)
    assert not any(name.startswith("built") for name in os.listdir(fs.cache / "blobs"))


@pytest.mark.parametrize("script", [UPPER, NONCE], ids=["same bytes", "other bytes"])
def test_an_open_folder_never_gets_the_bytes_of_another_build(mount, script):
    fs = mount(config=recipe("mine", script))
    path = add(fs, "mine")
    folder = os.open(path, os.O_RDONLY)
    try:
        fs.cli("rm", path)
        if script == UPPER:
            with open(os.open("engine", os.O_RDONLY, dir_fd=folder)) as file:
                assert file.read() == "CONFIG"
        else:
            with fails(errno.ESTALE):
                os.open("engine", os.O_RDONLY, dir_fd=folder)
    finally:
        os.close(folder)
    assert (path / "engine").read_bytes() and builds(fs) == 2


def test_what_is_not_reusable_serves_one_load(mount):
    fs = mount(config='branch_hold = "2s"\n' + recipe("nonce", NONCE, reusable=False))
    engine = add(fs, "nonce") / "engine"
    first = engine.read_bytes()
    assert engine.read_bytes() == first
    time.sleep(2.5)
    assert (second := engine.read_bytes()) != first
    fs.restart()
    assert engine.read_bytes() != second
    assert fs.cli("pin", engine.parent, check=False).returncode == 2


def test_crawlers_start_no_build(mount, hub):
    fs = mount(
        config='branch_ttl = "0s"\nbranch_hold = "0s"\n' + recipe("upper") + recipe("nonce", NONCE)
    )
    built = fs.path / "engines/by-name/upper/acme/tiny/main"
    (built / "engine").read_bytes()
    add(fs, "nonce")
    os.readlink(fs.path / "engines/by-name/nonce/acme/tiny/main")
    name = built.resolve().name
    hub.commit("acme/tiny", {"config.json": b"moved on"})
    time.sleep(PAST_LEASE)
    for command in (["find"], ["du"], ["ls", "-lRF"], ["find", "-L"]):
        assert run(*command, fs.path).returncode == 0
    assert sorted(os.listdir(fs.path / "engines")) == sorted([name, "by-name"])
    assert builds(fs) == 1


def test_a_build_goes_on_when_its_readers_are_killed_and_its_log_can_be_followed(mount):
    fs = mount(config=recipe("slow", f"echo one; sleep 2; echo two; {UPPER}"))
    path = add(fs, "slow")
    with python("import sys; open(sys.argv[1])", path / "engine") as reader:
        eventually(lambda: builds(fs))
        reader.kill()
        reader.wait()
    assert states(fs) == {path.name: "building"}
    assert fs.cli("rm", "acme/tiny", check=False).returncode == 8
    assert fs.cli("engine", "log", "-f", path).stdout == "one\ntwo\n"
    assert states(fs) == {path.name: "built"}
    assert fs.restart().cli("engine", "log", path).stdout == "one\ntwo\n"


@pytest.mark.parametrize("at_once", [1, 2])
def test_builds_queue(mount, at_once):
    script = 'date +%s.%N > "$2/times"; sleep 1; date +%s.%N >> "$2/times"'
    fs = mount(config=f"builds = {at_once}\n" + recipe("slow", script, "{n}", options={"n": 0}))
    paths = [add(fs, "slow", "acme/tiny", f"n={n}") for n in range(3)]
    with ThreadPoolExecutor(3) as pool:
        spans = list(pool.map(lambda p: list(map(float, (p / "times").read_text().split())), paths))
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == at_once


def test_300_waiters_block_neither_cached_reads_nor_the_builder(mount):
    fs = mount(start=False)
    script = f'sleep 3; cat "{fs.model("acme/tiny")}/pytorch_model.bin" > "$2/engine"'
    fs.config = recipe("slow", script)
    path = add(fs.start(), "slow") / "engine"
    with ThreadPoolExecutor(300) as pool:
        waiters = [pool.submit(path.read_bytes) for _ in range(300)]
        eventually(lambda: builds(fs))
        assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"config"
        assert not any(waiter.done() for waiter in waiters)
        assert {waiter.result() for waiter in waiters} == {b"other format"}


def test_engines_and_models_share_the_limit(mount, hub):
    hub.commit("acme/large", {"model.safetensors": content(45 * MIB)})
    fs = mount(limit="60MiB", config=recipe("big", f'{sized(20)}; echo x > "$2/small"'))
    path, large = add(fs, "big"), fs.model("acme/large") / "model.safetensors"
    with (path / "small").open(), fails(errno.ENOSPC):  # one open file keeps the engine whole
        large.open()
    fs.cli("pin", path)
    with fails(errno.ENOSPC):
        large.open()
    fs.cli("unpin", path)
    assert len(large.read_bytes()) == 45 * MIB
    assert states(fs) == {path.name: "not built"}
    assert len((path / "engine").read_bytes()) == 20 * MIB
    settled(fs)
    assert fs.disk_usage() <= 60 * MIB and fs.json("status")["reserved"] == 0


def test_a_model_goes_before_an_older_engine_that_is_slower_to_get_back(mount, hub):
    for name in "ab":
        hub.commit(f"acme/{name}", {"model.safetensors": content(25 * MIB, name)})
    fs = mount(limit="55MiB", config=recipe("slow", f"sleep 3; {sized(5)}"))
    path = add(fs, "slow")
    (path / "engine").read_bytes()
    (fs.model("acme/a") / "model.safetensors").read_bytes()
    time.sleep(1)
    (fs.model("acme/b") / "model.safetensors").read_bytes()
    assert states(fs) == {path.name: "built"}
    assert {model["repo"] for model in fs.json("ls") if model["cached"]} == {"acme/b"}


def test_the_cap_on_the_number_of_engines(mount):
    fs = mount(config="max_engines = 2\n" + recipe("upper", UPPER, "{n}", options={"n": 0}))
    first, second, third, fourth = (add(fs, "upper", "acme/tiny", f"n={n}") for n in range(4))
    with (first / "engine").open():
        (second / "engine").read_bytes()
        with (third / "engine").open():
            assert [states(fs)[p.name] for p in (first, second)] == ["built", "not built"]
            with fails(errno.ENOSPC):
                (fourth / "engine").open()


def test_an_engine_of_a_private_model_is_private(mount, hub):
    hub.commit("acme/secret", {"config.json": b"secret"}, private=True)
    hub.granted.add("hf_token")
    fs = mount(env={"HF_TOKEN": "hf_token"}, config=recipe("upper"))
    path = add(fs, "upper", "acme/secret")
    link = fs.path / "engines/by-name/upper/acme/secret/main"
    for built in (0, 1):
        for folder in (path, link):
            assert b"Permission denied" in run(*as_user(), "cat", folder / "engine").stderr
        assert builds(fs) == built
        assert (link / "engine").read_bytes() == b"SECRET"
    seen = run(*as_user(), "find", fs.path / "engines").stdout.decode()
    assert "upper" in seen and "secret" not in seen and path.name not in seen


def test_an_engine_closes_when_its_model_turns_private(mount, hub):
    hub.granted.add("hf_token")
    fs = mount(env={"HF_TOKEN": "hf_token"}, config=recipe("upper"))
    engine = add(fs, "upper") / "engine"
    assert run(*as_user(), "cat", engine).stdout == b"CONFIG"
    hub.repo("acme/tiny").private = True
    fs.cli("refresh", "acme/tiny")
    assert b"Permission denied" in run(*as_user(), "cat", engine).stderr


def test_an_engine_that_only_just_fits_is_kept(mount):
    fs = mount(limit="64MiB", config=recipe("big", sized(55)))
    assert (add(fs, "big") / "engine").stat().st_size == 55 * MIB


def test_a_queue_of_builds_does_not_crowd_out_the_one_that_runs(mount, hub):
    for name in "abc":
        hub.commit(f"acme/{name}", {"model.safetensors": content(18 * MIB, name)})
    fs = mount(limit="64MiB", config=recipe("big", f"sleep 0.5; {sized(15)}"))
    paths = [add(fs, "big", f"acme/{name}") / "engine" for name in "abc"]
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda path: len(path.read_bytes()), paths)) == {15 * MIB}
    assert builds(fs) == 3


def test_each_new_engine_reaches_its_reader_under_a_cap_of_one(mount):
    config = recipe("nonce", NONCE, "{n}", options={"n": 0})
    config += recipe("copy", 'cp "$1/engine" "$2"', input="nonce")
    fs = mount(config="max_engines = 1\nbuilds = 4\n" + config)
    paths = [add(fs, "nonce", "acme/tiny", f"n={n}") / "engine" for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda path: path.read_bytes(), paths))) == builds(fs) == 4
    assert len((add(fs, "copy") / "engine").read_bytes()) == 16
    assert list(states(fs).values()).count("built") == 1
