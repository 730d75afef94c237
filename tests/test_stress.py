"""The short form of scripts/stress.py."""

import subprocess
import sys

import pytest


@pytest.mark.deadline(400)
def test_every_verdict_of_a_short_stress_run_passes(pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "scripts/stress.py", "--kills", "5"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and done.stdout.count("\npass  ") == 18
