"""Setting up the systemd service and undoing that. Both yield a line for each thing they do."""

import grp
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from pathlib import Path

from modelfs import config
from modelfs.errors import BadInput, Busy, Denied, ModelfsError

NAME = "modelfs"
UNIT = Path("/etc/systemd/system/modelfs.service")
MOUNT = Path("/mnt/modelfs")
CACHE = Path("/var/cache/modelfs")
SETTINGS = config.SYSTEM_FILE.parent
LINKS = {Path("/models"): MOUNT / "models", Path("/engines"): MOUNT / "engines"}

_UNIT_MARK = "# Managed by `modelfs install`."
_USER_MARK = "modelfs service"
_UNIT_COMMAND = "/usr/bin/env modelfs"
_NOBODY = 65534
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def unit_text(python: str) -> str:
    """The shipped unit, made to run the modelfs that is installed for this interpreter."""
    if not python.isprintable() or set(python) & set("\"'\\$"):
        raise BadInput(f"systemd cannot run {python!r}", "install modelfs under a plainer path")
    template = resources.files("modelfs").joinpath(UNIT.name).read_text()
    return template.replace(_UNIT_COMMAND, f'"{python.replace("%", "%%")}" -I -m modelfs')


def install(start: bool) -> Iterator[str]:
    _check_host()
    unit = unit_text(sys.executable)
    _check_service_can_run()

    yield from _add_account()
    for folder in (MOUNT, SETTINGS):
        if folder.name not in os.listdir(folder.parent):
            folder.mkdir()
            folder.chmod(0o755)
            yield f"created {folder}"
    yield from _add_links()
    replacing = UNIT.exists()
    if not replacing or UNIT.read_text() != unit:
        UNIT.write_text(unit)
        UNIT.chmod(0o644)
        yield f"wrote {UNIT}"

    _run("systemctl", "enable", UNIT.name)
    if not _systemd_runs():
        yield f"enabled {UNIT.name}; systemd is not running, so it starts at the next boot"
        return
    _run("systemctl", "daemon-reload")
    if start:
        _run("systemctl", "start", UNIT.name, remedy=f"see `journalctl -u {NAME}`")
        yield f"{UNIT.name} is running, with its mount at {MOUNT}"
    else:
        yield f"enabled {UNIT.name}; start it with `systemctl start {NAME}`"
    if replacing:
        yield f"a daemon that was running keeps its old code until `systemctl restart {NAME}`"


def uninstall() -> Iterator[str]:
    _check_host()
    if UNIT.exists():
        _run("systemctl", "disable", *(["--now"] if _systemd_runs() else []), UNIT.name)
        UNIT.unlink()
        if _systemd_runs():
            _run("systemctl", "daemon-reload")
        yield f"removed {UNIT}"
    for link in filter(_is_our_link, LINKS):
        link.unlink()
        yield f"removed {link}"
    try:
        MOUNT.rmdir()
        yield f"removed {MOUNT}"
    except FileNotFoundError:
        pass
    except OSError as error:
        yield f"kept {MOUNT}: {error.strerror}"
    caches = _caches()
    yield from _remove_account(caches)
    for cache in caches:
        yield f"kept the cache in {cache}"
    if SETTINGS.exists():
        yield f"kept any config and token in {SETTINGS}"


def _check_host() -> None:
    if os.geteuid() != 0:
        raise Denied("only root can change the service", "run this with sudo")
    if not shutil.which("systemctl", path=_search_path()):
        raise ModelfsError("this host has no systemd", "run `modelfs mount` some other way")
    if os.path.lexists(UNIT) and (UNIT.is_symlink() or _UNIT_MARK not in UNIT.read_text()):
        raise Busy(f"{UNIT} was not written by `modelfs install`", "move it away or unmask it")


def _check_service_can_run() -> None:
    if problem := _fails_unprivileged("import modelfs.cli, modelfs.daemon"):
        raise Denied(
            f"the user {NAME} could not run the modelfs of {sys.executable} ({problem})",
            "install it and its Python where every user can read them, "
            "such as in /opt/modelfs, by a Python outside any home folder",
        )
    if problem := _fails_unprivileged("import os; os.open('/dev/fuse', os.O_RDWR)"):
        raise Denied(
            f"the user {NAME} could not open /dev/fuse ({problem})",
            "load the fuse module, and give the device its usual mode of 0666",
        )


def _fails_unprivileged(code: str) -> str | None:
    """Why the service's user, or any plain user until it exists, cannot run this Python code."""
    user = _user()
    try:
        probe = subprocess.run(
            [sys.executable, "-I", "-c", code],
            user=user.pw_uid if user else _NOBODY,
            group=user.pw_gid if user else _NOBODY,
            extra_groups=os.getgrouplist(NAME, user.pw_gid) if user else [],
            cwd="/",
            env={},
            capture_output=True,
            text=True,
        )
    except OSError as error:
        return error.strerror
    return _last_line(probe) if probe.returncode else None


def _add_account() -> Iterator[str]:
    if not _group():
        _run("groupadd", "--system", NAME)
        yield f"created the group {NAME}"
    if not _user():
        _run(
            *("useradd", "--system", "--gid", NAME, "--comment", _USER_MARK, "--no-create-home"),
            *("--home-dir", "/nonexistent", "--shell", "/usr/sbin/nologin", NAME),
        )
        yield f"created the user {NAME}"


def _remove_account(caches: list[Path]) -> Iterator[str]:
    if not (user := _user()):
        return
    if user.pw_gecos != _USER_MARK:
        yield f"kept the user {NAME}, which `modelfs install` did not create"
        return
    # The next account to get this uid must not inherit private models.
    for cache in caches:
        if cache.stat().st_uid == user.pw_uid:
            os.chown(cache, 0, 0)
    _run("userdel", NAME)
    yield f"removed the user {NAME}"
    if (group := _group()) and group.gr_mem:
        yield f"kept the group {NAME}, which has members"
        return
    if group:
        _run("groupdel", NAME)
    yield f"removed the group {NAME}"


def _caches() -> list[Path]:
    folders = {CACHE}
    with suppress(BadInput):
        if (named := config.load(config.SYSTEM_FILE, {}).cache_dir) != config.Config().cache_dir:
            folders.add(named)
    return sorted(filter(os.path.isdir, folders))


def _add_links() -> Iterator[str]:
    for link, target in LINKS.items():
        if not os.path.lexists(link):
            link.symlink_to(target)
            yield f"linked {link} to {target}"
        elif not _is_our_link(link):
            yield f"left {link} alone, since something else is there; use {target}"


def _is_our_link(link: Path) -> bool:
    return link.is_symlink() and link.readlink() == LINKS[link]


def _user() -> pwd.struct_passwd | None:
    with suppress(KeyError):
        return pwd.getpwnam(NAME)
    return None


def _group() -> grp.struct_group | None:
    with suppress(KeyError):
        return grp.getgrnam(NAME)
    return None


def _systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def _search_path() -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), _SYSTEM_PATH]))


def _run(*command: str, remedy: str = "") -> None:
    environment = {**os.environ, "PATH": _search_path()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ModelfsError(f"`{' '.join(command)}` failed: {_last_line(done)}", remedy)


def _last_line(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
