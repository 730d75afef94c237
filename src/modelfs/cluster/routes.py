"""Which way leads to a cluster's nodes."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from modelfs.cluster import shell
from modelfs.cluster.description import Cluster
from modelfs.cluster.nodes import Direct, Nodes
from modelfs.cluster.slurm import Slurm
from modelfs.errors import BadInput


@dataclass(frozen=True)
class Route:
    cluster: Cluster
    ssh_config: Path | None
    job: str
    patience: float  # seconds in Slurm's queue

    def nodes(self) -> Nodes:
        if not self.cluster.slurm:
            return self.front()
        (login,) = self.front().shells.values()
        around = os.environ.get("SLURM_JOB_ID", "") if login == shell.HERE else ""
        return Slurm(self.cluster, login, self.job or around, self.patience)

    def front(self) -> Direct:
        """The machines that need no scheduler: the hosts, or Slurm's login node."""
        if self.cluster.slurm:
            if tunnel := self.cluster.tunnel():
                login = shell.ssh(tunnel.host, self.ssh_config, tunnel.identity)
                return Direct({tunnel.host.name: login})
        elif self.job:
            raise BadInput(f"--job is for Slurm, and the executor of {self.cluster.name} is not")
        elif self.cluster.hosts:
            return Direct({h.label: shell.ssh(h, self.ssh_config) for h in self.cluster.hosts})
        return Direct({socket.gethostname(): shell.HERE})
