"""The commands, and engines, with objects as their targets."""

import errno
import sqlite3
from contextlib import closing

from tests.support.readers import MIB, content, eventually, fails, settled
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
