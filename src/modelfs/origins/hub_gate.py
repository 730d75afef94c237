"""What every request to the Hub passes first: offline mode, rate limits and the token."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import constants

from modelfs.errors import BadInput, Denied, ModelfsError, Offline, Unavailable
from modelfs.origins.http import origin_of

Bucket = Literal["api", "resolvers"]


def clean_token(text: str) -> str:
    token = text.removeprefix("\ufeff").strip()
    if not (token.isascii() and token.isprintable()):
        raise Denied("the daemon's token has characters that no token has", "copy it again")
    return token


class Gate:
    def __init__(self) -> None:
        self.endpoint = constants.ENDPOINT
        self.offline = constants.HF_HUB_OFFLINE
        try:
            self._origin = origin_of(self.endpoint)
        except ValueError:
            self._origin = ("", None, 0)
        if self._origin[0] not in ("http", "https") or not self._origin[1]:
            raise BadInput("HF_ENDPOINT is not a URL", "write one like https://huggingface.co")
        if urlsplit(self.endpoint).username:
            raise BadInput("HF_ENDPOINT holds a login", "pass the secret as the token instead")
        self._paused: dict[Bucket, tuple[float, Unavailable]] = {}
        self._replacement: str | None = None

    def is_hub(self, url: str) -> bool:
        return origin_of(url) == self._origin

    def check_online(self) -> None:
        if self.offline:
            raise Offline(
                "this is not cached, and the daemon is in offline mode",
                "unset HF_HUB_OFFLINE for the daemon, or prefetch while online",
            )

    def enter(self, bucket: Bucket, url: str) -> dict[str, str]:
        """Credentials for the URL, if a request may go out now. Only the Hub gets the token."""
        self.check_online()
        if not self.is_hub(url):
            return {}
        if (pause := self._paused.get(bucket)) and (left := pause[0] - time.monotonic()) > 0:
            raise Unavailable(pause[1].cause, pause[1].remedy, left)
        token = self.token()
        return {"Authorization": f"Bearer {token}"} if token else {}

    def note(self, bucket: Bucket, error: ModelfsError) -> ModelfsError:
        """Hold back every request of this kind for as long as the Hub asks."""
        if isinstance(error, Unavailable) and error.retry_after:
            self._paused[bucket] = time.monotonic() + error.retry_after, error
        return error

    def token(self) -> str:
        """For worker threads: the first call loads most of huggingface_hub."""
        if self._replacement is not None:
            return self._replacement
        try:
            return clean_token(huggingface_hub.get_token() or "")
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8 text")
            raise Denied(f"the daemon cannot read its token file: {reason}") from None

    def replace_credential(self, token: str) -> bool:
        """Use this in place of systemd's credential, if that is in use. True if it is news."""
        folder = os.environ.get("CREDENTIALS_DIRECTORY")
        if os.environ.get("HF_TOKEN") or os.path.dirname(constants.HF_TOKEN_PATH) != folder:
            return False
        earlier, self._replacement = self._replacement, token
        if earlier is None:  # not by `token`, as this runs in the event loop
            with suppress(OSError, UnicodeError, Denied):
                file = Path(constants.HF_TOKEN_PATH)
                earlier = clean_token(file.read_text()) if file.exists() else ""
        return token != earlier

    def secrets(self) -> list[Path]:
        """Where tokens lie."""
        places = constants.HF_TOKEN_PATH, constants.HF_STORED_TOKENS_PATH, constants.HF_HOME
        unit = os.environ.get("CREDENTIALS_DIRECTORY")
        return [Path(os.path.realpath(place)) for place in (*places, unit) if place]

    def credentials(self) -> object:
        """A value that changes when the token file does, so that refusals can be forgotten."""
        try:
            stat = os.stat(constants.HF_TOKEN_PATH)
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_ctime_ns
