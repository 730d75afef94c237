"""One run, and its verdicts."""

import argparse
import os
import random
import re
import resource
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from stress_run import readers, world
from stress_run.gauges import Rest, Space
from stress_run.havoc import Killer, Weather
from tests.support.disks import disk
from tests.support.hub import Hub
from tests.support.mount import Mount
from tests.support.readers import MIB
from tests.support.recipes import builds

_SETTLE = 20  # seconds
_MORE_MEMORY = 96 * MIB  # the buffers of idle threads, and what malloc keeps
_MORE_JOURNAL = 2 * MIB
_FIO = ["fio", "--name=blocks", "--size=16m", "--bs=64k", "--verify=crc32c"]


class Verdicts:
    def __init__(self) -> None:
        self.passed = True

    def give(self, name: str, passed: bool, facts: object) -> None:
        self.passed &= passed
        print(f"{'pass' if passed else 'FAIL'}  {name}: {facts}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Needs root and fio. Exits 0 only if all pass.")
    parser.add_argument("--kills", type=int, default=100, help="SIGKILLs, beside restarts (100)")
    parser.add_argument("--readers", type=int, default=64, help="reading processes (64)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-passthrough", action="store_true")
    options = parser.parse_args()
    if os.geteuid() != 0 or not shutil.which("fio"):
        parser.error("run it as root, with fio installed")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    root, verdicts = Path(tempfile.mkdtemp(prefix="modelfs-stress-")).resolve(), Verdicts()
    try:
        _run(options, root, verdicts)
    except BaseException:
        verdicts.passed = False
        raise
    finally:
        if verdicts.passed:
            shutil.rmtree(root)
        else:
            print(f"The daemon's log and each reader's calls are in {root}")
    return 0 if verdicts.passed else 1


def _run(options: argparse.Namespace, root: Path, verdicts: Verdicts) -> None:
    models = world.models()
    limit = world.limit(models)
    crowd = readers.Readers(options.readers, options.seed, models, root / "mnt", root)
    with ExitStack() as stack:
        hub = stack.enter_context(Hub())
        for model in models:
            hub.commit(model.repo, model.files)
        settings = {"limit": limit, "config": world.CONFIG, "kept": True}
        fs = Mount(root, hub.url, passthrough=not options.no_passthrough, **settings)
        stack.enter_context(disk(fs.cache, "tmpfs", 4 * limit // MIB))
        stack.enter_context(fs).cli("prefetch", models[0].repo)
        baseline = _at_rest(fs)
        (space := Space(fs)).start()
        stack.callback(space.finish)
        (weather := Weather(hub, models, options.seed)).start()
        crowd.start()
        killer, dice = Killer(fs, options.seed), random.Random(options.seed)
        while killer.kills < options.kills and crowd.longest_wait() < world.PATIENCE:
            time.sleep(dice.uniform(0.1, 2))
            # A slow call gets one daemon's whole attention: a kill might be what ends a hang.
            if crowd.longest_wait() < world.PATIENCE / 3:
                killer.strike()
        time.sleep(3)  # the last daemon too must have something to give back
        ended = crowd.finish()
        print(f"faults: {dict(weather.clear())}; builds: {builds(fs)}")
        _judge_calls(verdicts, _excuse_crowded_builds(crowd.outcomes(), fs.log()), ended)
        if not ended:
            return print(Rest.of(fs), fs.cli("status").stdout, sep="\n")
        _compare(verdicts, fs, hub, [model for model in models if model.flipped][:2], killer)
        healthy = not killer.deaths and "Traceback" not in fs.log()
        verdicts.give("no death or traceback of its own", healthy, dict(killer.ends))
        _judge_rest(verdicts, baseline, _at_rest(fs))
        verdicts.give("never over the limit", space.folder <= limit, _of(space.folder, limit))
        # A file is deleted at once, and closed by another thread.
        facts = f"{_of(space.disk, limit)}, over it for {space.longest_over:.2f} s at a time"
        verdicts.give("deleted files give their space back", space.longest_over < 2, facts)


def _excuse_crowded_builds(calls: list[dict], log: str) -> list[dict]:
    """A build for which open files have left no room gives EIO, where an `open` gives ENOSPC."""
    names = dict(re.findall(r"building (engines/\w+): copy of acme/(\w+)", log))
    crowded = {names[path] for path in re.findall(r"(engines/\w+): the builder outgrew", log)}
    for call in calls:
        if call["outcome"] == readers.NO_ENGINE:
            is_excused = call["file"].partition("/")[0] in crowded
            call["outcome"] = readers.NO_ROOM if is_excused else readers.FAILED
    return calls


def _judge_calls(verdicts: Verdicts, calls: list[dict], ended: bool) -> None:
    counts = Counter(call["outcome"] for call in calls)
    print(f"calls: {dict(counts)}")
    right = Counter(call[key] for call in calls for key in ("way", "view") if _is_right(call))
    verdicts.give("every way and view was read", len(right) == 7, dict(right))
    for name, outcome in {
        "no wrong byte": readers.WRONG,
        "nobody read a whole corrupt file": readers.WHOLE,
        "no error or SIGBUS from a passing fault or a kill": readers.FAILED,
    }.items():
        examples = [call for call in calls if call["outcome"] == outcome][:5]
        verdicts.give(name, not examples, "\n      ".join(map(str, [counts[outcome], *examples])))
    longest = max((call["seconds"] for call in calls), default=0)
    verdicts.give("no hang", ended and longest < world.PATIENCE, f"longest call {longest:.1f} s")


def _is_right(call: dict) -> bool:
    return call["outcome"] == readers.RIGHT


def _compare(
    verdicts: Verdicts, fs: Mount, hub: Hub, models: list[world.Model], killer: Killer
) -> None:
    """Other people's programs, on files that are cold or were bad, and over one more kill."""
    local = fs.root / "local"
    for model in models:
        for name, data in model.files.items():
            (path := local / model.name / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    write = [*_FIO, "--rw=write", "--filename=blocks.bin", "--do_verify=0"]
    subprocess.run(write, cwd=local, check=True, capture_output=True)
    hub.commit("acme/fio", {"blocks.bin": local / "blocks.bin"})
    verify = [*_FIO, "--rw=randread", "--readonly", "--allow_file_create=0"]
    verify.append(f"--filename={fs.model('acme/fio') / 'blocks.bin'}")
    commands = {
        "fio verify": [*verify, "--ioengine=psync"],
        "fio verify, mmap": [*verify, "--ioengine=mmap"],
        "fio verify, O_DIRECT": [*verify, "--direct=1"],
    }
    for model, view in zip(models, ("models", "hub"), strict=True):
        folders = local / model.name, model.folder(fs.path, view)
        commands[f"diff -r of {view}/"] = ["diff", "-r", *folders]
    hub.shape(total=40e6)
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": local}
    running = {name: subprocess.Popen(command, **piped) for name, command in commands.items()}
    time.sleep(0.6)
    killer.strike()
    for name, process in running.items():
        output, _ = process.communicate(timeout=world.PATIENCE)
        verdicts.give(name, not process.returncode, output[-600:] if process.returncode else "same")


def _at_rest(fs: Mount) -> Rest:
    deadline = time.monotonic() + _SETTLE
    while (
        (rest := Rest.of(fs)).held or rest.notes or rest.deleted
    ) and time.monotonic() < deadline:
        time.sleep(0.5)
    return rest


def _judge_rest(verdicts: Verdicts, before: Rest, after: Rest) -> None:
    verdicts.give("nothing is held or reserved", not after.held, after.held or 0)
    verdicts.give("no deleted file is kept", not after.deleted, f"{after.deleted} bytes")
    facts = f"{before.descriptors}, then {after.descriptors}"
    verdicts.give("descriptors", after.descriptors <= before.descriptors, facts)
    facts = f"{before.memory >> 20} MiB, then {after.memory >> 20} MiB"
    verdicts.give("memory", after.memory <= before.memory + _MORE_MEMORY, facts)
    facts = f"{before.journal >> 10} KiB, then {after.journal >> 10} KiB; left: {after.notes or 0}"
    small = after.journal <= before.journal + _MORE_JOURNAL
    verdicts.give("journal", small and not after.notes, facts)


def _of(used: int, limit: int) -> str:
    return f"at most {used / MIB:.1f} of {limit / MIB:.1f} MiB"
