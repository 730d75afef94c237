"""Shell completion. Names come from the daemon's memory, so the Hub is never asked."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from modelfs.control import client, messages
from modelfs.errors import ModelfsError
from modelfs.targets import SHORT_HASH

VARIABLE = "_MODELFS_COMPLETE"

_PATIENCE = 2  # seconds for which Tab may hold the shell up
_PLAIN = re.compile(r"[\w@%+=:,./~-]+")


class _Bash(shell_completion.BashComplete):
    """Bash splits words at @, : and =, so this goes by the line, and answers for its last piece."""

    source_template = """\
%(complete_func)s() {
    local kind value
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            plain) COMPREPLY+=("$value") ;;
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
        esac
    done < <(COMP_WORDS=${COMP_LINE:0:COMP_POINT} COMP_PIECE=$2 %(complete_var)s=bash_complete \\
        "${1/#\\~/$HOME}" 2>/dev/null)
}
complete -F %(complete_func)s %(prog_name)s
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        line = os.environ["COMP_WORDS"]
        words = shell_completion.split_arg_string(line)[1:]
        return (words, "") if line[-1:].isspace() or not words else (words[:-1], words[-1])

    def format_completion(self, item: CompletionItem) -> str:
        _, word = self.get_completion_args()
        return f"{item.type},{item.value.removeprefix(word.removesuffix(os.environ['COMP_PIECE']))}"


def answer(group: click.Command, instruction: str) -> int:
    shell_completion.add_completion_class(_Bash)
    return shell_completion.shell_complete(group, {}, "modelfs", VARIABLE, instruction)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell."""
    answer(context.find_root().command, f"{shell}_source")


def targets(command: str, word: str) -> list[CompletionItem]:
    """`command` is the path of the command, such as "modelfs engine log"."""
    if re.match(r"[/.~]", word):
        return [CompletionItem(word, type="file")]
    name = command.removeprefix("modelfs ")
    found: list[str] = []
    with suppress(ModelfsError):
        daemon = _daemon()
        if name == "engine add" or not name.startswith("engine "):
            found += _models(daemon, word, pinned=name == "unpin")
        if name not in ("engine add", "refresh"):
            engines = daemon.call(messages.ListEngines(), list[messages.Engine])
            found += [e.hash[:SHORT_HASH] for e in engines if e.pinned or name != "unpin"]
    return _starting(word, found)


def recipes(word: str) -> list[CompletionItem]:
    with suppress(ModelfsError):
        return _starting(word, _daemon().call(messages.ListRecipes(), list[str]))
    return []


def _daemon() -> client.Client:
    return client.Client(client.find().mount, _PATIENCE)


def _models(daemon: client.Client, word: str, pinned: bool) -> Iterator[str]:
    typed, at, _ = word.partition("@")
    for model in daemon.call(messages.ListModels(), list[messages.Model]):
        if not model.repo.lower().startswith(typed.lower()) or (pinned and not model.pinned):
            continue
        repo = typed + model.repo[len(typed) :]  # any letter case names the repo
        # Encoded, since a branch's name may hold what a shell would run.
        revs = [quote(ref.name) for ref in model.refs] or [model.commit[:SHORT_HASH]]
        yield from (f"{repo}@{rev}" for rev in revs) if at else [repo]


def _starting(word: str, names: list[str]) -> list[CompletionItem]:
    """Bash puts a name on the line as it is, and a store's key may hold what it would run."""
    plain = (name for name in set(names) if name.startswith(word) and _PLAIN.fullmatch(name))
    return [CompletionItem(name) for name in sorted(plain)]
