"""A real terminal, in a tmux server of its own."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path


class Pane:
    def __init__(self, socket: Path, env: Mapping[str, str]) -> None:
        self._socket = socket
        self._env = {**env, "LC_ALL": "C.UTF-8", "TERM": "xterm-256color"}

    def tmux(self, *words: object) -> str:
        command = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *map(str, words)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, check=True)
        return done.stdout

    def screen(self, colours: bool = False) -> str:
        return self.tmux("capture-pane", "-p", *(["-e", "-N"] if colours else []))

    def type(self, text: str, *keys: str) -> None:
        """The text as it is, then keys by their names in tmux, such as Enter or C-c."""
        self.tmux("send-keys", "-l", text)
        if keys:
            self.tmux("send-keys", *keys)

    def resize(self, columns: int, lines: int) -> None:
        self.tmux("resize-window", "-x", columns, "-y", lines)

    def expect(self, *patterns: str, seconds: float = 30) -> str:
        """The first screen that shows them all."""
        deadline = time.monotonic() + seconds
        while True:
            shown = self.screen()
            if all(re.search(pattern, shown, re.MULTILINE) for pattern in patterns):
                return shown
            assert time.monotonic() < deadline, f"{patterns} never showed in:\n{shown}"
            time.sleep(0.1)


@contextmanager
def pane(env: Mapping[str, str], *command: str, size: tuple[int, int] = (80, 24)) -> Iterator[Pane]:
    with tempfile.TemporaryDirectory(prefix="tmux-") as folder:
        made = Pane(Path(folder) / "socket", env)
        start = ("new-session", "-d", "-x", size[0], "-y", size[1], "env", "--default-signal")
        made.tmux("start-server", ";", "set", "-g", "status", "off", ";", *start, *command)
        try:
            yield made
        finally:
            with suppress(subprocess.CalledProcessError):  # it has ended with its command
                made.tmux("kill-server")
