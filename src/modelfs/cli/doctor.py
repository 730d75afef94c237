"""`modelfs doctor`."""

import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import click

from modelfs import config, mounts, service
from modelfs.checks import Check, disk, failed, host, unit
from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.control import client, messages
from modelfs.errors import ModelfsError, NoDaemon

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_NAME_WIDTH = len("passthrough")


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this host, and say how to mend what is wrong."""
    checks = []
    for check in _checks():
        checks.append(check)
        if not as_json:
            _print(check)
    output.result(as_json, checks, ())
    raise click.exceptions.Exit(next(filter(None, (check.exit_code for check in checks)), 0))


def _print(check: Check) -> None:
    click.secho(f"{check.state:9}", fg=_COLOURS[check.state], nl=False)
    output.say(f"{check.name:{_NAME_WIDTH}}  {check.found}")
    if check.remedy and check.state in ("warning", "failed"):
        output.say(f"{'':{9 + _NAME_WIDTH}}  -> {check.remedy}")


def _checks() -> Iterator[Check]:
    daemon, status, installed = None, None, unit.find() is not None
    try:
        daemon = client.find()
        status = daemon.call(messages.GetStatus(), messages.Status)
    except NoDaemon as error:
        if daemon or installed:
            yield failed("daemon", error)
        else:  # this may well be the look before the first start
            yield Check("daemon", "warning", error.cause, error.remedy)
    # Not in the handler, whose error would pass for the root cause of a later one.
    yield from _with_daemon(daemon, status) if daemon and status else _without_daemon(installed)
    yield unit.check(service.unit_text("python"))
    yield host.updatedb(daemon.mount.point if daemon else service.MOUNT if installed else None)


def _with_daemon(daemon: client.Client, status: messages.Status) -> Iterator[Check]:
    running = f"modelfs {status.version}, pid {status.pid}"
    if status.version == (ours := version("modelfs")):
        yield Check("daemon", "ok", running)
    else:
        yield Check("daemon", "warning", f"{running}, and this command is {ours}", "restart it")
    yield Check("fuse", "ok", f"{mounts.FS_TYPE} is mounted at {daemon.mount.point}")
    if status.read_path == "passthrough":
        yield Check("passthrough", "ok", status.read_path_reason)
    else:
        remedy = f"{host.SLOWER}remove that cause and restart the daemon"
        yield Check("passthrough", "warning", status.read_path_reason, remedy)
    try:
        yield from daemon.call(messages.Diagnose(), list[Check])
    except ModelfsError as error:
        yield failed("daemon", error)
    for pin in status.pins:
        if pin.error:
            remedy = "the daemon keeps trying; mend the cause, or take it out of the config"
            yield Check("pins", "warning", f"{pin.target}: {pin.error}", remedy)


def _without_daemon(installed: bool) -> Iterator[Check]:
    """As a daemon would find things if this user started it from this shell."""
    from modelfs.checks import origin

    yield host.fuse()
    yield host.passthrough(os.uname().release)
    try:
        folder = config.load(None, {}).cache_dir
    except ModelfsError as error:
        yield failed("config", error)
    else:
        yield Check("config", "ok", "the settings load")
        yield _cache(folder, installed)
    yield from origin.check()


def _cache(folder: Path, installed: bool) -> Check:
    if not installed:
        return disk.unused(folder)
    if os.geteuid() != 0:
        return Check("cache", "skipped", "only root can look at the service's cache")
    return disk.unused(service.CACHE if folder == config.Config().cache_dir else folder)
