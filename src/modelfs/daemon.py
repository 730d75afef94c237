"""Wires the parts together in one trio nursery."""

import dataclasses
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import trio

from modelfs import logs, mounts, notify
from modelfs.cache import Cache, open_cache
from modelfs.config import SYSTEM_FILE, Config
from modelfs.control import commands
from modelfs.control.report import MountState
from modelfs.control.server import Server
from modelfs.engines.toolbox import Toolbox
from modelfs.errors import BadInput, ModelfsError, as_error
from modelfs.kernel import device
from modelfs.kernel.session import Session, mounted
from modelfs.origins.hub import Hub
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.root import Tree
from modelfs.units import format_size

log = logging.getLogger(__name__)

_SERVICE_SECRETS = [SYSTEM_FILE.with_name(name) for name in ("token", "environment")]
_SAVE_ON_EXIT = 30  # seconds


def run(mountpoint: Path, config: Config) -> None:
    """Serve until a signal or an unmount."""
    logs.set_up()
    point = Path(os.path.realpath(mountpoint))
    config = dataclasses.replace(config, cache_dir=Path(os.path.realpath(config.cache_dir)))
    _check_apart(point, config.cache_dir)
    hub = Hub(config)
    device.prepare(point)
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # sent when a file that we lease is opened
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(0.001)  # the longest that busy Python code delays a served read
    with open_cache(config) as cache:
        try:
            trio.run(_main, point, config, cache, hub)
        except ExceptionGroup as group:
            if len(group.exceptions) == 1 and isinstance(group.exceptions[0], ModelfsError):
                raise group.exceptions[0] from None
            raise


def _check_apart(point: Path, cache_dir: Path) -> None:
    """The daemon would wait for itself if it read its own mount."""
    holder = mounts.mount_holding(cache_dir)
    if cache_dir.is_relative_to(point) or (holder and holder.fs_type == mounts.FS_TYPE):
        raise BadInput(f"the cache folder {cache_dir} is inside the mount", "choose one outside it")
    if point.is_relative_to(cache_dir):
        raise BadInput(f"the mount point {point} is inside the cache", "choose one outside it")


async def _main(point: Path, config: Config, cache: Cache, hub: Hub) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            scheduler = Scheduler(cache, config, nursery)
            tree = Tree(
                hub,
                scheduler,
                Toolbox(point, [config.cache_dir, *hub.gate.secrets(), *_SERVICE_SECRETS], nursery),
                nursery,
            )
            server = Server(tree.access)
            with mounted(point, server.name, tree, nursery) as session:
                nursery.start_soon(scheduler.run)
                nursery.start_soon(cache.mapped.run)
                answer = partial(commands.answer, tree, partial(_state, point, session))
                nursery.start_soon(server.run, answer)
                nursery.start_soon(_end_on_signal, signals, session)
                nursery.start_soon(_feed_watchdog)
                gc.freeze()  # what start-up made lives on, and would slow every collection
                limit = format_size(cache.budget.limit)
                log.info("mounted at %s, limit %s; %s", point, limit, session.passthrough.reason)
                notify.notify("READY=1")
                await session.ended.wait()
                notify.notify("STOPPING=1")
            nursery.cancel_scope.cancel()
        with trio.move_on_after(_SAVE_ON_EXIT):
            try:
                await cache.store.save_all()
            except OSError as error:
                log.warning("unfinished downloads were not saved: %s", as_error(error))
    log.info("unmounted %s", point)


def _state(point: Path, session: Session) -> MountState:
    passthrough, open_files = session.passthrough, len(session.handles.by_id)
    return MountState(
        point, passthrough.enabled, passthrough.reason, open_files, session.reads.count
    )


async def _end_on_signal(signals: AsyncIterator[int], session: Session) -> None:
    await anext(signals)
    session.ended.set()


async def _feed_watchdog() -> None:
    while interval := notify.watchdog_interval():
        notify.notify("WATCHDOG=1")
        await trio.sleep(interval)
