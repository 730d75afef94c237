"""Processes that have started and imported their modules before any clock runs."""

import json
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from .models import Model
from .patterns import RANKS, Pattern, Timing, ranks_of

JOB_SECONDS = 900


class BenchmarkError(Exception):
    pass


class Worker:
    """The other end of `benchmark.jobs`. It has ended if `process` has."""

    def __init__(self, process: subprocess.Popen[str], jobs: IO[str], answers: IO[str]):
        self.pid = process.pid
        self._process, self._input, self._output = process, jobs, answers
        self._line()

    def submit(self, job: str, *arguments: object) -> None:
        print(json.dumps([job, arguments], default=str), file=self._input, flush=True)

    def result(self) -> Timing:
        return Timing(*json.loads(self._line()))

    def run(self, job: str, *arguments: object) -> Timing:
        self.submit(job, *arguments)
        return self.result()

    def _line(self) -> str:
        deadline = time.monotonic() + JOB_SECONDS
        while not (ready := select.select([self._output], [], [], 1)[0]):
            if self._process.poll() is not None:
                break
            if time.monotonic() > deadline:
                raise BenchmarkError(f"a worker gave no answer in {JOB_SECONDS} s")
        if not ready or not (line := self._output.readline()):
            raise BenchmarkError(f"a worker exited with {self._process.wait()}")
        return line


@contextmanager
def start_worker(*modules: str, env: Mapping[str, str] | None = None) -> Iterator[Worker]:
    """Enter this outside any mount that it reads: only unmounting frees a hung reader."""
    with subprocess.Popen(
        [sys.executable, "-m", "benchmark.jobs", *modules],
        cwd=Path(__file__).parent.parent,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdin and process.stdout
            yield Worker(process, process.stdin, process.stdout)
        finally:
            process.kill()


class Readers:
    def __init__(self, workers: list[Worker]):
        self.workers = workers

    def load(self, model: Model, folder: Path, pattern: Pattern, check: bool = True) -> Timing:
        """Read `model` at `folder`, and fail unless the bytes are the source's."""
        for rank in ranks_of(pattern):
            self.workers[rank].submit("load", folder, pattern, rank, check)
        starts, ends, sums = zip(
            *(self.workers[r].result() for r in ranks_of(pattern)), strict=True
        )
        if (check or pattern != "read") and sum(sums) != model.checksums[pattern]:
            raise BenchmarkError(f"the {pattern} pattern got wrong bytes from {folder}")
        return Timing(min(starts), max(ends))


@contextmanager
def start_readers() -> Iterator[Readers]:
    with ExitStack() as stack:
        yield Readers([stack.enter_context(start_worker("safetensors")) for _ in range(RANKS)])
