"""The commands, and engines, with objects as their targets."""

import errno
import os
import sqlite3
from contextlib import closing

import pytest

import modelfs
from tests.support.daemons import python_as
from tests.support.readers import MIB, as_user, content, eventually, fails, python, run, settled
from tests.support.recipes import add, builds, recipe
from tests.support.stores import folder

FILES = {"config.json": b"{a}", "data/0.tar": content(5 * MIB), "data/1.tar": content(5 * MIB, 1)}


def fill(bucket):
    for name, data in FILES.items():
        bucket.put(f"run/{name}", data)
    bucket.put("run-2/other", content(8 * MIB))
    return f"{bucket.url}/run"


def rows(fs, field):
    return {row["repo"].split("/", 3)[3]: row[field] for row in fs.json("ls")}


def test_prefetch_pin_and_remove(mount, s3_bucket):
    prefix = fill(s3_bucket)
    fs = mount(config=s3_bucket.config(), limit=16 * MIB)
    top = folder(fs, s3_bucket)
    planned = fs.json("prefetch", prefix, "--dry-run")
    assert [file["path"] for file in planned["files"]] == list(FILES)
    assert fs.json("ls") == []
    assert "1 file, 3 B, fetched 3 B" in fs.cli("prefetch", f"{prefix}/config.json").stdout
    assert "is cached" in fs.json("why", f"{prefix}/config.json")["cause"]
    assert "not cached yet" in fs.json("why", f"{prefix}/data/0.tar")["cause"]
    assert fs.json("pin", f"{prefix}/", "--include", "*.tar")["pinned"]
    assert "3 of its objects cached" in fs.json("why", prefix)["cause"]

    fs.restart()
    assert rows(fs, "pinned") == {f"run/{name}": name != "config.json" for name in FILES}
    with fails(errno.ENOSPC):
        (top / "run-2/other").read_bytes()
    assert fs.json("why", top / "run-2", check=False)["errno"] == "ENOSPC"
    assert len(fs.json("rm", prefix, check=False)["kept"]) == 2
    assert len(fs.json("unpin", f"{prefix}/data")) == 2
    with (top / "run/data/0.tar").open("rb"):
        refused = fs.cli("rm", prefix, check=False)
    assert refused.returncode == 8 and "0.tar: open in" in refused.stderr
    settled(fs)
    assert fs.json("rm", f"{prefix}/data/0.tar")["freed"] >= 5 * MIB
    assert fs.json("ls") == []


def test_a_new_pin_and_refresh_follow_an_overwrite(mount, ais_bucket):
    prefix = fill(ais_bucket)
    fs = mount(config=ais_bucket.config(ttl="1h"))
    fs.cli("pin", f"{prefix}/config.json")
    assert "is up to date" in fs.cli("refresh", prefix).stdout
    ais_bucket.put("run/config.json", b"newer")
    assert fs.json("refresh", prefix)["old_pinned"]
    assert (folder(fs, ais_bucket) / "run/config.json").read_bytes() == b"newer"
    ais_bucket.put("run/data/0.tar", b"changed within the TTL")
    fs.cli("pin", prefix, "--exclude", "data/1.tar")
    assert sorted(row["size"] for row in fs.json("ls") if row["pinned"]) == [5, 22]


def test_path_and_bad_targets(mount, ais_bucket):
    prefix = fill(ais_bucket)
    server = ais_bucket.server
    fs = mount(env={"AIS_ENDPOINT": server.url, "AIS_AUTHN_TOKEN": server.token})
    key = folder(fs, ais_bucket) / "run/config.json"
    assert fs.cli("path", f"{prefix}/config.json").stdout == f"{key}\n"
    assert fs.cli("path", key.parent).stdout == f"{key.parent}\n"
    assert fs.cli("path", f"{prefix}/missing", check=False).returncode == 3
    assert fs.cli("prefetch", "ais://no-bucket", check=False).returncode == 3
    unset = fs.cli("prefetch", "s3://bucket/key", check=False)
    assert unset.returncode == 2 and "no endpoint is set for the store 's3'" in unset.stderr
    assert key.stat().st_size == 3
    fs.stop()
    assert fs.cli("path", "./my model//x/").stdout == "./my model//x/\n"
    with closing(sqlite3.connect(fs.cache / "index.db")) as index:
        assert index.execute("SELECT count(*) FROM revisions").fetchone() == (0,)


def test_an_engine_is_built_from_a_prefix_or_a_key(mount, s3_bucket):
    prefix = fill(s3_bucket)
    fs = mount(config=recipe("upper", include=["config.json"]) + s3_bucket.config())
    engine = add(fs, "upper", prefix)
    source = fs.json("engine", "ls")[0]["repo"]
    assert source == prefix.replace("s3://", "stores/s3/")
    assert f" engine of {source} is " in fs.cli("why", engine).stdout
    assert add(fs, "upper", f"{prefix}/config.json") == engine
    assert fs.json("status")["fetched_bytes"] == 0
    fs.restart()
    assert (engine / "engine").read_bytes() == b"{A}"
    assert fs.json("engine", "ls")[0]["private"]

    s3_bucket.put("run/config.json", b"{b}")
    fs.cli("refresh", prefix)
    assert (add(fs, "upper", prefix) / "engine").read_bytes() == b"{B}"
    fs.cli("engine", "build", engine, "--force")
    assert ((engine / "engine").read_bytes(), builds(fs)) == (b"{A}", 3)
    settled(fs)
    fs.cli("rm", prefix)
    failed = fs.cli("engine", "build", engine, "--force", check=False)
    assert "has changed since this engine was added" in failed.stderr


def test_config_pins_and_repo_rules(mount, ais_bucket):
    prefix = fill(ais_bucket)
    rules = 'allow = ["acme/*"]\n'
    fs = mount(config=f'{rules}pins = ["{prefix}/data"]\n{ais_bucket.config()}')
    eventually(lambda: rows(fs, "pinned") == {"run/data/0.tar": True, "run/data/1.tar": True})
    assert (folder(fs, ais_bucket) / "run/data/0.tar").read_bytes() == FILES["data/0.tar"]
    fs.reload(rules + ais_bucket.config())
    eventually(lambda: not any(rows(fs, "pinned").values()))


def pinned(fs):
    return {key.removeprefix("run/") for key, is_pinned in rows(fs, "pinned").items() if is_pinned}


def test_a_config_pin_on_a_prefix_takes_only_its_own_pins_with_it(mount, local_bucket):
    for name in ("before", "after", "unmatched.txt", "twice", "dropped", "own"):
        local_bucket.put(f"run/{name}", name.encode())
    store, run_ = local_bucket.config(), f"stores/local/{local_bucket.name}/run"
    fs = mount(config=store)

    def configure(*pins):
        fs.reload(f"pins = [{', '.join(pins)}]\n{store}")
        eventually(lambda: all(pin["state"] == "pinned" for pin in fs.json("status")["pins"]))

    for name in ("before", "unmatched.txt"):
        fs.cli("pin", f"{run_}/{name}")
    configure(f'{{ target = "{run_}", exclude = "*.txt" }}', f'"{run_}/twice"')
    fs.cli("pin", f"{run_}/after")
    configure(f'{{ target = "{run_}", exclude = ["*.txt", "dropped"] }}', f'"{run_}/twice"')
    users = {"before", "after", "unmatched.txt"}
    assert pinned(fs) == {*users, "twice", "own"}
    fs.restart()
    configure(f'"{run_}/twice"')
    assert pinned(fs) == {*users, "twice"}
    fs.cli("unpin", f"{run_}/twice")
    assert fs.json("status")["pins"][0]["state"] == "unpinned"


def test_a_prefix_that_an_earlier_version_pinned_goes_with_its_line(mount, local_bucket):
    fill(local_bucket)
    fs, prefix = mount(config=local_bucket.config()), f"stores/local/{local_bucket.name}/run/data"
    fs.cli("pin", prefix.removesuffix("/data"))
    fs.stop()
    with closing(sqlite3.connect(fs.cache / "index.db")) as index, index:
        index.execute("INSERT INTO config_pins VALUES (?1, ?1)", (prefix,))
    fs.start()
    eventually(lambda: pinned(fs) == {"config.json"})


STAT_INSIDE = """
import os, sys
os.chdir(sys.argv[1])
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
for name in sys.stdin:
    try:
        print(os.stat(name.strip()).st_size, flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""


def test_an_outsider_inside_a_store_that_turns_private_learns_no_more(mount, local_bucket):
    fill(local_bucket)
    fs = mount(config=local_bucket.config(public=True))
    with python(STAT_INSIDE, folder(fs, local_bucket) / "run") as outsider:

        def stat(name):
            print(name, file=outsider.stdin, flush=True)
            return outsider.stdout.readline().strip()

        assert stat("config.json") == "3"
        fs.reload(local_bucket.config())
        local_bucket.put("run/new", b"secret")
        assert {stat(name) for name in ("new", "missing", "data")} == {"Permission denied"}
        eventually(lambda: stat("config.json") == "Permission denied")


@pytest.mark.parametrize("event", ["reload", "restart"])
def test_a_store_that_turns_private_closes_its_engines_and_names(mount, local_bucket, event):
    fill(local_bucket)
    public, private = (recipe("upper") + local_bucket.config(public=it) for it in (True, False))
    fs = mount(config=public)
    key = folder(fs, local_bucket) / "run/config.json"
    built = add(fs, "upper", key) / "engine"
    assert run(*as_user(), "cat", built).stdout == b"{A}"
    if event == "reload":
        fs.reload(private)
    else:
        fs.config = private
        fs.restart()
    assert [row["private"] for row in fs.json("ls") + fs.json("engine", "ls")] == [True, True]
    eventually(lambda: b"Permission denied" in run(*as_user(), "cat", built).stderr)
    assert built.read_bytes() == b"{A}"
    fs.reload(public)
    eventually(lambda: run(*as_user(), "cat", key).stdout == b"{a}")


def test_verify_repairs_objects_and_says_what_it_cannot_check(mount, bucket):
    fill(bucket)
    fs = mount(config=bucket.config())
    fs.cli("prefetch", folder(fs, bucket) / "run")
    hashed = bucket.kind == "ais"
    assert fs.json("verify")["size_only"] == (0 if hashed else 3)
    assert ("only the size" in fs.cli("verify").stdout) != hashed
    [cached] = fs.cache.glob("blobs/**/*-3")
    cached.write_bytes(b"{x}" if hashed else b"{")
    [bad] = fs.json("verify", "--repair")["bad"]
    key = folder(fs, bucket) / "run/config.json"
    assert bad["repaired"] and bad["paths"] == [str(key.relative_to(fs.path))]
    assert key.read_bytes() == b"{a}"


def test_top_and_usage_name_objects_to_those_who_may_read_them(mount, ais_bucket, public_tmp):
    ais_bucket.put("a@b/100%.bin", b"data")
    fs = mount(config=ais_bucket.config())
    key = folder(fs, ais_bucket) / "a@b/100%.bin"
    outsider = [*python_as("user", public_tmp), "-m", "modelfs"]
    with key.open("rb"):
        [holder] = fs.json("top")["holders"]
        assert holder["name"] == f"{key.relative_to(fs.path)}@{fs.json('ls')[0]['commit']}"
        assert "a@b/100%.bin" in fs.cli("top").stdout
        eventually(lambda: ais_bucket.name in fs.cli("usage").stdout)
        for command in ("top", "usage", "ls", "status"):
            seen = run("env", f"MODELFS_MOUNT={fs.path}", *outsider, command, "--json")
            assert seen.returncode == 0 and ais_bucket.name.encode() not in seen.stdout


def test_the_python_api_takes_objects(mount, s3_bucket, monkeypatch):
    prefix = fill(s3_bucket)
    fs = mount(config=recipe("upper", include=["config.json"]) + s3_bucket.config())
    monkeypatch.setenv("MODELFS_MOUNT", str(fs.path))
    top, steps = folder(fs, s3_bucket) / "run", []
    assert modelfs.path(prefix) == modelfs.path(top, named=True) == top
    assert (
        modelfs.prefetch(prefix, exclude="data/1.tar", progress=lambda *it: steps.append(it)) == top
    )
    assert steps[-1] == (5 * MIB + 3,) * 2
    assert modelfs.pin(f"{prefix}/config.json").read_bytes() == b"{a}"
    assert rows(fs, "pinned") == {"run/config.json": True, "run/data/0.tar": False}
    assert "engine" in os.listdir(modelfs.engine("upper", prefix, build=True))
