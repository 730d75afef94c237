"""The Python API, against a real mount."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import modelfs
from modelfs.errors import BadInput, NoDaemon, NotFound
from tests.support.readers import content
from tests.support.recipes import builds, recipe

REPO = "acme/tiny-1.5"
FILES = {"config.json": b"config", "model.safetensors": content(5000), "extra.bin": b"x"}


@pytest.fixture
def fs(hub, mount, monkeypatch):
    hub.commit(REPO, FILES)
    made = mount(config=recipe("upper", options={"batch": 1, "fast": False}))
    monkeypatch.setenv("MODELFS_MOUNT", str(made.path))
    return made


def test_path_is_what_the_command_prints(fs, hub, monkeypatch):
    for target in (REPO.upper(), f"{hub.url}/{REPO}/tree/main/", f"hf://{REPO}/", fs.model(REPO)):
        assert modelfs.path(target) == fs.model(REPO)
    assert f"{modelfs.path(REPO, named=True)}\n" == fs.cli("path", REPO, "--named").stdout
    with monkeypatch.context() as patch:
        patch.chdir(fs.model(REPO))
        assert modelfs.path(Path("config.json")) == fs.model(REPO) / "config.json"
        patch.setenv("HOME", str(fs.model(REPO)))
        assert modelfs.path(Path("~/config.json")) == fs.model(REPO) / "config.json"
    assert hub.sent() == 0


def test_prefetch_and_pin_return_the_commit_that_they_fetched(fs, hub):
    seen = []
    folder = modelfs.prefetch(REPO, exclude="*.bin", progress=lambda *pair: seen.append(pair))
    assert seen[-1] == (5006, 5006) and hub.sent() == 5006
    assert modelfs.pin(f"hf://{REPO}/extra.bin") == folder / "extra.bin"
    [model] = fs.json("ls")
    assert model["pinned"] and folder == fs.model(REPO, model["commit"])
    hub.stop()
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES


def test_an_engine_is_built_by_its_first_read_or_on_request(fs):
    lazy = modelfs.engine("upper", REPO, {"batch": 8, "fast": True})
    assert f"{lazy}\n" == fs.cli("engine", "add", "upper", REPO, "-obatch=8", "-ofast=yes").stdout
    assert builds(fs) == 0 and (lazy / "engine").read_bytes() == b"CONFIG"
    built = modelfs.engine("upper", REPO, build=True)
    assert builds(fs) == 2 and modelfs.pin(built) == modelfs.path(built.name[:12]) == built


def test_failures_are_the_errors_of_the_commands(fs, hub):
    hub.commit("acme/gguf", {"m-Q4_0.gguf": b"4", "m-Q8_0.gguf": b"8"})
    with pytest.raises(NotFound, match="no such repo"):
        modelfs.path("acme/absent")
    with pytest.raises(BadInput, match=r"set include to one of: .* for Q4_0"):
        modelfs.prefetch("acme/gguf")
    with pytest.raises(modelfs.ModelfsError, match="batch"):
        modelfs.engine("upper", REPO, {"batch": "many"})
    fs.stop()
    with pytest.raises(NoDaemon, match="systemctl start modelfs"):
        modelfs.path(REPO)


def test_code_in_a_second_repo_is_a_warning(fs, hub):
    hub.commit("acme/custom", {"config.json": b'{"auto_map": {"AutoModel": "lab/code--m.M"}}'})
    with pytest.warns(UserWarning, match="takes code from lab/code") as caught:
        modelfs.prefetch("acme/custom")
    assert caught[0].filename == __file__


def test_importing_it_loads_nothing_and_using_it_nothing_heavy():
    script = """
import sys
before = set(sys.modules)
import modelfs
print(*set(sys.modules) - before)
modelfs.errors.NotFound, modelfs.prefetch
print(*{"click", "rich", "trio", "pyfuse3", "huggingface_hub"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "modelfs\n\n"


def test_the_manuals_example_runs(fs, hub):
    manual = (Path(__file__).parent.parent / "docs/python.md").read_text()
    hub.commit("Qwen/Qwen3-8B", FILES)
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(re.sub(r'"onnxruntime", [^)]*', f'"upper", "{REPO}"', example), {})
    assert {model["repo"]: model["pinned"] for model in fs.json("ls")}["Qwen/Qwen3-8B"]
