"""When a command's result is durable."""

from contextlib import AbstractContextManager, nullcontext, suppress

from modelfs.cache import Cache
from modelfs.control import messages
from modelfs.errors import ModelfsError


def is_news(request: messages.Prefetch, files: list[messages.FetchedFile]) -> bool:
    return request.pin or request.force or not all(file.cached for file in files)


def required(changed: bool) -> AbstractContextManager[None]:
    """A disk that takes no writes fails only a command that has something of its own to save."""
    return nullcontext() if changed else suppress(OSError, ModelfsError)


async def save(cache: Cache, changed: bool) -> None:
    with required(changed):
        await cache.store.sync_names()
        await cache.index.flush()
