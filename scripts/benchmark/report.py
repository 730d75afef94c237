"""Markdown for the results."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median

PACKAGES = ("modelfs", "pyfuse3", "huggingface_hub", "hf_transfer", "safetensors", "numpy")


@dataclass(frozen=True)
class Target:
    subject: str
    goal: str
    measured: str
    met: bool


def lead_target(subject: str, lead: float, peer: str, ratios: Mapping[str, float]) -> Target:
    """`ratios` are our speed over the peer's, in each case."""
    measured = ", ".join(f"{case} {ratio:.2f}x" for case, ratio in ratios.items())
    return Target(subject, f"at least {lead:.3g}x {peer}", measured, min(ratios.values()) >= lead)


def gb_a_second(size: int, seconds: float) -> str:
    return f"{size / seconds / 1e9:.1f}"


def spread(times: Sequence[float]) -> str:
    """The median, with the range."""
    return f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, note: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    print("\n\n".join(filter(None, [f"### {title}", note, "\n".join(lines)])) + "\n", flush=True)


def print_targets(targets: Sequence[Target]) -> None:
    rows = [(t.subject, t.goal, t.measured, "met" if t.met else "**missed**") for t in targets]
    print_table("Targets", "", ("", "target", "measured", "result"), rows)


def print_machine(scratch: Path, rclone: str | None) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    filesystem = _first_line("findmnt", "--noheadings", "-o", "FSTYPE", "--target", str(scratch))
    installed = {name: d.version for name in PACKAGES for d in metadata.distributions(name=name)}
    versions = [f"Python {platform.python_version()}", *map(" ".join, installed.items())]
    if rclone:
        versions.append(_first_line(rclone, "version"))
    rows = [
        ("CPU", f"{_cpu_name()}, {os.process_cpu_count()} cores"),
        ("memory", f"{memory / 2**30:.0f} GiB"),
        ("kernel", f"Linux {platform.release()}, {filesystem}, uid {os.geteuid()}"),
        ("versions", ", ".join(versions)),
    ]
    print_table("Machine", "", ("", ""), rows)


def _cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _first_line(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
