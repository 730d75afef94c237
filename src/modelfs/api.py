"""The Python API. Each call finds its daemon as a command does, and blocks until it is done."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from modelfs import targets
from modelfs.control import client, messages
from modelfs.values import Value, spell

Target = str | os.PathLike[str]
Patterns = str | Iterable[str]
OnProgress = Callable[[int, int], object]


def path(target: Target, *, named: bool = False) -> Path:
    """A target's path in the mount, or a local path as it is. Fetches no file.

    `named` makes it end in a unique folder name, for loaders that go by that name.
    """
    if targets.is_local(_text(target)):
        return Path(target)
    daemon, parts = _find(target)
    return daemon.path_of(daemon.call(messages.Locate(parts), messages.Location), named)


def prefetch(
    target: Target,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    force: bool = False,
    progress: OnProgress | None = None,
) -> Path:
    """Fetch what a loader needs, and return its path, which names the commit that was fetched.

    `progress` is called with the bytes done and the bytes in all, a few times a second.
    """
    return _fetch(target, include, exclude, force, progress, pin=False)


def pin(
    target: Target,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    force: bool = False,
    progress: OnProgress | None = None,
) -> Path:
    """As `prefetch`, and keep the revision from eviction until `modelfs unpin`."""
    return _fetch(target, include, exclude, force, progress, pin=True)


def engine(
    recipe: str, model: Target, options: Mapping[str, Value] | None = None, *, build: bool = False
) -> Path:
    """An engine's folder. Its first read builds it, unless `build` has done so here."""
    daemon, parts = _find(model)
    spelled = {key: spell(value) for key, value in (options or {}).items()}
    added = daemon.call(messages.AddEngine(recipe, parts, spelled), messages.Engine)
    if build:
        daemon.call(messages.BuildEngine(tuple(added.path.split("/"))), messages.Engine)
    return daemon.folder() / added.path


def _text(target: Target) -> str:
    """A relative Path has lost its `./`, so it would pass for a repo id."""
    return target if isinstance(target, str) else str(Path(os.path.expanduser(target)).absolute())


def _find(target: Target) -> tuple[client.Client, tuple[str, ...]]:
    found = targets.parse(_text(target))
    return client.find(found.mount), found.path


def _fetch(
    target: Target,
    include: Patterns,
    exclude: Patterns,
    force: bool,
    progress: OnProgress | None,
    pin: bool,
) -> Path:
    def on_progress(event: messages.Progress) -> None:
        if progress and event.total:
            progress(event.done, event.total)

    daemon, parts = _find(target)
    request = messages.Prefetch(parts, _patterns(include), _patterns(exclude), force, pin=pin)
    answer = daemon.prefetch(request, on_progress)
    if isinstance(answer, messages.Choice):
        raise answer.error()
    size = sum(file.size for file in answer.files)
    on_progress(messages.Progress(size, size))
    for warning in answer.warnings():
        warnings.warn(warning, stacklevel=3)
    place = daemon.call(messages.Locate(parts), messages.Location)
    return daemon.path_of(replace(place, rev=answer.commit or place.rev))


def _patterns(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
