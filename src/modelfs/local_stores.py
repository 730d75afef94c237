"""Keeps local stores, the tier's folder, the mount and the cache apart."""

import os
from pathlib import Path

from modelfs import targets
from modelfs.config import Config
from modelfs.errors import BadInput
from modelfs.store_settings import LocalSettings, SharedSettings

_REMEDY = "choose one that is apart from it"


def check_apart(config: Config, point: Path) -> None:
    """The daemon would wait for itself in its own mount, and show its cache to all readers.

    Any host may publish what is private, so the tier is kept apart also on one that only reads.
    """
    tier = config.shared.folder if config.shared else None
    ours = {"mount": point, "cache": config.cache_dir}
    for what, other in ours.items():
        if tier and real_path(tier, point).is_relative_to(other):
            raise BadInput(f"the shared tier's folder {tier} is in the {what}", _REMEDY)
    closed = real_path(tier / SharedSettings.half(private=True), point) if tier else None
    for name, store in config.stores.items():
        if not isinstance(store, LocalSettings):
            continue
        folder, which = real_path(store.path, point), f"the folder {store.path} of the store {name}"
        for what, other in ours.items():
            if _overlap(folder, other):
                raise BadInput(f"{which} is in or above the {what}", _REMEDY)
        if store.public and closed and _overlap(folder, closed):
            raise BadInput(
                f"{which} is public, and would show the shared tier's private models to anybody",
                "move the tier out of it, or leave out public",
            )


def real_path(folder: Path, point: Path) -> Path:
    """No link is followed into a mount."""
    return point if targets.in_mount(str(folder)) else Path(os.path.realpath(folder))


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)
