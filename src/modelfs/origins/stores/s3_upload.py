"""Large uploads to S3, in parallel parts. The object appears whole or not at all."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import BinaryIO
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import trio

from modelfs.errors import ModelfsError, Unavailable
from modelfs.origins.retry import back_off
from modelfs.origins.stores.web import CHECK_STORE, Answer, understanding
from modelfs.units import MIB

PART = 8 * MIB
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 3
_TRIES = 3
_JOINING = 600  # seconds, during which a store that puts the parts together sends only spaces

Ask = Callable[[str, str, bytes | None], Answer]  # a method, a query and a body, for the object


def upload(ask: Ask, file: BinaryIO, size: int) -> None:
    with understanding("the start of an upload"):
        name = fromstring(ask("POST", "uploads=", b"").expect().read()).findtext("{*}UploadId")
        if not name:
            raise ValueError
    query = f"uploadId={quote(name, safe='')}"
    try:
        tags = trio.run(_send_parts, ask, query, file, max(PART, size // _MAX_PARTS + 1))
        _join(ask, query, tags)
    except Exception as error:
        with suppress(ModelfsError):
            ask("DELETE", query, None).drop()
        raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None


async def _send_parts(ask: Ask, query: str, file: BinaryIO, length: int) -> dict[int, str]:
    """In a loop of its own, whose threads, unlike an executor's, hold up no exit."""
    tags: dict[int, str] = {}
    parts = zip(count(1), iter(lambda: file.read(length), b""))

    async def send() -> None:
        for number, data in parts:
            part = f"partNumber={number}&{query}"
            tags[number] = await trio.to_thread.run_sync(_send_part, ask, part, data)

    async with trio.open_nursery() as nursery:
        for _ in range(_PARTS_AT_ONCE):
            nursery.start_soon(send)
    return tags


def _send_part(ask: Ask, query: str, data: bytes, tries: int = 1) -> str:
    try:
        answer = ask("PUT", query, data).expect()
    except Unavailable:
        if tries == _TRIES:
            raise
        time.sleep(back_off(tries))
        return _send_part(ask, query, data, tries + 1)
    answer.drop()
    return answer.headers.get("ETag", "")


def _join(ask: Ask, query: str, tags: dict[int, str]) -> None:
    parts = Element("CompleteMultipartUpload", xmlns="http://s3.amazonaws.com/doc/2006-03-01/")
    for number, tag in sorted(tags.items()):
        part = SubElement(parts, "Part")
        SubElement(part, "PartNumber").text, SubElement(part, "ETag").text = str(number), tag
    answer = ask("POST", query, tostring(parts)).expect()
    with understanding("the end of an upload"):
        # The status goes out before the work is done, so a failure too comes with 200.
        result = fromstring(answer.read(patience=_JOINING).lstrip())
    if not result.tag.endswith("CompleteMultipartUploadResult"):
        raise Unavailable("the store could not finish an upload", CHECK_STORE)
