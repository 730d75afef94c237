"""Reads a small file that a person has written."""

from pathlib import Path

from modelfs.errors import BadInput

_MOST = 1 << 20


def read(file: Path, what: str) -> tuple[bytes, str]:
    """Its bytes, and its text with the line ends that it has."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST + 1)
        if len(content) > _MOST:
            raise BadInput(f"{file} is over 1 MiB, too large for {what}")
        return content, content.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text", "save it as UTF-8") from None
