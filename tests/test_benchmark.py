"""scripts/bench.py at a tiny size: its results file, and the chart that it draws."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

TINY = ("--shapes", "4/2", "--patterns", "mmap", "--repeats", "1", "--warm-repeats", "1")


@pytest.fixture
def bench(pytestconfig, tmp_path):
    def run(*words):
        command = [sys.executable, pytestconfig.rootpath / "scripts/bench.py", *TINY, *words]
        command += ["--results", tmp_path / "results.json"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_runs_add_to_one_chart_which_depends_on_their_figures_alone(bench, tmp_path):
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    cold = ("--sections", "cold", "--links", "uncapped", "--contenders", "modelfs")
    for words in (
        (*cold, "snapshot_download"),
        cold,  # has no peer, and so replaces nothing
        ("--sections", "warm", "--contenders", "modelfs", "--chart", first),
        ("--draw-only", "--chart", second),
    ):
        done = bench(*words)
        assert done.returncode == 0, done.stderr
    [cases] = json.loads((tmp_path / "results.json").read_text()).values()
    assert {case: list(speeds) for case, speeds in cases.items()} == {
        "uncapped": ["modelfs", "snapshot_download"],
        "warm": ["modelfs", "local disk"],
    }
    texts = {text.text for text in ElementTree.parse(first).iterfind(".//{*}text")}
    assert {"snapshot_download", "local disk", f"{cases['uncapped']['modelfs']:.2f}"} <= texts
    assert first.read_bytes() == second.read_bytes()


def test_no_figures_give_no_chart(bench, tmp_path):
    done = bench("--draw-only", "--chart", tmp_path / "chart.svg")
    assert done.returncode == 1 and "nothing to draw" in done.stderr
    assert not (tmp_path / "chart.svg").exists()
