"""Ties telemetry to the daemon's state: the gauges, what entries are of, and `usage`."""

import glob
from collections import Counter
from collections.abc import Callable

import msgspec
import trio

from modelfs import logs
from modelfs.cache.catalog import object_path
from modelfs.control import report
from modelfs.control.messages.usage import CommandRan, GetUsage, ModelUsage, UsageReport
from modelfs.control.server import Client
from modelfs.telemetry import events, facts, hooks, metrics
from modelfs.telemetry.exporter import Exporter
from modelfs.telemetry.recorder import Subject
from modelfs.telemetry.totals import standing
from modelfs.telemetry.usage import Usage
from modelfs.tree.root import Tree

# NVML would take seconds of every start, to wake GPUs that nobody has asked for.
_GPU_SIGNS = ("/proc/driver/nvidia/gpus/*", "/dev/nvidia[0-9]*")


class Telemetry:
    def __init__(self, tree: Tree, mount: Callable[[], report.MountState]) -> None:
        self._tree = tree
        self._mount = mount
        self._usage = Usage(tree.cache.store.folder, lambda: tree.cache.budget.limit, self._subject)

    async def run(self) -> None:
        tree, gpu = self._tree, any(map(glob.glob, _GPU_SIGNS))
        start = events.Start(gpu, self._mount().passthrough, tree.cache.budget.limit)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._usage.run, start)
            nursery.start_soon(Exporter(lambda: tree.scheduler.config.metrics, self._measure).run)

    def answer(self, request: CommandRan | GetUsage, client: Client) -> UsageReport | None:
        if isinstance(request, GetUsage):
            return self._report(client)
        self._usage.command(events.command(*msgspec.structs.astuple(request)), client.trusted)
        return None

    def _report(self, client: Client) -> UsageReport:
        totals = self._usage.totals()
        rows = [row for row in totals.rows.values() if client.trusted or self._is_public(row.model)]
        rows.sort(key=standing, reverse=True)
        return UsageReport(
            tracking=hooks.TRACKING,
            since=totals.since,
            starts=totals.starts,
            total=totals.host,
            models=msgspec.convert(rows, list[ModelUsage], from_attributes=True),
            hidden=len(totals.rows) - len(rows),
            commands=totals.commands,
        )

    def _is_public(self, model: str) -> bool:
        """As the host knows it now. One that it has forgotten may have turned private since."""
        revisions = self._tree.cache.catalog.repos.get(model.lower(), {}).values()
        return bool(revisions) and not any(revision.restricted for revision in revisions)

    def _subject(self, entry: str) -> Subject:
        name, tree = entry.partition("@")[0], self._tree
        if path := object_path(name):  # a bucket may have millions of keys
            return Subject("/".join(path[:3]), False)
        if not name.startswith(facts.ENGINE_KEY):
            return Subject(name or "(unclaimed files)", self._is_public(name))
        if not (engine := tree.engines.registry.engines.get(name.removeprefix(facts.ENGINE_KEY))):
            return Subject("(forgotten engines)", False, events.OTHER)
        built, seconds = tree.cache.catalog.revisions.get(entry), engine.state.seconds or 0
        pace = seconds / built.size if built and built.size else 0
        return Subject(engine.source, not engine.state.restricted, engine.spec.recipe, pace)

    @hooks.harmless
    def _measure(self) -> None:
        status = report.status(self._tree, self._mount(), [], Client(0, trusted=False))
        for metric, value in (
            (metrics.FETCHED_BYTES, status.fetched_bytes),
            (metrics.SERVED_READS, status.served_reads),
            (metrics.LIMIT, status.limit),
            (metrics.USED, status.used),
            (metrics.RESERVED, status.reserved),
            (metrics.MODELS, status.models),
            (metrics.OPEN_FILES, status.open_files),
            (metrics.TRANSFERS, len(status.transfers)),
            (metrics.PASSTHROUGH, status.read_path == "passthrough"),
        ):
            metric.values[()] = value
        builds = Counter(engine.activity for engine in self._tree.engines.registry.engines.values())
        for key in metrics.BUILDS.values:
            metrics.BUILDS.values[key] = builds[key[0]]
        metrics.LOST.values["stderr",] = logs.lost()
        hooks.measure_waits()
