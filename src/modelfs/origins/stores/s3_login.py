"""Who the daemon is to an S3 store, and the signature that says so."""

import threading
from typing import Any

import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ClientError

from modelfs.errors import Denied
from modelfs.origins.stores.web import read_secret
from modelfs.store_settings import S3Settings


class Login:
    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._found: Any = None  # botocore's, which renew themselves
        self._finding = threading.Lock()

    def _keys(self) -> ReadOnlyCredentials | None:
        """None for an anonymous store."""
        settings = self._settings
        if not settings.private:
            return None
        if settings.profile or settings.credentials == "instance":
            return self._from_botocore()
        access, secret = settings.access_key_file, settings.secret_key_file
        return ReadOnlyCredentials(
            read_secret(access) if access else settings.access_key,
            read_secret(secret) if secret else settings.secret_key,
            settings.session_token or None,
        )

    def sign(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None, region: str
    ) -> dict[str, str]:
        if not (keys := self._keys()):
            return headers
        request = AWSRequest(method, url, headers, body)
        S3SigV4Auth(keys, "s3", region).add_auth(request)
        return dict(request.headers.items())

    def _from_botocore(self) -> ReadOnlyCredentials:
        profile = self._settings.profile
        try:
            with self._finding:
                self._found = self._found or self._find()
            if self._found:
                return self._found.get_frozen_credentials()
        except BotoCoreError, ClientError, OSError:
            pass
        whose = f"the AWS profile {profile}" if profile else "this machine's role"
        raise Denied(f"the daemon can get no credentials from {whose}", "check it with the AWS CLI")

    def _find(self) -> Any:
        session = botocore.session.Session(profile=self._settings.profile or None)
        chain = session.get_component("credential_provider")
        chain.remove("env")
        if self._settings.profile:  # only `instance` may ask a metadata address
            chain.remove("container-role")
            chain.remove("iam-role")
        return session.get_credentials()
