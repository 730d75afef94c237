"""Programs and old libraries that scripts/test installs in .tools."""

from pathlib import Path

import pytest


def tool(name: str) -> Path:
    path = Path(__file__).parents[2] / ".tools" / name
    if not path.exists():
        pytest.skip(f"{path} is missing; scripts/test installs it")
    return path
