#!/usr/bin/env python3
"""Fuzz our parsers with atheris. An input that breaks one is saved, and printed with the fault."""

import argparse
import hashlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parent.parent
FINDINGS = ROOT / "tests/fixtures/fuzz"

sys.path.insert(0, str(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("seconds", nargs="?", type=int, default=30, help="for each parser (default: 30)")
    add("--only", nargs="+", metavar="PARSER", help="default: all")
    add("--seed", type=int, default=0, help="default: a random one")
    add("--findings", type=Path, default=FINDINGS, help="default: where the tests replay them")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("the seconds must be 1 or more")
    with atheris.instrument_imports(include=["modelfs"]):
        from tests.support.parsers import PARSERS
    if unknown := set(options.only or ()) - PARSERS.keys():
        parser.error(f"no parser {unknown.pop()}; there are {', '.join(PARSERS)}")
    passed = [_fuzz(name, *PARSERS[name], options) for name in options.only or PARSERS]
    return int(not all(passed))


def _fuzz(name: str, check, seeds: list[bytes], options: argparse.Namespace) -> bool:
    """In a child, since libFuzzer ends its process."""
    options.findings.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryFile() as log:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        flags = [f"-max_total_time={options.seconds}", f"-seed={options.seed}", "-timeout=20"]
        flags += ["-max_len=4096", f"-artifact_prefix={options.findings}/{name}."]

        def keep_finding(data: bytes) -> None:
            try:
                check(data)
            except Exception:
                (options.findings / f"{name}.{hashlib.sha1(data).hexdigest()[:8]}").write_bytes(
                    data
                )
                print(f"the input was {data!r}", flush=True)
                raise

        def run() -> None:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
            atheris.Setup([sys.argv[0], *flags, corpus], keep_finding)
            atheris.Fuzz()

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    report = [line for line in lines if not line.startswith(("#", "INFO:", "WARNING:"))]
    print(f"{name}:", *report[-40 if child.exitcode else -1 :], sep="\n  ", flush=True)
    return not child.exitcode


if __name__ == "__main__":
    sys.exit(main())
