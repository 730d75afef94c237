"""A real MinIO server on loopback, which scripts/test installs."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.listener import HOST

ACCESS_KEY, SECRET_KEY = "modelfs-test", "modelfs-test-secret"
_INSTALLED = Path(__file__).parents[2] / ".tools/minio/bin"


def program() -> str | None:
    return shutil.which("minio", path=f"{_INSTALLED}:{os.environ['PATH']}")


class Minio:
    """Serves at `url` while it is entered. `api` is botocore's client for it."""

    def __init__(self, folder: Path, tls: tuple[Path, Path] | None = None) -> None:
        self._folder = folder
        self._tls = tls
        with socket.create_server((HOST, 0)) as free:
            self._address = f"{HOST}:{free.getsockname()[1]}"
        self.url = f"{'https' if tls else 'http'}://{self._address}"
        self.api = self.client("s3")

    def client(self, service: str):
        return botocore.session.Session().create_client(
            service,
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            verify=str(self._tls[0]) if self._tls else None,
            config=Config(proxies={}, retries={"max_attempts": 0}),
        )

    def __enter__(self) -> Self:
        self._folder.mkdir(exist_ok=True)
        if self._tls:
            (certificates := self._folder / ".minio/certs").mkdir(parents=True)
            shutil.copy(self._tls[0], certificates / "public.crt")
            shutil.copy(self._tls[1], certificates / "private.key")
        self.process = subprocess.Popen(
            [str(program()), "server", "data", "--address", self._address, "--quiet"],
            cwd=self._folder,
            env={
                "HOME": str(self._folder),
                "MINIO_ROOT_USER": ACCESS_KEY,
                "MINIO_ROOT_PASSWORD": SECRET_KEY,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
            },
        )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                self.api.list_buckets()
                return self
            time.sleep(0.1)
        self.__exit__()
        raise AssertionError("MinIO did not start")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
