"""Wires the parts together in one trio nursery."""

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

from modelfs import logs, notify
from modelfs.cache import Cache, open_cache
from modelfs.config import SYSTEM_FILE
from modelfs.control.commands import Commands
from modelfs.control.report import MountState
from modelfs.control.server import Server
from modelfs.engines.toolbox import Toolbox
from modelfs.errors import BadInput, as_error
from modelfs.journal import Journal
from modelfs.kernel import connection as connections
from modelfs.kernel import device
from modelfs.kernel.connection import Connection
from modelfs.kernel.session import Session
from modelfs.notify import RESTART, SIGNALS
from modelfs.origins.hub import Hub
from modelfs.origins.tls_pool import POOL
from modelfs.settings import Settings
from modelfs.store_settings import secrets_of
from modelfs.transfer.scheduler import Scheduler
from modelfs.tree.root import Tree
from modelfs.units import format_size

log = logging.getLogger(__name__)

_SERVICE_SECRETS = [SYSTEM_FILE.with_name(name) for name in ("token", "environment")]
_SAVE_ON_EXIT = 30  # seconds


def run(mountpoint: Path, settings: Settings) -> None:
    """Serve until a signal or an unmount, on the last daemon's mount if systemd has kept it."""
    logs.set_up()
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # sent when a file that we lease is opened
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(0.001)  # the longest that busy Python code delays a served read
    connection = connections.inherit(mountpoint)
    try:
        journal = connection.journal if connection else Journal()
        point = connection.point if connection else Path(os.path.realpath(mountpoint))
        config = settings.load(journal, point)
        POOL.size = config.tls_workers
        hub = Hub(config)
        if not connection:
            device.prepare(point)
        with open_cache(config, journal) as cache:
            if not connection:
                depth = device.stack_depth(config.cache_dir) if config.passthrough else 0
                connection = connections.mount(mountpoint, point, journal, depth)
            trio.run(_main, connection, settings, cache, hub)
    except BaseException as error:
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if connection and (isinstance(error, BadInput) or not notify.is_supervised()):
            connection.end()  # no daemon will follow
        raise error from error.__cause__


async def _main(connection: Connection, settings: Settings, cache: Cache, hub: Hub) -> None:
    point, config = connection.point, settings.config
    with trio.open_signal_receiver(*SIGNALS) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        async with trio.open_nursery() as nursery:
            scheduler = Scheduler(cache, config, nursery)
            secrets = partial(_secrets, settings, hub)
            tree = Tree(hub, scheduler, Toolbox(point, secrets, nursery), nursery)
            session = Session(tree, connection, nursery)
            cache.budget.resize(config.limit, config.min_free)  # now that every hold is back
            tree.files.resume()
            nursery.start_soon(scheduler.run)
            nursery.start_soon(cache.mapped.run)
            state = partial(_state, point, session)
            commands = Commands(tree, settings, state, session.finish_releases, nursery)
            nursery.start_soon(Server(connection.control, tree.access).run, commands.answer)
            nursery.start_soon(_feed_watchdog)
            gc.freeze()  # what start-up made lives on, and would slow every collection
            limit = format_size(cache.budget.limit)
            log.info("mounted at %s, limit %s; %s", point, limit, session.passthrough.reason)
            notify.notify("READY=1")
            restarting = await _ending(signals, session) == RESTART and notify.is_supervised()
            notify.notify("STOPPING=1")
            if not restarting:
                connection.end()
            nursery.cancel_scope.cancel()
        if restarting:
            return log.info("leaving %s to the next daemon", point)
        with trio.move_on_after(_SAVE_ON_EXIT):
            try:
                await cache.store.save_all()
            except OSError as error:
                log.warning("unfinished downloads were not saved: %s", as_error(error))
    log.info("unmounted %s", point)


def _secrets(settings: Settings, hub: Hub) -> list[Path]:
    config = settings.config
    of_stores = secrets_of(config.stores, config.shared, settings.file)
    return [config.cache_dir, *hub.gate.secrets(), *_SERVICE_SECRETS, *of_stores]


def _state(point: Path, session: Session) -> MountState:
    passthrough, open_files = session.passthrough, len(session.handles.by_id)
    return MountState(
        point, passthrough.enabled, passthrough.reason, open_files, session.reads.count
    )


async def _ending(signals: AsyncIterator[int], session: Session) -> int | None:
    """Wait for a signal, or for an unmount."""

    async def unmounted() -> None:
        await session.unmounted.wait()
        nursery.cancel_scope.cancel()

    received = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(unmounted)
        received = await anext(signals)
        nursery.cancel_scope.cancel()
    return received


async def _feed_watchdog() -> None:
    while interval := notify.watchdog_interval():
        notify.notify("WATCHDOG=1")
        await trio.sleep(interval)
