"""`modelfs` itself on every node, and the order that lets a shared tier spare the origin."""

import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from modelfs import errors
from modelfs.cluster import shell
from modelfs.cluster.description import Cluster
from modelfs.cluster.nodes import Nodes, Results, each, succeeded
from modelfs.control import messages
from modelfs.errors import BadInput, ModelfsError

_STATUS_SECONDS = 60
_FIRST_TRIES = 3
_LONGEST_PAUSE = 30  # under Slurm, each look is a job
_NO_SUCH_PROGRAM = 127


class Tier(msgspec.Struct):
    url: str
    publish: bool
    uploading: int
    error: str | None = None


class Status(msgspec.Struct):
    """The part of a status that is needed here, since nodes may run other versions."""

    version: str
    read_path: str
    used: int
    limit: int
    models: int
    transfers: list[Any]
    shared: Tier | None = None


class _Failure(msgspec.Struct):
    error: messages.Failed


@dataclass(frozen=True)
class Answer[T]:
    value: T
    document: Any  # all that the node printed


@dataclass(frozen=True)
class Fleet:
    cluster: Cluster
    nodes: Nodes

    def status(self, names: Sequence[str], seconds: float) -> Results[Answer[Status]]:
        return self._ask(names, "status", [], Status, seconds)

    def fetch(
        self,
        command: str,
        arguments: Sequence[str],
        seconds: float,
        publish_seconds: float | None,
        note: Callable[[str], None],
    ) -> Results[Answer[messages.Fetched]]:
        """`prefetch` or `pin`. With no `publish_seconds`, no node goes first."""

        def on(names: Sequence[str]) -> Results[Answer[messages.Fetched]]:
            return self._ask(names, command, arguments, messages.Fetched, seconds)

        names = self.nodes.names
        done: Results[Answer[messages.Fetched]] = {}
        if publish_seconds is not None and len(names) > 1:
            states = self.status(names, min(seconds, _STATUS_SECONDS))
            done = {name: got for name, got in states.items() if isinstance(got, ModelfsError)}
            for publishers in _publishers(succeeded(states)):
                failed: Results[Answer[messages.Fetched]] = {}
                for first in publishers[:_FIRST_TRIES]:
                    note(f"{first} fetches first, for the shared tier")
                    if not succeeded(result := on([first])):
                        failed |= result
                        continue
                    done |= result  # those that failed may lack only the origin, and go again
                    if trouble := self._await_uploads(first, publish_seconds):
                        note(f"the others go ahead, though {first} {trouble}")
                    break
                else:
                    done |= failed
        done |= on([name for name in names if name not in done])
        return {name: done[name] for name in names}

    def _await_uploads(self, name: str, seconds: float) -> str | None:
        deadline, pause = time.monotonic() + seconds, 0.5
        while True:
            state = self.status([name], _STATUS_SECONDS)[name]
            if isinstance(state, ModelfsError):
                return f"did not say what it has published: {state.cause}"
            if not (tier := state.value.shared) or not tier.uploading:
                return None
            if tier.error:
                return f"has trouble with the tier: {errors.printable(tier.error)}"
            if (left := deadline - time.monotonic()) <= 0:
                return f"still has {tier.uploading} to upload"
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _program(self) -> str:
        if named := self.cluster.own_setting("program"):
            return shell.path_word(named)
        if self.cluster.slurm or self.cluster.hosts:
            return "modelfs"
        return shlex.join([sys.executable, "-P", "-m", "modelfs"])  # which may not be on PATH

    def _ask[T](
        self,
        names: Sequence[str],
        command: str,
        arguments: Sequence[str],
        kind: type[T],
        seconds: float,
    ) -> Results[Answer[T]]:
        script = f"exec {self._program()} {shlex.join([command, '--json', *arguments])}"
        if mount := self.cluster.own_setting("mount"):
            script = f"export MODELFS_MOUNT={shell.path_word(mount)}\n{script}"
        return each(self.nodes.run(names, script, seconds), lambda output: _answer(output, kind))


def _publishers(states: dict[str, Answer[Status]]) -> list[list[str]]:
    """For each tier that several nodes share, those of them that publish."""
    tiers: dict[str, dict[str, bool]] = defaultdict(dict)
    for name, state in states.items():
        if tier := state.value.shared:
            tiers[tier.url.rstrip("/")][name] = tier.publish
    return [[name for name in nodes if nodes[name]] for nodes in tiers.values() if len(nodes) > 1]


def _answer[T](output: shell.Output, kind: type[T]) -> Answer[T]:
    if output.code == _NO_SUCH_PROGRAM:
        remedy = "install modelfs there, or name it as `program` under `modelfs`"
        raise ModelfsError(output.failure().cause, remedy)
    try:
        document = msgspec.json.decode(output.stdout)
        if not output.code:
            return Answer(msgspec.convert(document, kind), document)
        if isinstance(document, dict) and "options" in document:
            options = msgspec.convert(document, messages.Choice).options
            raise BadInput(
                f"the repo holds {len(options)} quantisations",
                f"choose with --include: {', '.join(' '.join(o.include) for o in options)}",
            )
        failed = msgspec.convert(document, _Failure).error
    except msgspec.DecodeError as error:
        if output.code:
            raise output.failure() from None
        raise ModelfsError(f"the node's answer is not understood ({error})") from None
    raise errors.by_name(failed.kind)(failed.cause, failed.remedy)
