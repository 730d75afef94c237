"""Usage: python __main__.py RECIPE (--version | --model=DIR --out=DIR [--OPTION=VALUE]...)

The folder is loaded as a package of its own, since this Python need not have modelfs.
"""

import importlib
import os
import sys
import types

_PACKAGE = "modelfs_builders"


def main(recipe: str, *arguments: str) -> None:
    folder = os.path.dirname(os.path.realpath(__file__))
    # Its modules are named after the libraries that they use, and would hide them.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.modules[_PACKAGE] = package = types.ModuleType(_PACKAGE)
    package.__path__ = [folder]
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

    builder = importlib.import_module(f"{_PACKAGE}.{recipe.replace('-', '_')}")
    options = dict(argument.removeprefix("--").partition("=")[::2] for argument in arguments)
    if "version" in options:
        print(", ".join(builder.versions(options)))
    else:
        builder.build(options)


if __name__ == "__main__":
    main(*sys.argv[1:])
