"""The `modelfs` command."""

import gc
import os
import signal
import sys
from collections import UserDict
from importlib import import_module

import click

from modelfs.cli import output
from modelfs.cli.tracking import tracked
from modelfs.errors import BadInput, ModelfsError

# Each command's module in this package, which is imported only when the command is needed.
COMMANDS = {
    "cluster": "cluster",
    "completion": "completion",
    "doctor": "doctor",
    "engine": "engine",
    "import": "importing",
    "install": "install",
    "ls": "report",
    "mount": "mount",
    "path": "report",
    "pin": "fetch",
    "prefetch": "fetch",
    "refresh": "manage",
    "reload": "reload",
    "rm": "manage",
    "status": "report",
    "top": "top",
    "unpin": "manage",
    "usage": "usage",
    "verify": "verify",
    "why": "report",
}


class _Commands(UserDict[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        found = vars(import_module(f"{__name__}.{COMMANDS[name]}")).values()
        return next(c for c in found if isinstance(c, click.Command) and c.name == name)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=_Commands.fromkeys(COMMANDS),
)
@click.version_option(package_name="modelfs", message="%(package)s %(version)s")
def modelfs() -> None:
    """Hugging Face models at plain paths.

    A TARGET is owner/name[@rev], a Hub URL, s3://bucket/key, an engine's hash or a path in the
    mount. Where there are several mounts, MODELFS_MOUNT chooses one.
    """


def main() -> None:
    arguments = sys.argv[1:]
    try:
        code = _run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        _end_by(signal.SIGPIPE)
    except KeyboardInterrupt, click.Abort:
        _end_by(signal.SIGINT)
    gc.freeze()  # spares the exit a last collection
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    if instruction := os.environ.get("_MODELFS_COMPLETE"):
        from modelfs.cli import completion

        return completion.answer(modelfs, instruction)
    try:
        with tracked(arguments):
            _invoke(arguments)
    except click.exceptions.Exit as exit_:
        return exit_.exit_code
    except ModelfsError as error:
        output.failure(error, as_json="--json" in arguments)
        return error.exit_code
    return 0


def _invoke(arguments: list[str]) -> None:
    """Click's failures and the system's leave here as ours."""
    try:
        with modelfs.make_context("modelfs", arguments.copy()) as context:
            modelfs.invoke(context)
    except click.exceptions.NoArgsIsHelpError as bare_group:
        click.echo(bare_group.message)
    except click.UsageError as wrong:
        command = wrong.ctx.command_path if wrong.ctx else "modelfs"
        raise BadInput(wrong.format_message().rstrip("."), f"see {command} --help") from None
    except BrokenPipeError:
        raise
    except OSError as failure:
        raise ModelfsError(str(failure)) from None


def _end_by(signal_number: signal.Signals) -> None:
    """Die of the signal itself, so that a calling shell stops its loop or pipeline too."""
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)
