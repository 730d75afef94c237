"""What the kernel says of another process."""

from pathlib import Path


def status(pid: int) -> dict[str, str]:
    """The fields of /proc/PID/status, or none if it is gone or hidden."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
    except OSError:
        return {}
    return dict(line.partition(":\t")[::2] for line in lines)
