"""The daemon's log: one line for each event, on standard error."""

import atexit
import logging
import os
import queue
import re
import select
import stat
import sys
import threading

from modelfs.errors import printable

# Our own messages hold no secrets. This is for the text of exceptions that nobody foresaw.
_SECRETS = re.compile(r"(?<=Bearer )\S+|\?[\w%.~-]+=\S+|(?<=://)[^/@\s]+(?=@)")
_MOST_BEHIND = 4096  # lines
_FLUSH_ON_EXIT = 2  # seconds


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return _SECRETS.sub("[hidden]", super().format(record))


class _Stderr(logging.Handler):
    """Whoever reads a pipe, a socket or a terminal may stop, so a thread writes to those.

    Lines are dropped while it is far behind.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lost = 0
        self._lines = queue.SimpleQueue[bytes | None]()
        self._thread: threading.Thread | None = None
        self.wants_events = False

    def start(self) -> None:
        if sys.stderr is None:  # closed from the start, so its number may become a cached file's
            self.setLevel(logging.CRITICAL + 1)
            return
        self.wants_events = not os.isatty(2)
        if not stat.S_ISREG(os.fstat(2).st_mode):
            self._thread = threading.Thread(target=self._work, name="log", daemon=True)
            self._thread.start()
            atexit.register(self._thread.join, _FLUSH_ON_EXIT)
            atexit.register(self._lines.put, None)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.put(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def put(self, line: bytes) -> None:
        if not self._thread:
            self._write(line)
        elif self._lines.qsize() < _MOST_BEHIND:
            self._lines.put(line)
        else:
            self.lost += 1

    def _work(self) -> None:
        while line := self._lines.get():
            self._write(line)

    def _write(self, line: bytes) -> None:
        while line:
            try:
                line = line[os.write(2, line) :]
            except BlockingIOError:  # another process that shares it made it non-blocking
                select.select([], [2], [])
            except OSError:
                self.lost += 1
                return


_stderr = _Stderr()


def write_event(line: bytes) -> None:
    """A line of JSON as it is, for the journal's shippers. A person at a terminal is spared."""
    if _stderr.wants_events:
        _stderr.put(line)


def lost() -> int:
    return _stderr.lost


def set_up() -> None:
    clock = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    _stderr.start()
    _stderr.setFormatter(_Formatter(f"{clock}%(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[_stderr])
    logging.getLogger("modelfs").setLevel(logging.INFO)
    for library in ("urllib3", "huggingface_hub"):  # they quote URLs, and we report their errors
        logging.getLogger(library).setLevel(logging.CRITICAL)
