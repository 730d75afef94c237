"""`modelfs cluster`. Its package is imported late, so that help and completion do without it."""

import click

from modelfs.cli.cluster.binds import mounts, path
from modelfs.cli.cluster.daemons import pin, prefetch, status
from modelfs.cli.cluster.options import file_option
from modelfs.cli.cluster.paths import check, mkdir, push_config


@click.group(commands=[check, mkdir, mounts, path, pin, prefetch, push_config, status])
@file_option
def cluster(file: str | None) -> None:
    """Work on many hosts at once, over SSH or Slurm.

    A cluster is a NeMo-Run style YAML or a list of hosts, named by --cluster or MODELFS_CLUSTER.
    """
