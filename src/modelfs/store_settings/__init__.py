"""Which object stores there are, and which of them holds the shared tier."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelfs.errors import BadInput

MAX_STORES = 256
TIER_VERSION = "v1"  # a layout that older hosts would misread needs a new one
_AWS_FILES = ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")


@dataclass(frozen=True, kw_only=True)
class _Remote:
    endpoint: str = ""
    ttl: float = 60  # seconds for which what the store said of a key is believed
    ca_file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class S3Settings(_Remote):
    """With no endpoint, AWS itself. With no keys, profile or `credentials`, anonymous."""

    region: str = "us-east-1"
    access_key: str = field(default="", repr=False)
    secret_key: str = field(default="", repr=False)
    session_token: str = field(default="", repr=False)
    access_key_file: Path | None = None
    secret_key_file: Path | None = None
    profile: str = ""
    credentials: str = ""  # "instance": the machine's or pod's role. "none": not even AWS_*

    @property
    def identity(self) -> str:
        return f"s3 {self.endpoint or 'aws'}"

    @property
    def private(self) -> bool:
        keys = self.access_key or self.access_key_file
        return bool(keys or self.profile or self.credentials == "instance")

    @property
    def secrets(self) -> list[Path]:
        files = [self.access_key_file, self.secret_key_file]
        if self.profile or self.credentials == "instance":
            files += [Path(os.path.expanduser("~/.aws"))]
            files += [Path(name) for name in map(os.environ.get, _AWS_FILES) if name]
        return [file for file in files if file]


@dataclass(frozen=True, kw_only=True)
class AisSettings(_Remote):
    token: str = field(default="", repr=False)
    token_file: Path | None = None
    cert_file: Path | None = None
    cert_key_file: Path | None = None
    skip_verify: bool = False

    @property
    def identity(self) -> str:
        return f"ais {self.endpoint}"

    @property
    def private(self) -> bool:
        return bool(self.token or self.token_file or self.cert_file)

    @property
    def secrets(self) -> list[Path]:
        return [file for file in (self.token_file, self.cert_file, self.cert_key_file) if file]


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    """Its buckets are the folders in `path`."""

    path: Path
    ttl: float = 5
    public: bool = False

    @property
    def identity(self) -> str:
        return f"local {self.path}"

    @property
    def private(self) -> bool:
        return not self.public

    @property
    def secrets(self) -> list[Path]:
        return [self.path] if self.private else []


StoreSettings = S3Settings | AisSettings | LocalSettings


@dataclass(frozen=True, kw_only=True)
class SharedSettings:
    url: str
    store: StoreSettings
    bucket: str
    prefix: str  # with no slash at either end; may be empty
    publish: bool = False
    publish_private: bool = False
    lease: float = 20  # seconds after which a silent host's work is taken over

    @property
    def folder(self) -> Path | None:
        """Of a tier that is in a local store."""
        local = self.store if isinstance(self.store, LocalSettings) else None
        return local.path / self.bucket / self.prefix if local else None

    @staticmethod
    def half(private: bool) -> str:
        """Where the tier's public or private keys are, below the prefix."""
        return f"{TIER_VERSION}/{'private' if private else 'public'}"


def secrets_of(
    stores: Mapping[str, StoreSettings], shared: SharedSettings | None, file: Path | None
) -> list[Path]:
    """What no builder may read: keys, the config file that may hold some, and private folders."""
    found = [path for store in stores.values() for path in store.secrets]
    if file and any(isinstance(store, _Remote) and store.private for store in stores.values()):
        found.append(file)
    if shared and shared.folder:  # other hosts may publish what is private
        found.append(shared.folder)
    return found


def no_such_store(name: str) -> BadInput:
    variable = {"s3": "set AWS_ENDPOINT_URL or AWS's keys, or ", "ais": "set AIS_ENDPOINT, or "}
    return BadInput(
        f"no endpoint is set for the store {name!r}",
        f"{variable.get(name, '')}add [stores.{name}] to the daemon's config",
    )


def header_text(text: str) -> str:
    """It may be a secret, so the error does not show it."""
    if not (text.isascii() and text.isprintable()):
        raise BadInput("it has characters that cannot be sent", "copy it again")
    return text


def is_region(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{1,64}", text, re.ASCII))
