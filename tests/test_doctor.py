"""`modelfs doctor`."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from modelfs import service
from modelfs.checks import disk, host, unit
from tests.support.hub import Status
from tests.support.mount import clean_environment

NO_PYFUSE3 = "import sys; sys.modules['pyfuse3'] = None; from modelfs.cli import main; main()"
SHIPPED = service.unit_text(sys.executable)


def by_name(done):
    return {check["name"]: check for check in json.loads(done.stdout)}


@pytest.fixture
def alone(hub, tmp_path):
    """Runs it with no daemon."""

    def doctor(program=("-m", "modelfs"), **settings):
        env = clean_environment(tmp_path, hub.url) | {"MODELFS_MOUNT": str(tmp_path)}
        env |= {"MODELFS_CACHE_DIR": str(tmp_path / "cache"), **settings}
        command = [sys.executable, *program, "doctor", "--json"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, by_name(done)

    return doctor


def test_the_origin_and_token_are_the_daemons(hub, mount):
    hub.commit("acme/tiny", {"config.json": b"{}"})
    hub.tokens.add("hf_valid")
    fs = mount(passthrough=False)
    fs.cli("prefetch", "acme/tiny")
    fs.env = {"HF_TOKEN": "hf_of_this_shell", "HF_HUB_OFFLINE": "1"}  # the daemon has neither

    def doctor():
        done = fs.cli("doctor", "--json", check=False)
        assert "hf_" not in done.stdout
        checks = by_name(done)
        return done.returncode, checks["origin"]["state"], checks["token"]["state"]

    shown = fs.cli("doctor").stdout
    assert "warning  passthrough  passthrough is turned off in the settings\n" in shown
    assert f"ok       origin       {hub.url} answers\nok       token        there is none" in shown
    fs.token_file.write_text("hf_valid")
    assert doctor() == (0, "ok", "ok") and hub.requests[-1].repo == "acme/tiny"
    fs.token_file.write_text("hf_revoked")
    assert doctor() == (4, "ok", "failed")
    fs.token_file.write_text("hf_caf\u00e9")
    assert doctor() == (4, "skipped", "failed")
    fs.token_file.unlink()
    hub.fault("api", Status(503), times=1)
    assert doctor() == (6, "failed", "skipped")
    hub.stop()
    assert doctor() == (6, "failed", "skipped")
    fs.kill()
    done = fs.cli("doctor", "--json", check=False)
    assert done.returncode == 9 and "systemctl start" in by_name(done)["daemon"]["remedy"]


def test_a_disk_with_no_room(mount):
    done = mount(config='min_free = "1000PB"', limit="1GB").cli("doctor", "--json", check=False)
    assert done.returncode == 5 and "free some disk space" in by_name(done)["cache"]["remedy"]


def test_with_no_daemon_it_looks_as_one_would_and_changes_nothing(alone, tmp_path):
    status, checks = alone()
    assert (status, checks["daemon"]["state"]) == (0, "warning")
    assert [checks[name]["state"] for name in ("fuse", "config", "origin", "token")] == ["ok"] * 4
    assert not (tmp_path / "cache").exists()

    status, checks = alone(("-c", NO_PYFUSE3), HF_HUB_OFFLINE="1")
    assert status == 1 and "pip install pyfuse3" in checks["fuse"]["remedy"]
    assert checks["origin"]["found"] == "offline mode is on"

    status, checks = alone(MODELFS_LIMIT="lots", HF_ENDPOINT="nonsense")
    assert status == 2 and "MODELFS_LIMIT" in checks["config"]["found"]
    assert checks["origin"]["found"] == "HF_ENDPOINT is not a URL"


def test_with_no_daemon_a_network_fault_keeps_its_own_cause(alone, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, checks = alone(HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (status, checks["origin"]["found"]) == (6, "cannot reach 127.0.0.1: Connection refused")

    (bundle := tmp_path / "ca.pem").write_text("no certificate")
    status, checks = alone(REQUESTS_CA_BUNDLE=str(bundle))
    assert status == 2 and f"cannot load the CA bundle {bundle}" in checks["origin"]["found"]


def test_unsuited_disks_and_kernels(tmp_path):
    assert "is in memory" in disk.unused(Path("/dev/shm/new/cache")).found
    assert "has room for 1.0 GB of the limit" in disk.in_use(tmp_path, 10**10, 10**9, 10**9).found
    (tmp_path / "file").touch()
    assert disk.unused(tmp_path / "file/cache").state == "failed"
    assert "Linux 6.9" in host.passthrough("6.8.0-45-generic").remedy
    assert "Linux 6.9" not in host.passthrough("6.12.3").remedy


@pytest.mark.parametrize(
    ("text", "state"),
    [
        (None, "ok"),
        ('PRUNEFS="NFS fuse.sshfs"\nPRUNEPATHS="/tmp /mnt/model"', "warning"),
        ('# PRUNEFS="fuse.modelfs"', "warning"),
        ('PRUNEFS = "NFS FUSE.modelfs"\r\n', "ok"),
        ('PRUNEPATHS="/tmp /mnt"', "ok"),
    ],
)
def test_updatedb(text, state, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "UPDATEDB_FILE", tmp_path / "updatedb.conf")
    if text:
        host.UPDATEDB_FILE.write_text(text)
    assert host.updatedb(service.MOUNT).state == state


@pytest.mark.parametrize(
    ("files", "state", "words"),
    [
        ({}, "ok", "enabled"),
        ({"modelfs.service.d/a.conf": "PrivateTmp = yes\r\n"}, "failed", "PrivateTmp in /"),
        ({"service.d/all.conf": "ProtectSystem=strict"}, "failed", "ProtectSystem in /"),
        ({"modelfs.service.d/a.conf": "#ProtectHome=yes\nProtectClock=yes"}, "ok", "enabled"),
        (
            {
                "service.d/a.conf": "ReadWritePaths=/x",
                "modelfs.service.d/b.conf": "ReadWritePaths=",
            },
            "ok",
            "enabled",
        ),
        (
            {"modelfs.service": service.unit_text("/gone 100%/python")},
            "failed",
            "/gone 100%/python",
        ),
        ({"modelfs.service": SHIPPED.replace("WatchdogSec", "#")}, "warning", "lacks WatchdogSec"),
        ({"modelfs.service": SHIPPED.replace("ours=", "mine=")}, "ok", "enabled"),
        ({"modelfs.service.d/a.conf": "ExecStop=/bin/env \\\n PrivateTmp=1"}, "ok", "enabled"),
        ({"multi-user.target.wants/modelfs.service": None}, "warning", "boot"),
        ({"modelfs.service": None}, "skipped", "not installed"),
    ],
)
def test_the_unit(files, state, words, tmp_path):
    installed = {"modelfs.service": SHIPPED, "multi-user.target.wants/modelfs.service": ""}
    for name, text in (installed | files).items():
        if text is not None:
            file = tmp_path / "etc/systemd/system" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    check = unit.check(SHIPPED, tmp_path)
    assert check.state == state and words in check.found
    assert bool(check.remedy) == (state != "ok")
