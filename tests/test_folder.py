"""A model's path is an ordinary, read-only folder."""

import errno
import fcntl
import mmap
import os
import stat
import sys
import time

import pytest

from tests.support.hub import Stall
from tests.support.readers import MIB, as_user, content, eventually, fails, run, settled, sha

WEIGHTS = content(20 * MIB + 12345)
FILES = {
    "config.json": b"{}",
    "model.safetensors": WEIGHTS,
    "empty": b"",
    "code/modeling.py": b"ANSWER = 42\n",
    "code/é +%20#?.txt": b"odd name",
}

both_paths = pytest.mark.parametrize("passthrough", [True, False], ids=["passthrough", "served"])


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.commit("acme/tiny", FILES)


def by_read(path):
    return path.read_bytes()


def copy(view):
    """Faults the pages in without the interpreter lock, which the loopback Hub needs."""
    sha(view)
    return view[:]


def by_shared_map(path):
    with path.open("rb") as file:
        return copy(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ))


def by_private_map(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        data = copy(view)
        view[:5] = b"dirty"
        return data


def by_direct_io(path):
    buffer, data = mmap.mmap(-1, 3 * MIB), b""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            data += buffer[:size]
    return data


@both_paths
@pytest.mark.parametrize("read", [by_read, by_shared_map, by_private_map, by_direct_io])
def test_every_way_of_reading_gives_the_bytes_cold_and_warm(mount, read, passthrough):
    path = mount(passthrough=passthrough).model("acme/tiny") / "model.safetensors"
    assert read(path) == WEIGHTS
    assert read(path) == WEIGHTS
    assert by_read(path) == WEIGHTS


def test_files_are_regular_with_true_sizes_and_plain_modes(mount, hub):
    folder = mount().model("acme/tiny")
    for name, data in FILES.items():
        found = (folder / name).lstat()
        assert (found.st_mode, found.st_size) == (stat.S_IFREG | 0o644, len(data))
        assert (folder / name).resolve().is_relative_to(folder.resolve())
    assert folder.lstat().st_mode == (folder / "code").lstat().st_mode == stat.S_IFDIR | 0o755
    assert hub.sent() == 0


@both_paths
def test_cp_copies_the_folder_cold(mount, tmp_path, passthrough):
    done = run("cp", "-r", mount(passthrough=passthrough).model("acme/tiny"), tmp_path / "copy")
    assert (done.returncode, done.stderr) == (0, b"")
    assert {name: (tmp_path / "copy" / name).read_bytes() for name in FILES} == FILES


def test_another_user_can_copy_to_the_same_place_twice(mount, public_tmp):
    source, target = mount().model("acme/tiny") / "config.json", public_tmp / "theirs"
    target.mkdir()
    os.chown(target, 65534, 65534)
    for _ in range(2):
        assert run(*as_user(), "cp", "--preserve=mode", source, target).returncode == 0
    assert (target / "config.json").read_bytes() == b"{}"


def test_writes_get_erofs_and_why_says_so(mount):
    fs = mount()
    folder = fs.model("acme/tiny")
    for write in (
        lambda: (folder / "new").write_text("x"),
        lambda: (folder / "config.json").write_text("x"),
        lambda: (folder / "config.json").unlink(),
        lambda: (folder / "config.json").chmod(0o600),
        lambda: (folder / "sub").mkdir(),
    ):
        with fails(errno.EROFS):
            write()
    assert "EROFS" in fs.cli("why", folder / "config.json").stdout


def test_python_imports_a_module_from_the_mount(mount):
    code = mount().model("acme/tiny") / "code"
    script = (
        f"import sys; sys.path.insert(0, {str(code)!r}); import modeling; print(modeling.ANSWER)"
    )
    assert run(sys.executable, "-c", script).stdout == b"42\n"


def test_a_lock_excludes_others_across_spellings_and_the_end_of_the_download(mount, commit):
    fs = mount()
    with (fs.model("acme/tiny") / "model.safetensors").open("rb") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        assert first.read() == WEIGHTS
        with (
            (fs.model("acme/tiny", commit) / "model.safetensors").open("rb") as second,
            fails(errno.EAGAIN),
        ):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_stat_is_the_same_after_a_download_a_restart_and_a_removal(mount):
    fs = mount()
    path = fs.model("acme/tiny") / "model.safetensors"

    def identity():
        found = path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_mode

    before, folder = identity(), path.parent.stat().st_ino
    with path.open("rb") as cold:
        cold.read()
        with path.open("rb") as warm:
            assert os.fstat(warm.fileno()).st_ino == os.fstat(cold.fileno()).st_ino == before[0]
        assert identity() == before
        assert {entry.name: entry.inode() for entry in os.scandir(path.parent)}[
            path.name
        ] == before[0]
    fs.restart()
    assert (identity(), path.parent.stat().st_ino) == (before, folder)
    fs.cli("rm", "acme/tiny")
    fs.restart()
    assert identity() == before


def test_a_bind_mount_of_one_model_works_even_after_rm(mount, tmp_path):
    fs = mount()
    assert run("mount", "--bind", fs.model("acme/tiny"), tmp_path).returncode == 0
    try:
        assert (tmp_path / "code/modeling.py").read_bytes() == FILES["code/modeling.py"]
        fs.cli("rm", "acme/tiny")
        assert (tmp_path / "model.safetensors").read_bytes() == WEIGHTS
        assert [model["repo"] for model in fs.json("ls")] == ["acme/tiny"]
    finally:
        run("umount", "-l", tmp_path)


def test_complete_files_never_cross_the_daemon(mount):
    fs = mount()
    path = fs.model("acme/tiny") / "model.safetensors"
    assert fs.json("status")["read_path"] == "passthrough"
    with path.open("rb") as served:
        assert served.read() == WEIGHTS
        reads = fs.json("status")["served_reads"]
        os.posix_fadvise(served.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert by_read(path) == by_shared_map(path) == by_direct_io(path) == WEIGHTS
        assert fs.json("status")["served_reads"] == reads > 0


def test_a_served_handle_can_be_reopened_through_proc(mount):
    with (mount().model("acme/tiny") / "model.safetensors").open("rb") as served:
        served.read()
        for _ in range(3):
            with open(f"/proc/self/fd/{served.fileno()}", "rb") as again:
                assert again.read() == WEIGHTS


def test_without_passthrough_a_second_load_comes_from_the_page_cache(mount):
    fs = mount(passthrough=False)
    path = fs.model("acme/tiny") / "model.safetensors"
    by_read(path)
    status = fs.json("status")
    assert status["read_path"] == "served" and "turned off" in status["read_path_reason"]

    def reads_of_a_load():
        before = fs.json("status")["served_reads"]
        assert by_read(path) == WEIGHTS
        return fs.json("status")["served_reads"] - before

    # The kernel may reclaim pages at any time, but not before every load.
    assert any(reads_of_a_load() == 0 for _ in range(3))


def test_reads_stream_before_the_download_ends(mount, hub):
    hub.fault("cdn", Stall(MIB + 1))  # only ranges of several blocks
    with (mount().model("acme/tiny") / "model.safetensors").open("rb", buffering=0) as file:
        assert file.read(1000) == WEIGHTS[:1000]
    assert hub.sent() < len(WEIGHTS)


def test_df_shows_the_limit_and_its_use(mount):
    fs = mount(limit="100MiB")
    by_read(fs.model("acme/tiny") / "model.safetensors")
    settled(fs)
    found = os.statvfs(fs.path)
    assert found.f_blocks * found.f_frsize == 100 * MIB
    assert len(WEIGHTS) < (found.f_blocks - found.f_bfree) * found.f_frsize < len(WEIGHTS) + MIB


def test_crawlers_fetch_nothing_and_warm_nothing(mount, hub):
    fs = mount(config='branch_ttl = "0s"')
    (fs.model("acme/tiny") / "config.json").read_bytes()
    settled(fs)
    before = fs.json("ls")
    hub.reset_counts()
    for command in (["find"], ["du"], ["ls", "-lR"], ["find", "-L"]):
        done = run(*command, fs.path)
        assert done.returncode == 0 and b"code" in done.stdout
    assert hub.count("resolve", "cache", "cdn", "tree") == 0
    assert fs.json("ls") == before


def test_a_large_folder_lists_whole_and_in_the_same_order(mount, hub):
    names = [f"{n:05}-{'x' * (n % 200)}" for n in range(3000)]
    hub.commit("acme/many", dict.fromkeys(names, b"x"))
    folder = mount().model("acme/many")
    assert os.listdir(folder) == os.listdir(folder) == names


def test_an_outside_unmount_ends_the_daemon(mount):
    fs = mount()
    assert run("umount", fs.path).returncode == 0
    eventually(lambda: not fs.running())
    assert fs.process.returncode == 0


def test_an_overlay_gives_a_loader_a_folder_to_write_in(mount, tmp_path):
    upper, work, merged = folders = [tmp_path / name for name in ("upper", "work", "merged")]
    for folder in folders:
        folder.mkdir()
    lower = mount().model("acme/tiny")
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    assert run("mount", "-t", "overlay", "overlay", "-o", options, merged).returncode == 0
    try:
        (merged / "config.json.lock").touch()
        with (merged / "model.safetensors").open("rb") as cold:
            assert cold.read() == by_shared_map(merged / "model.safetensors") == WEIGHTS
            assert by_read(lower / "model.safetensors") == WEIGHTS
            assert by_read(merged / "model.safetensors") == WEIGHTS
        time.sleep(1.2)  # until the kernel has to ask about names again
        assert by_read(merged / "model.safetensors") == WEIGHTS
    finally:
        run("umount", "-l", merged)


def test_extended_attributes_tell_the_commit_the_digest_and_what_is_cached(mount, hub):
    weights = content(6 * MIB)
    commit = hub.commit("acme/marked", {"sub/model.safetensors": weights, "note": b"note"})
    fs = mount()
    folder = fs.model("acme/marked")
    file = folder / "sub/model.safetensors"

    def marks(path):
        names = os.listxattr(path)
        return {n.removeprefix("user.modelfs."): os.getxattr(path, n).decode() for n in names}

    assert marks(file) == {"commit": commit, "digest": f"sha256:{sha(weights)}", "cached": "0"}
    assert hub.sent() == 0 and marks(fs.path) == {}
    file.read_bytes(), (folder / "note").read_bytes()
    assert marks(file)["cached"] == marks(file.parent)["cached"] == str(len(weights))
    assert marks(folder) == {"commit": commit, "cached": str(len(weights) + 4)}
    for name in ("user.modelfs.nothing", "user.other", "security.selinux"):
        with fails(errno.ENODATA):
            os.getxattr(file, name)


def test_the_kernel_keeps_the_listing_of_a_revision_and_of_nothing_else(mount, hub):
    for name in ("first", "second"):
        hub.commit(f"listed/{name}", {"a": b"", "b": b""})
    fs = mount()
    assert os.listdir(fs.model("listed/first")) == ["a", "b"]
    assert os.listdir(fs.path / "models/listed") == ["first"]
    folder = os.open(fs.model("listed/second"), os.O_RDONLY)
    try:
        assert os.listdir(fs.path / "models/listed") == ["first", "second"]
        assert os.listdir(folder) == ["a", "b"]
        fs.kill()
        assert os.listdir(folder) == ["a", "b"]
    finally:
        os.close(folder)
