"""What a builder leaves behind is measured, taken over and removed without being trusted."""

import os
import subprocess
import threading
from contextlib import suppress

import pytest

from modelfs.engines import outputs
from modelfs.errors import ModelfsError
from tests.support.daemons import hand_over, python_as
from tests.support.readers import MIB, NOBODY


@pytest.fixture
def work(public_tmp):
    for name in ("in", "out", "tmp"):
        (public_tmp / "work" / name).mkdir(parents=True)
    return public_tmp / "work"


@pytest.fixture
def secret(public_tmp):
    """A file outside the build, which must stay as it is."""
    (path := public_tmp / "outside/secret").parent.mkdir()
    path.write_bytes(bytes(MIB))
    path.chmod(0o400)
    yield path
    assert (path.stat().st_mode & 0o7777, path.stat().st_size) == (0o400, MIB)


def bury(folder, depth, data):
    """Write a file deeper than any path or Python's stack can reach."""
    here = os.open(folder, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("deep", dir_fd=here)
        here, above = os.open("deep", os.O_RDONLY, dir_fd=here), here
        os.close(above)
    with open(os.open("file", os.O_CREAT | os.O_WRONLY, dir_fd=here), "wb") as file:
        file.write(data)
    os.close(here)


def test_usage_counts_allocated_bytes_once_and_follows_no_link(work, secret):
    os.link(secret, work / "in/input")
    (work / "out/a").write_bytes(bytes(MIB))
    os.link(work / "out/a", work / "out/same")
    (work / "tmp/b").write_bytes(bytes(MIB))
    (work / "tmp/folder").symlink_to(secret.parent)
    (work / "tmp/sparse").touch()
    os.truncate(work / "tmp/sparse", 100 * MIB)
    assert 2 * MIB <= outputs.usage(work) < 2.1 * MIB
    assert outputs.usage(work / "absent") == 0


def test_usage_keeps_its_way_while_folders_move(work):
    for number in range(20):
        (work / f"out/{number}").write_bytes(bytes(MIB))
    (work / "out/a/moving/inner").mkdir(parents=True)
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            os.rename(work / "out/a/moving", work / "out/moving")
            os.rename(work / "out/moving", work / "out/a/moving")

    (builder := threading.Thread(target=churn)).start()
    try:
        assert {outputs.usage(work) // MIB for _ in range(300)} == {20}
    finally:
        stop.set()
        builder.join()


def test_any_depth_is_measured_refused_and_cleared(work):
    bury(work / "out", 1500, bytes(8 * MIB))
    try:
        assert outputs.usage(work) >= 8 * MIB
        with pytest.raises(ModelfsError, match="path of over"):
            outputs.collect(work / "out", [])
    finally:
        outputs.clear(work)
    assert not work.exists()


def test_a_daemon_that_is_not_root_copes_with_closed_folders(work, public_tmp):
    (work / "out/a/b").mkdir(parents=True)
    (work / "out/a/b/file").write_bytes(bytes(MIB))
    script = """if True:
        import pathlib, sys
        from modelfs.engines import outputs
        work = pathlib.Path(sys.argv[1])
        def close():
            for name in ("out/a/b/file", "out/a/b", "out/a", "out"):
                (work / name).chmod(0)
            return work
        print(outputs.usage(close()) >> 20)
        print(*(len(f.read_bytes()) for f in outputs.collect(close() / "out", []).values()))
        outputs.clear(close())
    """
    command = [*python_as("user", public_tmp), "-c", script, work]
    hand_over("user", public_tmp)
    assert subprocess.check_output(command, cwd="/", text=True).split() == ["1", str(MIB)]
    assert not work.exists()


def test_collect_takes_over_files_and_resolves_links_among_them(work):
    out = work / "out"
    (out / "sub/empty").mkdir(parents=True)
    (real := out / "sub/é.plan").write_text("x")
    with suppress(PermissionError):
        os.chown(real, NOBODY, NOBODY)
    real.chmod(0o4711)
    os.link(real, out / "hard")
    links = {"relative": "sub/é.plan", "absolute": real, "sub/chain": "../../out/relative"}
    for name, target in links.items():
        (out / name).symlink_to(target)
    files = outputs.collect(out, ["*.plan", "hard"])
    assert files == {"hard": out / "hard", **dict.fromkeys(["sub/é.plan", *links], real)}
    assert (real.stat().st_uid, real.stat().st_mode & 0o7777) == (os.geteuid(), 0o644)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda bad, secret: bad.symlink_to(secret), "bad is a link"),
        (lambda bad, _: bad.symlink_to("../../outside/secret"), "bad is a link"),
        (lambda bad, _: bad.symlink_to("../tmp/../out/good"), "bad is a link"),
        (lambda bad, _: bad.symlink_to("absent"), "bad is a link"),
        (lambda bad, _: bad.symlink_to("bad"), "bad is a link"),
        (lambda bad, _: bad.symlink_to("."), "bad is a link"),
        (lambda bad, secret: os.link(secret, bad), "bad is a hard link"),
        (lambda bad, _: os.mkfifo(bad), "bad is a special file"),
        (lambda bad, _: bad.with_name("bad\udcff\n").touch(), r"bad\xff\n has a name"),
    ],
)
def test_collect_names_what_it_refuses(work, secret, make, words):
    (work / "out/good").touch()
    make(work / "out/bad", secret)
    with pytest.raises(ModelfsError) as caught:
        outputs.collect(work / "out", [])
    assert words in str(caught.value)


def test_collect_wants_every_declared_output(work):
    (work / "out/folder.plan").mkdir()
    with pytest.raises(ModelfsError, match="wrote no file"):
        outputs.collect(work / "out", [])
    (work / "out/config.json").touch()
    with pytest.raises(ModelfsError, match=r"did not write \*\.plan \(it wrote config\.json\)"):
        outputs.collect(work / "out", ["config.json", "*.plan"])


def test_clear_leaves_inputs_and_link_targets_alone(work, secret):
    os.link(secret, work / "in/input")
    (work / "out/folder").symlink_to(secret.parent)
    os.mkfifo(work / "tmp/pipe")
    for _ in range(2):
        outputs.clear(work)
        assert not work.exists()
    work.symlink_to(secret.parent)
    outputs.clear(work)
    assert not work.is_symlink()
    assert secret.stat().st_nlink == 1
