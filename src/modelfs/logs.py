"""The daemon's log: one line for each event, on standard error."""

import logging
import os
import re

from modelfs.errors import printable

# Our own messages hold no secrets. This is for the text of exceptions that nobody foresaw.
_SECRETS = re.compile(r"(?<=Bearer )\S+|\?[\w%.~-]+=\S+|(?<=://)[^/@\s]+(?=@)")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return _SECRETS.sub("[hidden]", super().format(record))


def set_up() -> None:
    clock = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(f"{clock}%(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("modelfs").setLevel(logging.INFO)
    for library in ("urllib3", "huggingface_hub"):  # they quote URLs, and we report their errors
        logging.getLogger(library).setLevel(logging.CRITICAL)
