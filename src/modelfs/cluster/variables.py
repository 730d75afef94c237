"""This machine's environment variables in a cluster file's values."""

import os
import re

from modelfs.errors import BadInput

_VARIABLE = re.compile(
    r"\$\$|\$([A-Za-z_]\w*)|\$\{([^}]*)\}|(?:^|(?<=:))\{(\w+)\}(?=:|$)", re.ASCII
)


def expand(text: str) -> str:
    """`$NAME`, `${NAME}`, and `{NAME}` as a whole field between colons. `$$` is a dollar sign.

    An empty variable is refused, since it would turn `${ROOT}/data` into another valid path.
    """

    def value(found: re.Match[str]) -> str:
        if not found.lastindex:
            return "$"
        if not (known := os.environ.get(name := found[found.lastindex])):
            raise BadInput(
                f"{text} needs the variable {name}, which is unset or empty",
                "export it, or write $$ for a dollar sign",
            )
        return known

    return _VARIABLE.sub(value, text)
