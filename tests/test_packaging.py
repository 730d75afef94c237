"""modelfs, installed away from the checkout. Its dependencies come from this environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.hub import Hub, make_certificate
from tests.support.recipes import add, recipe
from tests.support.system import workers_of
from tests.support.tools import tool

CHECKOUT = Path(__file__).parent.parent


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    """Built from the source archive, as a release is."""
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", cwd=source)
    (archive,) = source.glob("dist/*.tar.gz")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "wheel", *offline, archive, cwd=source)
    (built,) = source.glob("*.whl")
    return built


def git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_modelfs_mounts_and_has_its_unit(package, tmp_path, hub, mount):
    source, prefix = tmp_path / "source", tmp_path / "venv"
    for folder in ("src", "systemd"):
        shutil.copytree(CHECKOUT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / file, source)
    venv.create(prefix, symlinks=True)
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = prefix / "bin/python"
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, package(source), cwd=prefix)
    shutil.rmtree(source)

    show = "from modelfs import service; print(service.__file__, service.unit_text('/py'))"
    shown = run(python, "-c", show, cwd=prefix)
    assert shown.startswith(str(site))
    assert 'ExecStart="/py" -I -m modelfs mount' in shown

    hub.commit("acme/tiny", {"config.json": b"{}"})
    # The prefix swaps `python -m modelfs` for the installed script.
    fs = mount(command_prefix=["sh", "-c", 'shift 3; exec "$0" "$@"', str(prefix / "bin/modelfs")])
    assert str(prefix) in Path(f"/proc/{fs.pid}/cmdline").read_text()
    assert (fs.model("acme/tiny") / "config.json").read_bytes() == b"{}"


def test_a_daemon_under_condas_python_fetches_builds_and_outlives_a_crash(tmp_path, mount):
    """That Python is built for an old libc, and lacks memfd_create and pidfd_open."""
    python, certificate = tool("python/bin/python"), make_certificate(tmp_path)
    with Hub(tls=certificate) as hub:
        hub.commit("acme/tiny", {"config.json": b"conda"})
        fs = mount(
            endpoint=hub.url,
            config="tls_workers = 1\n" + recipe("upper"),
            env={
                "PYTHONPATH": f"{CHECKOUT / 'src'}:{sysconfig.get_path('purelib')}",
                "REQUESTS_CA_BUNDLE": certificate[0],
            },
            command_prefix=["sh", "-c", 'shift; exec "$0" "$@"', str(python)],
            kept=True,
        )
        assert Path(f"/proc/{fs.pid}/exe").samefile(python)
        with (add(fs, "upper") / "engine").open("rb") as engine:
            assert workers_of(fs.pid)
            fs.replace()
            assert engine.read() == b"CONDA"
