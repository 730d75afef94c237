"""The unit and its installer, on a throw-away root folder in a private mount namespace."""

import json
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from modelfs import service
from modelfs.errors import BadInput
from tests.support.daemons import PREFIX, PYTHON

CHECKOUT = Path(__file__).parent.parent
SHIPPED_UNIT = CHECKOUT / "systemd/modelfs.service"
MODELFS = "/opt/venv/bin/python -m modelfs"
AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"

HIDES_THE_MOUNT = (
    *("Private", "Protect", "ProcSubset", "ReadWritePaths", "ReadOnlyPaths", "InaccessiblePaths"),
    *("ExecPaths", "NoExecPaths", "Bind", "TemporaryFileSystem", "Root", "Mount", "Extension"),
    *("LogNamespace", "DynamicUser"),
)

# Only /sys and /proc are shared writable.
BUILD_HOST = """
set -eu; umask 022
root=$1 libraries=$2 source=$3 prefix=$4 python=$5
mount -t tmpfs -o mode=755 host "$root"; cd "$root"
mkdir -p usr etc dev proc sys run mnt var/cache var/log opt/libraries opt/source .upper .work
mkdir -m 1777 tmp
for name in bin sbin lib lib64; do [ ! -e /$name ] || ln -s usr/$name $name; done
mount --bind -o ro /usr usr
mount --bind -o ro "$libraries" opt/libraries
mount --bind -o ro "$source" opt/source
mount -t overlay -o lowerdir=/etc,upperdir=.upper,workdir=.work etc etc
mount --bind /proc proc
mount --bind /sys sys
mknod -m 666 dev/null c 1 3; mknod -m 666 dev/urandom c 1 9; mknod -m 666 dev/fuse c 10 229
mkdir -p ".$prefix"; mount --bind -o ro "$prefix" ".$prefix"
chroot . "$python" -m venv --without-pip /opt/venv
printf '/opt/source/src\\n/opt/libraries\\n' > "$(echo opt/venv/lib/*/site-packages)/paths.pth"
exec chroot . sh -c 'echo ready; exec cat'
"""


def settings_of(unit):
    settings = {}
    for line in unit.replace("\\\n", " ").splitlines():
        key, equals, value = line.partition("=")
        if equals and not line.startswith("#"):
            settings.setdefault(key, []).append(value)
    return settings


def script_of(*commands):
    """The unit's lines for root, as a shell script."""
    return "; ".join(command.lstrip("-+").replace("$$", "$") for command in commands)


class Host:
    def __init__(self, pid):
        self.root = Path(f"/proc/{pid}/root")
        self.enter = ["nsenter", f"--target={pid}", "--mount", "--root", "--wd", "env", "-i"]
        self.enter.append("PATH=/opt/bin:/usr/bin:/usr/sbin")

    def run(self, script, status=0):
        done = subprocess.run([*self.enter, "sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def state(self):
        return self.run("ls /; find /mnt /etc/systemd/system | sort; cat /etc/passwd /etc/group")


@pytest.fixture
def host(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can install a service")
    arguments = [tmp_path / "host", sysconfig.get_path("purelib"), CHECKOUT, PREFIX, PYTHON]
    arguments[0].mkdir()
    with subprocess.Popen(
        ["unshare", "--mount", "--propagation=private", "sh", "-c", BUILD_HOST, "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout.readline() == b"ready\n"
        host = Host(holder.pid)
        host.run(f"{MODELFS} install --uninstall; rm -rf /etc/modelfs")
        yield host


@pytest.mark.parametrize("filled_in", [False, True])
def test_systemd_accepts_the_unit(filled_in, tmp_path):
    python = tmp_path / "100% odd/python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    unit = tmp_path / "modelfs.service"
    unit.write_text(service.unit_text(str(python)) if filled_in else SHIPPED_UNIT.read_text())
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stderr


def test_no_option_hides_the_mount():
    settings = settings_of(SHIPPED_UNIT.read_text())
    assert [key for key in settings if key.startswith(HIDES_THE_MOUNT)] == []
    assert settings["Type"] == ["notify"]


def test_a_path_that_systemd_cannot_run_is_refused():
    with pytest.raises(BadInput):
        service.unit_text("/opt/it's/python")


def test_install_twice_then_undo(host):
    before = host.state()
    host.run(f"umask 077; {MODELFS} install")
    assert host.run("readlink /models /engines; systemctl is-enabled modelfs").split() == [
        "/mnt/modelfs/models",
        "/mnt/modelfs/engines",
        "enabled",
    ]
    assert host.run("id -gn modelfs; stat -c %a /mnt/modelfs /etc/modelfs") == "modelfs\n755\n755\n"
    installed = host.state()
    assert host.run(f"{MODELFS} install").startswith("enabled")
    assert host.state() == installed

    host.run("echo secret > /etc/modelfs/token; install -d -m 700 -o modelfs /var/cache/modelfs")
    said = host.run(f"{MODELFS} install --uninstall")
    assert "kept the cache in /var/cache/modelfs" in said and "token in /etc/modelfs" in said
    assert host.run("cat /etc/modelfs/token; stat -c %U /var/cache/modelfs") == "secret\nroot\n"
    assert host.state() == before
    assert "removed" not in host.run(f"{MODELFS} install --uninstall")


def test_what_is_not_ours_is_left_alone(host):
    host.run("mkdir /models; ln -s /data /engines; useradd --system --user-group modelfs")
    before = host.state()
    said = host.run(f"{MODELFS} install")
    assert "left /models alone" in said and "left /engines alone" in said
    assert "kept the user" in host.run(f"{MODELFS} install --uninstall")
    assert host.state() == before
    assert host.run("readlink /engines") == "/data\n"


@pytest.mark.parametrize(
    ("obstacle", "status", "words"),
    [
        ("chmod 700 /opt/venv;", 4, "every user can read"),
        ("chmod 600 /dev/fuse;", 4, "could not open /dev/fuse"),
        ("echo '[Service]' > /etc/systemd/system/modelfs.service;", 8, "was not written by"),
        (AS_NOBODY, 4, "sudo"),
    ],
)
def test_a_refused_install_changes_nothing(host, obstacle, status, words):
    assert words in host.run(f"{obstacle} {MODELFS} install", status)
    assert host.run("ls /mnt; test ! -L /models; getent passwd modelfs || true") == ""


def test_a_running_systemd_is_told_to_start_and_stop(host):
    host.run(
        "mkdir -p /run/systemd/system /opt/bin;"
        "printf '#!/bin/sh\\necho $@ >> /tmp/calls' > /opt/bin/systemctl; chmod +x /opt/bin/*"
    )
    assert "restart" not in host.run(f"{MODELFS} install --no-start")
    assert "until `systemctl restart modelfs`" in host.run(f"{MODELFS} install")
    host.run(f"{MODELFS} install --uninstall")
    assert host.run("cat /tmp/calls").splitlines() == [
        *("enable modelfs.service", "daemon-reload"),
        *("enable modelfs.service", "daemon-reload", "start modelfs.service"),
        *("disable --now modelfs.service", "daemon-reload"),
    ]


@pytest.mark.parametrize("token", ["hf_granted", ""])
def test_the_unit_runs_as_its_own_user_with_one_capability(host, hub, token):
    hub.granted.add("hf_granted")
    hub.commit("acme/open", {"config.json": b"open"})
    hub.commit("acme/gated", {"config.json": b"gated"}, gated=True)
    host.run(f"{MODELFS} install")
    unit = settings_of(host.run(f"cat {service.UNIT}"))
    (user,), (capability,) = unit["User"], unit["AmbientCapabilities"]
    assert unit["CapabilityBoundingSet"] == [capability]
    host.run(
        f"install -d -m 700 -o {user} /var/cache/modelfs /run/credentials;"
        f"echo {token} > /run/credentials/hf-token"
    )
    only = f"-all,+{capability.removeprefix('CAP_').lower()}"
    command = [
        *(variable.replace("%d", "/run/credentials") for variable in unit["Environment"]),
        *("HOME=/nonexistent", "CACHE_DIRECTORY=/var/cache/modelfs", f"HF_ENDPOINT={hub.url}"),
        *("NOTIFY_SOCKET=/run/notify", "WATCHDOG_USEC=1000000"),
        *("setpriv", "--reuid", user, "--regid", *unit["Group"], "--init-groups", "--no-new-privs"),
        *(f"--{kind}={only}" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
        *shlex.split(*unit["ExecStart"]),
    ]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(str(host.root / "run/notify"))
        notify.settimeout(30)
        host.run("chmod 666 /run/notify")
        daemon = subprocess.Popen([*host.enter, *command])
        try:
            for awaited in (b"READY=1", b"WATCHDOG=1"):
                while awaited not in notify.recv(4096):
                    pass
            host.run(script_of(*unit["ExecStartPost"]))
            read_ahead = "cat /sys/class/bdi/$(mountpoint -d /mnt/modelfs)/read_ahead_kb"
            assert host.run(read_ahead) == "2048\n"

            assert host.run(f"{AS_NOBODY} cat /models/acme/open/main/config.json") == "open"
            gated = "cat /models/acme/gated/main/config.json"
            assert ("gated" if token else "denied") in host.run(gated, 0 if token else 1)
            assert "denied" in host.run(f"{AS_NOBODY} {gated}", 1)
            host.run(f"{AS_NOBODY} {MODELFS} pin /models/acme/open/main", 4)
            status = json.loads(host.run(f"{AS_NOBODY} {MODELFS} status --json"))
            assert status["cache_dir"] == "/var/cache/modelfs"
            assert status["read_path"] == "passthrough" or "Linux" in status["read_path_reason"]

            daemon.terminate()
            assert daemon.wait(30) == 0
            assert service.MOUNT.name not in host.run("findmnt -rno FSTYPE")
        finally:
            daemon.kill()
            host.run("umount -fc /mnt/modelfs || true")
            daemon.wait()


def test_a_mount_is_kept_only_while_another_daemon_may_come(host):
    unit = settings_of(SHIPPED_UNIT.read_text())
    host.run(
        "useradd --system modelfs; mkdir -p /mnt/modelfs /opt/bin;"
        "printf '#!/bin/sh\\necho \"7 modelfs.service $JOB running\"' > /opt/bin/systemctl;"
        "chmod +x /opt/bin/*"
    )
    succeed = script_of(*unit["ExecStartPre"], unit["ExecStartPost"][0])

    def is_kept(job, result, status, starts=0, owner="modelfs"):
        options = f"fd=3,rootmode=40000,user_id=$(id -u {owner}),group_id=0,allow_other"
        steps = [
            f"mount -ic -t fuse.modelfs -o {options} dead /mnt/modelfs 3<>/dev/fuse",
            *[succeed] * 5,
            script_of(*unit["ExecStartPre"] * starts, *unit["ExecStopPost"]),
            "if umount -cl /mnt/modelfs; then echo kept; fi",
        ]
        variables = f"export JOB={job} SERVICE_RESULT={result} EXIT_STATUS={status}"
        return "kept" in host.run("\n".join([variables, *steps]))

    assert is_kept("restart", "success", 0)
    assert is_kept("", "signal", "KILL")
    assert is_kept("start", "exit-code", 203, starts=4)
    assert not is_kept("start", "exit-code", 1, starts=5)
    assert not is_kept("start", "timeout", "KILL", starts=5)
    assert not is_kept("start", "exit-code", 2)
    assert not is_kept("stop", "timeout", "KILL")
    assert not is_kept("", "success", "TERM")
    assert is_kept("stop", "exit-code", 2, starts=5, owner="root")
