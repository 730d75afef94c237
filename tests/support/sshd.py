"""OpenSSH's own server on loopback, with its own keys. Each one stands for a host."""

import os
import pwd
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

from tests.support.readers import eventually

USER = pwd.getpwuid(os.getuid()).pw_name


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or pytest.skip(f"{name} is not installed")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_key(file: Path) -> str:
    """Gives the public half."""
    subprocess.run([program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", file], check=True)
    return Path(f"{file}.pub").read_text()


def write_program(file: Path, script: str) -> None:
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


class Client:
    """A config for `ssh -F`, which keeps ssh from the user's keys, hosts and agent."""

    def __init__(self, root: Path):
        root.mkdir()
        self.key, self.config = root / "key", root / "config"
        self.known_hosts = root / "known_hosts"
        self.public_key = make_key(self.key)
        self.known_hosts.touch()
        self.config.write_text(
            f"IdentityFile {self.key}\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
            "StrictHostKeyChecking no\n"  # which modelfs must overrule
        )

    def trust(self, port: int, key: str) -> None:
        with self.known_hosts.open("a") as file:
            file.write(f"[127.0.0.1]:{port} {key}")


class Sshd:
    """Logins have their own `home`, and `bin` on their PATH. `prefix` runs before the command."""

    def __init__(
        self,
        root: Path,
        authorized: str,
        env: Mapping[str, object] | None = None,
        prefix: tuple[str, ...] = (),
        max_startups: int = 10,
    ):
        self.home, self.bin, self.port = root / "home", root / "bin", free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.home.mkdir(parents=True)
        self.bin.mkdir()
        self.public_key = make_key(root / "key")
        (root / "authorized").write_text(authorized)
        variables = {"HOME": self.home, "PATH": f"{self.bin}:/usr/bin:/bin", **(env or {})}
        settings = {
            "ListenAddress": self.address,
            "HostKey": root / "key",
            "AuthorizedKeysFile": root / "authorized",
            "AuthenticationMethods": "publickey",
            "MaxStartups": max_startups,
            "PidFile": "none",
            "StrictModes": "no",
            "PermitUserRC": "no",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in variables.items()),
            # As on real hosts, a login prints things of its own.
            "ForceCommand": "printf Welcome; echo Notice >&2; cd; "
            f'exec {shlex.join(prefix)} sh -c "$SSH_ORIGINAL_COMMAND"',
        }
        (root / "config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
        if os.geteuid() == 0:  # sshd's empty jail has a fixed path
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        self._log = root / "log"
        self._log.touch()
        self._process = subprocess.Popen(
            [program("sshd"), "-D", "-f", root / "config", "-E", self._log]
        )
        eventually(lambda: "listening" in self.log() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log()

    def log(self) -> str:
        return self._log.read_text()

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
