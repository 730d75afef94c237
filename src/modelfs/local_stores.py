"""Keeps local stores and the tier's folder apart from the mount and the cache."""

import os
from pathlib import Path

from modelfs import targets
from modelfs.config import Config
from modelfs.errors import BadInput
from modelfs.store_settings import LocalSettings

_REMEDY = "choose one that is apart from it"


def check_apart(config: Config, point: Path) -> None:
    """The daemon would wait for itself in its own mount, and show its cache to all readers."""
    for what, other in (("mount", point), ("cache", config.cache_dir)):
        for name, settings in config.stores.items():
            if not isinstance(settings, LocalSettings):
                continue
            folder = real_path(settings.path, point)
            if folder.is_relative_to(other) or other.is_relative_to(folder):
                raise BadInput(
                    f"the folder {settings.path} of the store {name} is in or above the {what}",
                    _REMEDY,
                )
        tier = config.shared.folder if config.shared else None
        if tier and real_path(tier, point).is_relative_to(other):
            raise BadInput(f"the shared tier's folder {tier} is in the {what}", _REMEDY)


def real_path(folder: Path, point: Path) -> Path:
    """No link is followed into a mount."""
    return point if targets.in_mount(str(folder)) else Path(os.path.realpath(folder))
