"""modelfs and its peers, each started afresh with an empty cache."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.mount import Mount, clean_environment
from tests.support.system import force_unmount, mount_count

from .models import Model
from .origin import CONNECTION_RATE, Origin
from .patterns import Timing
from .results import Results
from .workers import BenchmarkError, Readers, start_worker

MODELFS = "modelfs"
MODELFS_SERVED = "modelfs-served"
RCLONES = {
    "rclone": "--vfs-cache-mode full",
    "rclone-tuned": "--vfs-cache-mode full --vfs-read-chunk-streams 16 --vfs-read-chunk-size 4M"
    " --vfs-read-ahead 256M --max-read-ahead 1M",
}
MOUNTS = (MODELFS, MODELFS_SERVED, *RCLONES)
# Each with the modules to import ahead of the clock.
DOWNLOADERS = {
    "snapshot_download": ("huggingface_hub._snapshot_download",),
    "hf_transfer": ("huggingface_hub.hf_api", "hf_transfer"),
}
CONTENDERS = (*MOUNTS, *DOWNLOADERS)
LOCAL = "local disk"
PEER_SECONDS = 4
HOPELESS_SECONDS = 60
# Peers that take a file by one connection, with the number of files that they take at a time.
FILES_AT_ONCE = {"rclone": 1, "snapshot_download": 8}


@dataclass(frozen=True)
class Running:
    """`download` must run before `folder` is read. A mount has none."""

    folder: Path
    cache: Path
    pid: int
    download: Callable[[], Timing] | None = None
    daemon: Mount | None = None


@dataclass(frozen=True)
class Arena:
    """What all measurements share."""

    origin: Origin
    readers: Readers
    scratch: Path
    rclone: str | None
    thorough: bool
    results: Results

    def has_time(self, name: str, spent: Iterable[float]) -> bool:
        """Whether to repeat a case. A slow peer's is not, so that a whole run stays short."""
        return self.thorough or name == MODELFS or sum(spent) < PEER_SECONDS

    def entrants(self, names: Sequence[str], model: Model, link: str) -> list[str]:
        """All but the peers that the rate of a connection would hold up for minutes."""
        slow = [
            name
            for name, files in FILES_AT_ONCE.items()
            if name in names
            and model.size / min(files, len(model.shards)) > HOPELESS_SECONDS * CONNECTION_RATE
        ]
        if self.thorough or link != "shaped" or not slow:
            return list(names)
        print(f"Too slow for {model.title}, {link}, without --thorough: {', '.join(slow)}.\n")
        return [name for name in names if name not in slow]

    def record(self, model: Model, case: str, seconds: Mapping[str, float]) -> None:
        """Keep a case for the chart, if it sets modelfs beside another."""
        if MODELFS in seconds and len(seconds) > 1:
            self.results.put(model.title, model.size, case, seconds)

    @contextmanager
    def start(self, name: str, model: Model, config: str | None = None) -> Iterator[Running]:
        """`config` is for modelfs."""
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as root,
            self._open(name, model, Path(root), config) as running,
        ):
            yield running

    def _open(
        self, name: str, model: Model, root: Path, config: str | None
    ) -> AbstractContextManager[Running]:
        url = self.origin.url()
        if name in RCLONES:
            assert self.rclone
            words = [":http:", "--http-url", f"{url}/{model.repo}/resolve/main/"]
            return rclone_mount(self.rclone, [*words, *RCLONES[name].split()], url, root)
        if name in DOWNLOADERS:
            return _downloader(name, url, model, root)
        return _modelfs(name == MODELFS, url, model, root, config)


def client_environment(root: Path, url: str) -> dict[str, str]:
    """For a process that uses huggingface_hub."""
    off = {f"HF_HUB_DISABLE_{part}": "1" for part in ("XET", "TELEMETRY", "PROGRESS_BARS")}
    return clean_environment(root, url) | off


def cpu_seconds(pid: int) -> float:
    """What a process has used so far, in all its threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def _modelfs(
    passthrough: bool, url: str, model: Model, root: Path, config: str | None
) -> Iterator[Running]:
    with Mount(root, url, passthrough=passthrough, config=config) as mount:
        mount.model(
            "bench/absent"
        ).exists()  # loads the Hub's client, as the peers do off the clock
        try:
            yield Running(mount.model(model.repo), mount.cache, mount.pid, daemon=mount)
        except BenchmarkError as error:
            raise BenchmarkError(f"{error}\ndaemon log:\n{mount.log()}") from error


@contextmanager
def rclone_mount(program: str, words: list[str], url: str, root: Path) -> Iterator[Running]:
    """`words` are the remote and its flags."""
    folder, cache = root / "mnt", root / "cache"
    folder.mkdir()
    command = [program, "mount", *words, str(folder), "--read-only", "--quiet"]
    command += ["--cache-dir", str(cache), "--config", ""]
    with subprocess.Popen(command, env=clean_environment(root, url)) as process:
        try:
            deadline = time.monotonic() + 30
            while not mount_count(folder):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError("rclone did not mount")
                time.sleep(0.05)
            yield Running(folder, cache, process.pid)
        finally:
            process.kill()
            force_unmount(folder)


@contextmanager
def _downloader(name: str, url: str, model: Model, root: Path) -> Iterator[Running]:
    folder = root / "model"
    with start_worker(*DOWNLOADERS[name], env=client_environment(root, url)) as worker:
        yield Running(folder, folder, worker.pid, lambda: worker.run(name, model.repo, folder))
