"""A modelfs daemon in its own process, with its own mount point, cache and environment."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from tests.support.supervisor import Supervisor
from tests.support.system import force_unmount, mount_count, peak_rss

START_SECONDS = 30
STOP_SECONDS = 15
CLI_SECONDS = 300

_NOT_INHERITED = (
    *("HF_", "HUGGING", "MODELFS_", "TRANSFORMERS_OFFLINE", "AWS_", "AIS_"),
    *("NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "CREDENTIALS_DIRECTORY"),
)


class MountError(AssertionError):
    """The daemon or one of its commands failed. The message ends with the daemon's log."""


def clean_environment(root: Path, endpoint: str | None) -> dict[str, str]:
    """This process's environment without its Hub and modelfs settings.

    For the real Hub (`endpoint` is None), the proxies and mirror that lead there are kept.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    if endpoint is None:
        endpoint = os.environ.get("HF_ENDPOINT")
    else:
        env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    if endpoint:
        env["HF_ENDPOINT"] = endpoint
    return env | {"HF_HOME": str(root / "hf-home"), "HF_TOKEN_PATH": str(root / "token")}


class Mount:
    """Runs while it is entered. The settings are attributes, and `start` reads them afresh.

    `config` is TOML text. A value of None in `env` removes that variable. A mount that is
    `kept` outlives its daemon, as it does under systemd.
    """

    def __init__(
        self,
        root: Path,
        endpoint: str | None,
        *,
        limit: int | str | None = None,
        config: str | None = None,
        env: Mapping[str, str | None] | None = None,
        passthrough: bool = True,
        command_prefix: Sequence[str] = (),
        kept: bool = False,
    ):
        self.root = root.resolve()
        self.endpoint = endpoint
        self.limit = limit
        self.config = config
        self.env = dict(env or {})
        self.passthrough = passthrough
        self.command_prefix = command_prefix
        self.path = self.root / "mnt"
        self.cache = self.root / "cache"
        self.token_file = self.root / "token"
        self.log_file = self.root / "daemon.log"
        self.kept = kept
        self.notifications: list[str] = []
        self.supervisor: Supervisor | None = None
        self.process: subprocess.Popen[bytes] | None = None
        if not self.mounted():
            self.path.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self if self.running() else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self.process, "the daemon was never started"
        return self.process.pid

    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def mounted(self) -> bool:
        return mount_count(self.path) > 0

    def model(self, repo: str, revision: str = "main") -> Path:
        """The folder of a revision. `refs/pr/4` is encoded here; pass it as the Hub names it."""
        return self.path / "models" / repo / quote(revision, safe="")

    def log(self) -> str:
        """What the daemon has printed, over all of its runs."""
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def environment(self) -> dict[str, str]:
        merged = {**clean_environment(self.root, self.endpoint), **self.env}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, *, wait: bool = True) -> Self:
        """Start the daemon and wait until it says that it is ready."""
        assert not self.running(), "the daemon is already running"
        if not self.supervisor:
            self.supervisor = Supervisor(self.kept)
            self.supervisor.messages = self.notifications
        prefix, descriptors = self.supervisor.launch()
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*prefix, *self._command()],
                env=self.environment() | {"NOTIFY_SOCKET": self.supervisor.address},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + START_SECONDS
        while wait and not self.supervisor.ready.wait(0.02):
            if not self.running() or time.monotonic() > deadline:
                status = self.process.poll()
                self.stop()
                outcome = "never became ready" if status is None else f"exited with {status}"
                raise MountError(f"the daemon {outcome}:\n{self.log()}")
        return self

    def stop(self) -> int | None:
        """End the daemon, by force if SIGTERM does not, leave no mount, and give its status."""
        if self.process and self.running():
            self.process.terminate()
            try:
                self.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.abort()
                self.kill()
        self.abort()
        if self.supervisor:
            self.supervisor.close()
            self.supervisor = None
        if self.mounted():
            raise MountError(f"{self.path} is still mounted:\n{self.log()}")
        return self.process.returncode if self.process else None

    def kill(self) -> None:
        """End the daemon with SIGKILL, which leaves a stale mount."""
        assert self.process, "the daemon was never started"
        self.process.kill()
        self.process.wait(STOP_SECONDS)

    def replace(self, signal_number: int = signal.SIGKILL) -> Self:
        """End the daemon as a crash or `systemctl restart` (SIGUSR2) does, and start the next."""
        assert self.process and self.kept
        self.process.send_signal(signal_number)
        self.process.wait(STOP_SECONDS)
        return self.start()

    def reload(self, config: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        self.config = config
        (self.root / "config.toml").write_text(config)
        return self.cli("reload", check=check)

    def restart(self) -> Self:
        """Start again on the same cache. A stale mount is left for the new daemon to clear."""
        if self.running():
            self.stop()
        return self.start()

    def abort(self) -> None:
        """Fail every waiting call and detach the mount. Safe from any thread."""
        force_unmount(self.path)

    def cli(
        self, *args: object, check: bool = True, input: str | None = None
    ) -> subprocess.CompletedProcess[str]:
        words = [str(arg) for arg in args]
        result = subprocess.run(
            [sys.executable, "-m", "modelfs", *words],
            env=self.environment() | {"MODELFS_MOUNT": str(self.path)},
            input=input or "",
            capture_output=True,
            text=True,
            timeout=CLI_SECONDS,
        )
        if check and result.returncode:
            raise MountError(
                f"modelfs {' '.join(words)} exited with {result.returncode}:\n"
                f"{result.stdout}{result.stderr}\ndaemon log:\n{self.log()}"
            )
        return result

    def json(self, *args: object, check: bool = True) -> Any:
        return json.loads(self.cli(*args, "--json", check=check).stdout)

    def peak_rss(self) -> int:
        return peak_rss(self.pid)

    def disk_usage(self) -> int:
        """Bytes allocated to the cache folder. A file that is renamed meanwhile counts once."""
        blocks = {}
        for folder, _, names in os.walk(self.cache):
            for name in (".", *names):
                with suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(folder, name))
                    blocks[status.st_ino] = status.st_blocks
        return sum(blocks.values()) * 512

    def _command(self) -> list[str]:
        command = [*self.command_prefix, sys.executable, "-m", "modelfs", "mount", str(self.path)]
        command += ["--cache-dir", str(self.cache)]
        if self.limit is not None:
            command += ["--limit", str(self.limit)]
        if self.config is not None:
            file = self.root / "config.toml"
            file.write_text(self.config)
            command += ["--config", str(file)]
        if not self.passthrough:
            command.append("--no-passthrough")
        return command
