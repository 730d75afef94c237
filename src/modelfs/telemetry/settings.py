"""What the operator chooses: where metrics are served, and whether events are kept."""

import os
import re

from modelfs.errors import BadInput

Address = tuple[str, int]

_ADDRESS = re.compile(
    r"(?:http://)?(?:(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})(?:/|/metrics)?",
    re.ASCII | re.IGNORECASE,
)


def is_tracking() -> bool:
    """Whether this process may record usage events."""
    values = (os.environ.get(name, "") for name in ("DO_NOT_TRACK", "MODELFS_DO_NOT_TRACK"))
    return not any(value.strip().lower() in ("1", "on", "yes", "true") for value in values)


def parse_address(text: str) -> Address | None:
    """A bare port is on loopback, and `:port` on every IPv4 interface, as exporters have it."""
    if text.lower() in ("", "off", "false", "no"):
        return None
    match = _ADDRESS.fullmatch(text)
    if not match or not 1 < int(match["port"]) < 1 << 16:  # 1 is somebody's "true"
        raise BadInput(f"{text!r} is not a host and a port", 'write one like "127.0.0.1:9477"')
    host = match["v6"] or match["host"]
    return "127.0.0.1" if host is None else host or "0.0.0.0", int(match["port"])
