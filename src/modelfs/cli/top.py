"""`modelfs top`: its loop, and the terminal."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from rich.console import Console
from rich.live import Live

from modelfs.cli import output
from modelfs.cli.options import json_option
from modelfs.cli.top_view import View
from modelfs.control import client, messages
from modelfs.errors import ModelfsError

_INTERVAL = 1  # seconds between two looks
_PATIENCE = 3  # seconds of silence before the view is called stale
_TICK = 0.1
_PLAIN_WIDTH = 200


@click.command()
@json_option
def top(as_json: bool) -> None:
    """Watch transfers, builds, holders and the eviction order.

    q ends it. Off a terminal, it prints the view once.
    """
    daemon = client.find()
    activity = _look(daemon)
    view = View(activity)
    console = Console(highlight=False)
    if as_json:
        output.result(as_json, activity, ())
    elif os.isatty(1) and not console.is_dumb_terminal:
        _watch(daemon, view, console)
    else:
        if activity.status.transfers:  # a rate takes two looks
            time.sleep(_INTERVAL)
            view.update(_look(daemon))
        console = Console(width=_PLAIN_WIDTH, color_system=None)
        lines = console.render_lines(view.render(_PLAIN_WIDTH, None), pad=False)
        output.result(as_json, None, ("".join(s.text for s in line).rstrip() for line in lines))


def _look(daemon: client.Client) -> messages.Activity:
    return daemon.call(messages.GetActivity(), messages.Activity)


def _poll(daemon: client.Client, view: View, news: threading.Event) -> None:
    """In a thread, so that keys work while the daemon is silent."""
    point = daemon.mount.point
    while True:
        time.sleep(_INTERVAL)
        try:
            view.update(_look(client.Client(daemon.mount, _PATIENCE)))
        except ModelfsError as error:
            view.error = error
            daemon = client.at(point) or daemon  # a new mount has a new socket
        news.set()


def _watch(daemon: client.Client, view: View, console: Console) -> None:
    news = threading.Event()
    threading.Thread(target=_poll, args=(daemon, view, news), daemon=True).start()
    while True:
        with _caught(signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP) as signals:
            _show(view, console, news, signals)
        if not signals:
            return
        signal.raise_signal(signals[0])  # only Ctrl-Z comes back from this


def _show(view: View, console: Console, news: threading.Event, signals: list[int]) -> None:
    """Until q or a signal."""
    with _keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        drawn = None
        while not signals:
            if (size := os.get_terminal_size(1)) != drawn or news.is_set():
                news.clear()
                drawn = size
                if all(size):  # rich would go by COLUMNS and LINES, which do not follow a resize
                    console.size = (size.columns, size.lines)
                live.update(view.render(console.width, console.height), refresh=True)
            if select.select(keys, [], [], _TICK)[0]:
                typed = os.read(keys[0], 1024)
                if not typed or b"q" in typed.lower():
                    return


@contextmanager
def _caught(*numbers: int) -> Iterator[list[int]]:
    """Puts these signals off until the terminal is as it was."""
    caught: list[int] = []
    before = [signal.signal(each, lambda number, _: caught.append(number)) for each in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def _keys() -> Iterator[list[int]]:
    """The descriptor from which keys come as they are typed, if there is one."""
    if not sys.stdin or not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
