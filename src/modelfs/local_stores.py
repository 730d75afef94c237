"""Keeps local stores apart from the mount and the cache."""

import os
from pathlib import Path

from modelfs import targets
from modelfs.config import Config
from modelfs.errors import BadInput
from modelfs.store_settings import LocalSettings


def check_apart(config: Config, point: Path) -> None:
    """The daemon would wait for itself in its own mount, and show its cache to all readers."""
    for name, settings in config.stores.items():
        if not isinstance(settings, LocalSettings):
            continue
        mounted = targets.in_mount(str(settings.path))  # so that no link is followed into one
        folder = point if mounted else Path(os.path.realpath(settings.path))
        for what, other in (("mount", point), ("cache", config.cache_dir)):
            if folder.is_relative_to(other) or other.is_relative_to(folder):
                raise BadInput(
                    f"the folder {settings.path} of the store {name} is in or above the {what}",
                    "choose one that is apart from it",
                )
