"""Sizes and durations as people write them."""

import re
from decimal import Decimal

from modelfs.errors import BadInput

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
GB = 10**9

_NUMBER = r"(\d{1,18}(?:\.\d{0,9})?|\.\d{1,9})"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgtp])(i?))?b?", re.ASCII | re.IGNORECASE)
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]*)\s*", re.ASCII)
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}


def parse_size(text: str) -> int:
    """Bytes in `500G`, `500 GB` or `0.5TiB`. An `i` makes the unit a power of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{text!r} is not a size", "write one like 500GB, 500G or 0.5TiB")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `5 min` or `1h30m`. A bare number is seconds."""
    clean = text.strip().lower()
    if re.fullmatch(_NUMBER, clean, re.ASCII):
        return float(clean)
    parts = _DURATION_PART.findall(clean)
    if not parts or _DURATION_PART.sub("", clean) or any(unit not in _SECONDS for _, unit in parts):
        raise BadInput(f"{text!r} is not a duration", "write one like 30s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
