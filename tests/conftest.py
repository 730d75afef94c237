"""Fixtures for real mounts. No test can outlast its deadline, or leave a mount behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.hub import Hub
from tests.support.mount import Mount

DEADLINE = 90

pytest_plugins = ["tests.support.stores"]

# A shell's background job ignores SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return (yield from pytest_runtest_makereport(None, None))


@pytest.fixture(scope="session")
def watchdog(pytestconfig):
    command = [sys.executable, "-m", "tests.support.watchdog"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath
    ) as process:
        yield lambda *words: print(*words, file=process.stdin, flush=True)


@pytest.fixture(autouse=True)
def deadline(request, watchdog):
    marker = request.node.get_closest_marker("deadline")
    seconds = marker.args[0] if marker else DEADLINE
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"not done in {seconds} s"))
    watchdog("start", seconds)
    yield
    watchdog("done")


@pytest.fixture
def hub():
    with Hub() as running:
        yield running


@pytest.fixture
def public_tmp():
    """A folder that other users can enter, unlike tmp_path."""
    folder = Path(tempfile.mkdtemp(prefix="modelfs-test-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def mount(hub, public_tmp, watchdog):
    """Makes started mounts of the loopback Hub. A traceback in a log fails the test."""
    mounts, strict = [], []

    def make(*, endpoint=hub.url, start=True, tracebacks=False, **options):
        root = public_tmp / str(len(mounts))
        mounts.append(made := Mount(root, endpoint, **options))
        watchdog("mount", made.path)
        if not tracebacks:
            strict.append(made)
        return made.start() if start else made

    yield make
    for made in mounts:
        made.stop()
        print(made.log())
    assert not any("Traceback" in made.log() for made in strict)
