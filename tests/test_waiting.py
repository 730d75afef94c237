"""Nobody hangs."""

import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.hub import Hang, Stall
from tests.support.readers import MIB, content, eventually, hashes, mapper, python, settled, sha

WEIGHTS, WARM = content(64 * MIB), content(10 * MIB)
PATIENT = 'open_timeout = "1h"\nread_timeout = "1h"\nstall_timeout = "1h"'
WAITS = {
    "stat": ("info", "os.stat(path)"),
    "open": ("resolve", "open(path)"),
    "read": ("cdn", "open(path, 'rb').read()"),
    "fault": ("cdn", "mmap.mmap(os.open(path, 0), 0, prot=mmap.PROT_READ)[0]"),
    "direct": ("cdn", "os.readv(os.open(path, os.O_DIRECT), [mmap.mmap(-1, 4096)])"),
}


@pytest.fixture
def fs(mount, hub):
    hub.commit("acme/cold", {"model.safetensors": WEIGHTS})
    hub.commit("acme/warm", {"model.safetensors": WARM})
    return mount(config=PATIENT, passthrough=False)


def waiter(fs, statement):
    script = f"import mmap, os, signal, sys; path = sys.argv[1]; {statement}"
    return python(script, fs.model("acme/cold") / "model.safetensors")


@pytest.mark.parametrize("wait", WAITS)
def test_every_waiter_can_be_killed(fs, hub, wait):
    kind, statement = WAITS[wait]
    hang = hub.fault(kind, Hang())
    with ExitStack() as stack:
        children = [
            stack.enter_context(waiter(fs, f"print(flush=True); {statement}")) for _ in "123"
        ]
        for child in children:
            child.stdout.readline()
        eventually(lambda: hang.hits)
        with pytest.raises(subprocess.TimeoutExpired):
            children[-1].wait(0.3)
        for child, number in zip(
            children[::-1], [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL], strict=True
        ):
            child.send_signal(number)
            assert child.wait(10) == -number
    eventually(lambda: fs.json("status")["open_files"] == fs.json("status")["reserved"] == 0)


@pytest.mark.parametrize("wait", ["stat", "open"])
def test_ctrl_c_reaches_a_waiting_python(fs, hub, wait):
    kind, statement = WAITS[wait]
    hang = hub.fault(kind, Hang())
    with waiter(fs, f"signal.signal(2, signal.default_int_handler); {statement}") as child:
        eventually(lambda: hang.hits)
        child.send_signal(signal.SIGINT)
        assert child.wait(10) == -signal.SIGINT


@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_that_does_not_end_the_caller_does_not_end_its_wait(fs, hub, wait):
    kind, statement = WAITS[wait]
    hang = hub.fault(kind, Hang())
    with waiter(fs, f"[signal.signal(n, print) for n in (10, 17)]; {statement}") as child:
        eventually(lambda: hang.hits)
        child.send_signal(signal.SIGUSR1)
        child.send_signal(signal.SIGCHLD)
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.7)
        hang.clear()
        assert child.wait() == 0


def test_killing_one_reader_spares_another_on_the_same_pages(fs, hub):
    hang = hub.fault("cdn", Hang())
    with waiter(fs, WAITS["fault"][1]) as doomed:
        eventually(lambda: hang.hits)
        with mapper(fs.model("acme/cold") / "model.safetensors") as other:
            other.stdout.readline()
            doomed.kill()
            with pytest.raises(subprocess.TimeoutExpired):
                other.wait(1)
            hang.clear()
            assert hashes(other) == [sha(WEIGHTS)]


def test_hundreds_of_waiters_delay_neither_cached_reads_nor_other_downloads(fs, hub):
    other = content(20 * MIB)
    hub.commit("acme/other", {"weights.bin": other})
    fs.cli("prefetch", "acme/warm")
    hub.fault("cdn", Stall(), path="model.safetensors")
    hub.fault("info", Hang(), path="acme/hung")
    stat_300 = (
        "import os, sys, threading\n"
        "for _ in range(300): threading.Thread(target=os.path.isdir, args=sys.argv[1:]).start()\n"
        "print(flush=True)"
    )
    with (
        mapper(fs.model("acme/cold") / "model.safetensors", threads=64) as faulting,
        python(stat_300, fs.model("acme/hung")) as looking,
    ):
        looking.stdout.readline()
        eventually(lambda: sum(each["waiting"] for each in fs.json("status")["transfers"]) > 30)
        assert (fs.model("acme/warm") / "model.safetensors").read_bytes() == WARM
        assert (fs.model("acme/other") / "weights.bin").read_bytes() == other
        assert os.listdir(fs.path / "models/acme") == ["cold", "other", "warm"]
        assert os.statvfs(fs.path).f_blocks
        assert faulting.poll() is looking.poll() is None
        hub.clear_faults()
        assert hashes(faulting) == [sha(WEIGHTS)]
        assert looking.wait() == 0


def test_thousands_of_waiters_answered_at_once_all_hear(fs, hub):
    hang = hub.fault("info", Hang())
    statement = (
        "import threading; threading.stack_size(1 << 18); sizes = []\n"
        "look = lambda: sizes.append(os.stat(path).st_size)\n"
        "threads = [threading.Thread(target=look) for _ in range(2000)]\n"
        "[t.start() for t in threads]; print(flush=True); [t.join() for t in threads]\n"
        f"assert sizes == [{len(WEIGHTS)}] * 2000"
    )
    with waiter(fs, statement) as child:
        child.stdout.readline()
        hang.clear()
        assert child.wait() == 0


@pytest.mark.parametrize("wait", WAITS)
def test_stopping_the_daemon_releases_every_waiter_and_unmounts(fs, hub, wait):
    kind, statement = WAITS[wait]
    hang = hub.fault(kind, Hang())
    with waiter(fs, statement) as child:
        eventually(lambda: hang.hits)
        fs.process.terminate()
        assert fs.process.wait(10) == 0
        assert not fs.mounted()
        assert child.wait(10) != 0


def test_refresh_and_rm_during_slow_reads_do_not_deadlock(fs, hub):
    hub.shape(total=25e6)
    with mapper(fs.model("acme/cold") / "model.safetensors") as child:
        child.stdout.readline()
        hub.commit("acme/cold", {"model.safetensors": WARM})
        fs.cli("refresh", "acme/cold")
        fs.cli("rm", "acme/cold", check=False)
        assert hashes(child) == [sha(WEIGHTS)]
    settled(fs)
    assert (fs.model("acme/cold") / "model.safetensors").read_bytes() == WARM
