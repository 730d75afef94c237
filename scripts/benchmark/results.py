"""The figures that the chart shows, kept in a file so that several runs can add to them."""

import json
from collections.abc import Mapping
from pathlib import Path

from .workers import BenchmarkError

PATTERN = "mmap"  # as safetensors loads
WARM = "warm"

Speeds = dict[str, float]  # GB/s of each contender


class Results:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.models: dict[str, dict[str, Speeds]] = {}  # by title, then by link or WARM
        if file and file.exists():
            try:
                self.models = json.loads(file.read_bytes())
            except (OSError, ValueError) as error:
                raise BenchmarkError(f"cannot read the results in {file}: {error}") from None

    def put(self, title: str, size: int, case: str, seconds: Mapping[str, float]) -> None:
        """A case is replaced whole, so that figures that stand side by side are of one run."""
        speeds = {name: round(size / time / 1e9, 4) for name, time in seconds.items()}
        self.models.setdefault(title, {})[case] = speeds
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(self.models, indent=2) + "\n")
