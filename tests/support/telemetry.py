"""What an operator sees: a scrape, the events, and commands that another user runs."""

import http.client
import json
import socket
import subprocess
import sys
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from tests.support.readers import NOBODY, eventually, run

# The checkout may be in a closed folder, so the command is loaded before the user changes.
_AS_USER = """
import os, sys
from modelfs import cli
from modelfs.cli import usage
from modelfs.telemetry import events
uid, *groups = map(int, sys.argv.pop(1).split())
os.setgroups(groups); os.setgid(uid); os.setuid(uid)
cli.main()
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Metrics:
    """An address for a daemon's metrics. Call it for the sum of the samples with these labels."""

    def __init__(self) -> None:
        self.port = free_port()
        self.setting = f'metrics = "127.0.0.1:{self.port}"\n'

    def text(self) -> str:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

        def connects() -> bool:
            try:
                connection.connect()
            except ConnectionRefusedError:
                return False
            return True

        eventually(connects)
        connection.request("GET", "/metrics")
        with connection.getresponse() as response:
            assert response.status == 200
            return response.read().decode()

    def samples(self) -> list:
        return [s for family in text_string_to_metric_families(self.text()) for s in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        named = [sample for sample in self.samples() if sample.name == f"modelfs_{name}"]
        found = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(found)


def printed(fs, kind: str | None = None) -> list[dict]:
    """The events on the daemon's standard error."""
    events = [json.loads(line) for line in fs.log().splitlines() if line.startswith("{")]
    return [event for event in events if kind in (None, event["event"])]


def kept(fs, name: str) -> list[dict]:
    """The events in one of the cache's logs, oldest first."""
    paths = sorted((fs.cache / "usage").glob(f"{name}*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def load(folder, *names: str) -> None:
    """Read files in a process of their own, as a job would."""
    done = run("cat", *(folder / name for name in names))
    assert done.returncode == 0, done.stderr


def cli_as(fs, *words: str, groups: Sequence[int] = ()) -> str:
    identity = " ".join(map(str, [NOBODY, *groups]))
    return subprocess.run(
        [sys.executable, "-c", _AS_USER, identity, *words],
        env=fs.environment() | {"MODELFS_MOUNT": str(fs.path)},
        cwd="/",
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
