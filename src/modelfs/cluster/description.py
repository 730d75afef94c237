"""What a cluster file says: a NeMo-Run style YAML, or a plain list of hosts."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml.nodes import SequenceNode

from modelfs import text_files
from modelfs.cluster import binds, document, hosts, variables
from modelfs.cluster.document import Section
from modelfs.errors import BadInput
from modelfs.values import at

_EXECUTORS = ("local", "slurm", "none")
_OWN_KEYS = ("program", "mount", "srun_args")
_YAML_LINE = re.compile(r"""^[ \t]*(-|---|\{.*|["']?[\w-]+["']?[ \t]*:)(\s|$)""", re.MULTILINE)


@dataclass(frozen=True)
class Tunnel:
    host: hosts.Host
    identity: Path | None


@dataclass(frozen=True)
class Cluster:
    """Values are worked out when asked for, so a command needs only the variables that it uses."""

    name: str
    hosts: list[hosts.Host]
    slurm: bool = False
    settings: Section = field(default_factory=lambda: Section(None, ""))

    def mounts(self) -> list[binds.Bind]:
        with at(self.name):
            return binds.distinct(map(binds.parse, self.settings.texts("mounts")))

    def tunnel(self) -> Tunnel | None:
        """The way to Slurm's login node. None where this is one."""
        with at(self.name):
            section = self.settings.section("ssh_tunnel")
            if not section.names():
                if self.settings.text("job_dir"):
                    return None
                raise BadInput(
                    "the executor slurm needs ssh_tunnel",
                    "add it with host, user and job_dir; on the cluster itself, set job_dir alone",
                )
            host, user, port, key = (
                variables.expand(section.text(key)) for key in ("host", "user", "port", "identity")
            )
            if not host:
                raise BadInput("ssh_tunnel has no host")
            identity = Path(os.path.expanduser(key)) if key else None
            if identity and not os.path.isfile(identity):
                raise BadInput(f"the identity of ssh_tunnel, {identity}, is not a file")
            address = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
            address = "@".join(filter(None, (user, ":".join(filter(None, (address, port))))))
            return Tunnel(hosts.parse(address), identity)

    def job_dir(self) -> str:
        with at(self.name):
            tunnelled = self.slurm and self.settings.section("ssh_tunnel").text("job_dir")
            return variables.expand(tunnelled or self.settings.text("job_dir"))

    def slurm_setting(self, key: str) -> str:
        with at(self.name):
            return variables.expand(self.settings.text(key))

    def own_setting(self, key: str) -> str:
        with at(self.name):
            return variables.expand(self.settings.section("modelfs").text(key))

    def srun_args(self) -> list[str]:
        with at(self.name):
            entries = self.settings.section("modelfs").texts("srun_args")
            try:
                return [variables.expand(word) for line in entries for word in shlex.split(line)]
            except ValueError as error:
                raise BadInput(f"srun_args: {error}") from None


def read(file: Path) -> tuple[bytes, str]:
    return text_files.read(file, "a cluster file")


def parse(text: str, name: str) -> Cluster:
    with at(name):
        lines = text.splitlines()
        if _YAML_LINE.search("\n".join(lines)):
            root = document.compose(text)
            if not isinstance(root, SequenceNode):
                return _from_settings(Section(root, "the file"), name)
            lines = document.texts(root, "the list")
        if not (listed := hosts.parse_list(lines)):
            raise BadInput("it names no executor and no host")
        return Cluster(name, listed)


def _from_settings(settings: Section, name: str) -> Cluster:
    executor = settings.text("executor")
    listed = hosts.parse_list(line for text in settings.texts("hosts") for line in text.split("\n"))
    if "hosts" in settings.names() and not listed:
        raise BadInput("hosts is empty", "list some, or remove the key")
    if not executor and not listed:
        raise BadInput("it names no executor and no hosts", "write executor: local or slurm")
    if executor and executor.lower() not in _EXECUTORS:
        raise BadInput(f"unknown executor {executor!r}", "write local or slurm")
    if unknown := settings.section("modelfs").names().difference(_OWN_KEYS):
        raise BadInput(f"modelfs has no setting {min(unknown)}", f"it has {', '.join(_OWN_KEYS)}")
    return Cluster(name, listed, executor.lower() == "slurm", settings)
