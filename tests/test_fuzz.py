"""Our parsers under atheris, and under each input with which it has broken one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.parsers import PARSERS

ROOT = Path(__file__).parent.parent
FINDINGS = sorted(Path(ROOT, "tests/fixtures/fuzz").iterdir())


@pytest.mark.parametrize("finding", FINDINGS, ids=lambda path: path.name)
def test_what_once_broke_a_parser_does_not(finding):
    PARSERS[finding.name.partition(".")[0]].check(finding.read_bytes())


@pytest.mark.deadline(300)
def test_a_short_fuzzing_breaks_no_parser(tmp_path):
    command = [sys.executable, ROOT / "scripts/fuzz.py", "2", "--seed=1", f"--findings={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\n  Done ") == len(PARSERS)
