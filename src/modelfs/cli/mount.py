"""`modelfs mount`: the daemon, in the foreground."""

import signal
from pathlib import Path

import click

from modelfs.errors import BadInput


@click.command()
@click.argument("mountpoint")
@click.option("--cache-dir", metavar="DIR", help="Where fetched files are kept.")
@click.option("--limit", metavar="SIZE", help="The most that the cache may hold, such as 500GB.")
@click.option("--config", "config_file", metavar="FILE", help="A TOML file of settings.")
@click.option("--no-passthrough", is_flag=True, help="Serve every read through the daemon.")
def mount(
    mountpoint: str,
    cache_dir: str | None,
    limit: str | None,
    config_file: str | None,
    no_passthrough: bool,
) -> None:
    """Mount at MOUNTPOINT, until stopped or unmounted."""
    from modelfs import notify

    if notify.is_supervised():  # a stop during start-up must still end the mount that is kept
        signal.pthread_sigmask(signal.SIG_BLOCK, notify.SIGNALS)
    if not mountpoint:
        raise BadInput("the mount point is an empty string", "name a folder")
    flags = {
        "cache_dir": cache_dir,
        "limit": limit,
        "passthrough": "false" if no_passthrough else None,
    }
    try:
        from modelfs import daemon
    except ImportError as error:
        if "fuse3" not in f"{error.name} {error}":
            raise
        from modelfs.checks.host import no_pyfuse3

        raise no_pyfuse3(error) from None
    from modelfs.settings import Settings

    daemon.run(
        Path(mountpoint), Settings(None if config_file is None else Path(config_file), flags)
    )
