"""Nodes reached by `srun`, from one shell on the login node.

Each node has its own job or step, since a job of many nodes waits for the last and fails with the
first. They share one connection, since sshd turns away a burst of them.
"""

import base64
import math
import re
import shlex
from collections.abc import Sequence

from modelfs.cluster import hosts, shell
from modelfs.cluster.description import Cluster
from modelfs.cluster.nodes import AT_ONCE, Results, each
from modelfs.errors import BadInput, ModelfsError, NotFound, Unavailable

_QUERY_SECONDS = 60
# After a state, * is a node that does not answer, and ~ or % one that a job would power up.
_UNUSABLE = re.compile(r"^(down|drain|fail|future|inval|maint|unknown)|[*~%]$")
_TIME_LIMIT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+")

_FAN_OUT = """
work=$(mktemp -d) && cd "$work" || exit
trap 'rm -rf "$work"' EXIT
trap exit TERM
printf %s {script} >script
set -- {names}
printf '%s\\n' "$@" | xargs -n 1 -P {at_once} sh -c {one}
for node; do base64 -w 0 "./$node.out"; printf ' '; base64 -w 0 "./$node.err"; echo; done
"""


class Slurm:
    """The nodes of a running job, or else of the partition; of those, the cluster's `hosts`."""

    def __init__(self, cluster: Cluster, login: Sequence[str], job: str, patience: float) -> None:
        self._login, self._patience, self._job = login, math.ceil(patience), job
        self._minute_limits: set[int] = set()  # Slurm refuses a job that asks for more
        if named := [host.label for host in cluster.hosts if host.label != host.name]:
            raise BadInput(f"{named[0]} is not a Slurm node", "leave out the user and the port")
        if job:
            where, states = f"job {job}", self._job_nodes(job)
            self._placement = [f"--jobid={job}", "--overlap"]
        else:
            where, states = self._partition_nodes(cluster.slurm_setting("partition"))
            values = {key: cluster.slurm_setting(key) for key in ("account", "partition", "qos")}
            self._placement = [f"--{key}={value}" for key, value in values.items() if value]
        self._placement += cluster.srun_args()
        self.names = [host.name for host in cluster.hosts] or list(states)
        self._unusable: dict[str, ModelfsError] = {}
        for name in self.names:
            if name not in states:
                self._unusable[name] = NotFound(f"{where} has no such node")
            elif _UNUSABLE.search(states[name]):
                self._unusable[name] = Unavailable(f"its state in Slurm is {states[name]}")

    def run(self, names: Sequence[str], script: str, seconds: float) -> Results[shell.Output]:
        usable = [name for name in names if name not in self._unusable]
        try:
            ran = self._fan_out(usable, script, seconds) if usable else {}
        except ModelfsError as error:
            ran = dict.fromkeys(usable, error)
        return {name: self._unusable.get(name) or ran[name] for name in names}

    def _fan_out(self, names: list[str], script: str, seconds: float) -> Results[shell.Output]:
        longest = math.ceil(seconds) + self._patience + shell.GRACE
        srun = ["timeout", "--foreground", "-k", "5", str(longest), "srun", "--job-name=modelfs"]
        srun += ["--nodes=1", "--ntasks=1", "--chdir=/", f"--immediate={self._patience}"]
        if not self._job:
            srun.append(f"--time={min([math.ceil(seconds / 60) + 1, *self._minute_limits])}")
        one = shlex.join([*srun, *self._placement])
        one += ' --nodelist="$0" sh <script >"$0.out" 2>"$0.err"; exit 0'
        fan_out = _FAN_OUT.format(
            script=shlex.quote(shell.frame(script, seconds)),
            names=shlex.join(names),
            at_once=AT_ONCE,
            one=shlex.quote(one),
        )
        waves = math.ceil(len(names) / AT_ONCE)
        lines = self._ask(fan_out, waves * (longest + shell.GRACE))

        def output(line: str) -> shell.Output:
            stdout, stderr = map(base64.b64decode, line.split(" "))
            return shell.unframe(stdout, stderr, seconds)

        return each(dict(zip(names, lines, strict=True)), output)

    def _job_nodes(self, job: str) -> dict[str, str]:
        if not re.fullmatch("[0-9]+", job):
            raise BadInput(f"{job!r} is not a Slurm job's id")
        listed = self._ask(f"squeue --noheader --states=RUNNING --format=%N --jobs={job}")
        if not (nodes := hosts.parse_list(listed)):
            raise NotFound(f"job {job} is not running")
        return {node.name: "allocated" for node in nodes}

    def _partition_nodes(self, partition: str) -> tuple[str, dict[str, str]]:
        where = f"the partition {partition}" if partition else "the default partition"
        states = {}
        for line in self._ask("sinfo --all --noheader --Node --format='%N %P %T %l'"):
            node, its, state, limit = line.split()
            if its.rstrip("*") in partition.split(",") if partition else its.endswith("*"):
                states[node] = state
                if found := _TIME_LIMIT.fullmatch(limit):
                    days, hours, minutes = map(int, found.groups("0"))
                    self._minute_limits.add((days * 24 + hours) * 60 + minutes)
        if not states:
            raise NotFound(f"Slurm lists no node in {where}", "set partition to one in `sinfo`")
        return where, states

    def _ask(self, script: str, seconds: float = _QUERY_SECONDS) -> list[str]:
        try:
            return shell.run(self._login, script, seconds).checked().decode().splitlines()
        except ModelfsError as error:
            raise type(error)(f"login node: {error.cause}", error.remedy) from None
