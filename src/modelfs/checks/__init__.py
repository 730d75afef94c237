"""What `modelfs doctor` looks at. A check changes nothing."""

from typing import Literal

from msgspec import Struct

from modelfs.errors import ModelfsError


class Check(Struct):
    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    found: str
    remedy: str = ""
    exit_code: int = 0  # of the failure's kind


def failed(name: str, error: ModelfsError) -> Check:
    return Check(name, "failed", error.cause, error.remedy, error.exit_code)
