"""Files and folders on nodes. These need no modelfs there."""

import base64
import posixpath
import shlex

from modelfs.cluster import binds, shell
from modelfs.cluster.description import Cluster
from modelfs.cluster.nodes import Nodes, Results, each
from modelfs.errors import BadInput, NotFound
from modelfs.units import MIB

MAX_CONFIG = 4 * MIB

_CHECK = """
for source in {sources}; do
    if said=$(LC_ALL=C stat -L -c '' -- "$source" 2>&1); then echo; else echo "${{said##*: }}"; fi
done
"""

# Through a link, to keep it. A file that is there keeps its owner and mode.
_WRITE = """
set -e
file=$(readlink -m -- {path})
if [ -e "$file" ] && [ ! -f "$file" ]; then printf '%s is not a file\\n' "$file" >&2; exit 1; fi
mkdir -p -- "${{file%/*}}/"
draft=$(mktemp -- "${{file%/*}}/.modelfs-XXXXXXXX")
trap 'rm -f -- "$draft"' EXIT
trap exit TERM
printf %s {content} | base64 -d >"$draft"
if [ -e "$file" ]
then cp --attributes-only --preserve=mode,ownership -- "$file" "$draft"
else chmod "$(printf %o $(({mode} & ~$(umask))))" "$draft"
fi
sync -- "$draft"
mv -fT -- "$draft" "$file"
"""


def locate(cluster: Cluster, text: str, in_container: bool | None) -> str:
    """The path on the nodes. With `in_container` None, the mounts tell which side it is from."""
    if not binds.plain(text):
        raise BadInput("a path is empty")
    if in_container:
        return str(binds.to_host(cluster.mounts(), binds.absolute(text)))
    if text.startswith("/") and in_container is None:
        outside = binds.either_to_host(cluster.mounts(), path := binds.absolute(text))
        return text if outside == path else str(outside)
    if not _rooted(text):
        text = posixpath.join(binds.plain(cluster.job_dir()), text)
    if not _rooted(text):
        raise BadInput(f"{text} is a relative path", "begin it with / or ~/, or set job_dir")
    return text


def _rooted(path: str) -> bool:
    return f"{path}/".startswith(("/", "~/"))


def sources(cluster: Cluster) -> list[str]:
    if not (mounts := cluster.mounts()):
        raise BadInput(f"{cluster.name} has no mounts to check")
    return list(dict.fromkeys(str(bind.source) for bind in mounts))


def check(nodes: Nodes, paths: list[str], seconds: float) -> Results[list[str]]:
    def verdict(output: shell.Output) -> list[str]:
        reasons = output.checked().decode(errors="replace").splitlines()
        missing = [
            path if reason == "No such file or directory" else f"{path} ({reason})"
            for path, reason in zip(paths, reasons, strict=True)
            if reason
        ]
        if missing:
            raise NotFound(f"missing {', '.join(missing)}")
        return paths

    return each(nodes.run(nodes.names, _CHECK.format(sources=shlex.join(paths)), seconds), verdict)


def make_folders(nodes: Nodes, paths: list[str], seconds: float) -> Results[list[str]]:
    return _change(nodes, f"mkdir -p -- {' '.join(map(shell.path_word, paths))}", paths, seconds)


def write(nodes: Nodes, path: str, content: bytes, mode: int, seconds: float) -> Results[list[str]]:
    """A reader finds the old content or the new, and never a part."""
    encoded = shlex.quote(base64.b64encode(content).decode())
    script = _WRITE.format(path=shell.path_word(path), content=encoded, mode=mode & 0o666)
    return _change(nodes, script, [path], seconds)


def _change(nodes: Nodes, script: str, paths: list[str], seconds: float) -> Results[list[str]]:
    def done(output: shell.Output) -> list[str]:
        output.checked()
        return paths

    return each(nodes.run(nodes.names, script, seconds), done)
