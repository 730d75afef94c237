"""A real Slurm on one machine, with the nodes `up` and `also`, and `off`, which never starts.

Slurm's programs listen on every interface, so they get a network namespace with only loopback.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.readers import eventually
from tests.support.sshd import program

# Slurm resolves no address on a machine whose only one is 127.0.0.1.
_ISOLATE = """
"$0" link set lo up; "$0" address add 127.0.0.2/8 dev lo
echo localhost >/proc/sys/kernel/hostname; echo ready; read -r _
"""

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
EnforcePartLimits=ALL
JobCompType=jobcomp/filetxt
JobCompLoc={root}/jobs
NodeName=up NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2
NodeName=also NodeHostname=also NodeAddr=127.0.0.1 Port=6819 CPUs=2
NodeName=off NodeAddr=127.0.0.1 Port=6820 State=DOWN
PartitionName=one Nodes=up Default=YES MaxTime=30
PartitionName=all Nodes=up,also,off MaxTime=30
"""


class Slurm:
    """`root` must be open to every user. A command reaches it through `enter`, with `env`."""

    def __init__(self, root: Path):
        if os.geteuid() != 0:
            pytest.skip("only root can run slurmd")
        self.root = root
        self.env = {"SLURM_CONF": str(root / "slurm.conf")}
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()

    def _start(self) -> None:
        root = self.root
        (root / "slurm.conf").write_text(_CONFIG.format(root=root))
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))
        isolate = ["unshare", "--net", "--uts", "sh", "-ec", _ISOLATE, program("ip")]
        holder = self._stack.enter_context(
            subprocess.Popen(isolate, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout.readline() == b"ready\n"
        self.enter = ("nsenter", f"--target={holder.pid}", "--net", "--uts")
        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        self._serve("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        eventually((root / "munge.socket").exists)
        self._serve("slurmctld", "-D")
        for node in ("up", "also"):
            self._serve("slurmd", "-D", "-N", node)
        self.await_idle()

    def _serve(self, name: str, *arguments: str) -> None:
        with (self.root / f"{name}.out").open("a") as log:
            command = [*self.enter, program(name), *arguments]
            process = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)

    def run(self, *command: object) -> str:
        done = subprocess.run(
            [*self.enter, *command], env=os.environ | self.env, capture_output=True, text=True
        )
        return (done.stdout + done.stderr).strip()

    def await_idle(self) -> None:
        eventually(lambda: self.run(program("sinfo"), "-hn", "up,also", "-o", "%T") == "idle")

    def finished_jobs(self) -> list[str]:
        self.await_idle()
        return (self.root / "jobs").read_text().splitlines()

    def close(self) -> None:
        self._stack.close()
