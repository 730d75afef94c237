"""Large uploads to S3, in parallel parts, by obstore."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import obstore
from obstore import exceptions
from obstore.store import S3Store

from modelfs.errors import Unavailable
from modelfs.origins.http import trust_in
from modelfs.origins.stores.s3_login import Login
from modelfs.origins.stores.web import CHECK_STORE, refusal
from modelfs.store_settings import S3Settings
from modelfs.units import MIB

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Credential

PART = 8 * MIB
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 3
_SLOWEST = 100_000  # bytes a second, for each part


def open_bucket(
    settings: S3Settings, login: Login, place: "S3Config", timeout: float, part: int
) -> S3Store:
    def credentials() -> "S3Credential":
        keys = login.keys()
        return {
            "access_key_id": keys.access_key if keys else "",
            "secret_access_key": keys.secret_key if keys else "",
            "token": keys.token if keys else None,
            "expires_at": datetime.now(UTC) + timedelta(minutes=6),
        }

    options: ClientConfig = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(seconds=timeout + part / _SLOWEST),
    }
    if bundle := trust_in(settings.ca_file).bundle:
        options["root_certificate"] = Path(bundle).read_bytes()
    # With a provider, obstore never looks for credentials, so it asks no metadata address.
    return S3Store(
        config=place | {"skip_signature": not settings.private},
        credential_provider=credentials,
        client_options=options,
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout)},
    )


def part_size(size: int) -> int:
    return max(PART, size // _MAX_PARTS + 1)


def upload(bucket: S3Store, key: str, file: BinaryIO, part: int) -> None:
    """obstore's messages hold URLs and keys, so none is passed on."""
    pieces = iter(lambda: file.read(part), b"")
    try:
        obstore.put(bucket, key, pieces, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
    except FileNotFoundError:
        raise refusal(404) from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
        raise refusal(403) from None
    except exceptions.BaseError:
        raise Unavailable("the upload to the store failed", CHECK_STORE) from None
