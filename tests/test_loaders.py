"""Real loaders, by path and by name, cold and warm. Models are the real Hub's unless made here."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import save

from tests.support import ggufs
from tests.support.clients import client_environment, start_client
from tests.support.readers import settled
from tests.support.tools import tool

pytestmark = pytest.mark.deadline(600)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
USUAL_FILES = ["*.json", "*.txt", "model.safetensors"]

MODELING = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from .author import AUTHOR

class Config(PretrainedConfig):
    model_type = "custom"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.number = torch.nn.Parameter(torch.zeros(1))
        self.post_init()

    def forward(self):
        return [AUTHOR, self.number.item()]
"""


@pytest.fixture
def client(mount, tmp_path, pytestconfig):
    def start(fs, stack="current", *, online=False):
        python = tool("timm") / "bin/python" if stack == "timm" else sys.executable
        libraries = [pytestconfig.rootpath, *([tool("hub-0.36")] if stack == "old" else [])]
        env = client_environment(fs, tmp_path, online=online)
        started = running.enter_context(start_client([str(python)], env, libraries))
        if stack == "old":
            assert started("__import__('transformers').__version__").startswith("4.")
        return started

    with ExitStack() as running:
        yield start


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model in an ordinary folder that modelfs had no part in."""
    root = tmp_path_factory.mktemp("plain")

    def download(repo, files=USUAL_FILES):
        snapshot_download(repo, local_dir=root / repo, allow_patterns=files)
        return root / repo

    return download


def fetched(fs):
    settled(fs)
    return fs.json("status")["fetched_bytes"]


def check_cold_and_warm(fs, load, wanted, size):
    """A cold load fetches the weights once and in no other format, and a warm one nothing."""
    assert fetched(fs) == 0
    assert load() == wanted
    assert 0.99 * size < (cold := fetched(fs)) < size + 5e6
    assert load() == wanted
    assert fetched(fs) == cold


@pytest.mark.parametrize(
    ("loader", "repo", "stack", "online"),
    [
        ("text", MINILM, "current", True),
        ("text", MINILM, "old", False),
        ("vision", "facebook/dinov2-small", "current", False),
        ("speech", "openai/whisper-tiny", "current", False),
        ("sentence_transformers", MINILM, "current", True),
        ("timm", RESNET, "timm", True),
        ("safetensors", RESNET, "current", False),
        ("onnxruntime", "Xenova/all-MiniLM-L6-v2", "current", False),
    ],
)
def test_a_model_gives_the_output_of_a_plain_folder(
    mount, client, plain, loader, repo, stack, online
):
    weights = "onnx/model.onnx" if loader == "onnxruntime" else "model.safetensors"
    folder = plain(repo, [*USUAL_FILES, weights])
    by_path, by_name = mount(endpoint=None), mount(endpoint=None)
    hf = client(by_name, stack, online=online)
    wanted = hf.load(loader, folder)
    assert isinstance(wanted, list) and len(set(wanted)) > 50
    size = (folder / weights).stat().st_size
    check_cold_and_warm(by_path, lambda: hf.load(loader, by_path.model(repo)), wanted, size)
    check_cold_and_warm(by_name, lambda: hf.load(loader, repo), wanted, size)
    assert hf.said == []


def publish_custom(hub, name, number, code_from=None):
    prefix = f"acme/{code_from}--" if code_from else ""
    auto_map = {"AutoConfig": f"{prefix}modeling.Config", "AutoModel": f"{prefix}modeling.Model"}
    files = {
        "config.json": json.dumps({"model_type": "custom", "auto_map": auto_map}).encode(),
        "model.safetensors": save({"number": np.float32([number])}, {"format": "pt"}),
    }
    if not code_from:
        files |= {"modeling.py": MODELING.encode(), "author.py": f"AUTHOR = {name!r}".encode()}
    hub.commit(f"acme/{name}", files)


@pytest.mark.parametrize("stack", ["current", "old"])
def test_repos_with_code_load_together_and_borrow_it_from_a_second_repo(mount, hub, client, stack):
    for arguments in [("one", 1), ("two", 2), ("lender", 0), ("borrower", 3, "lender")]:
        publish_custom(hub, *arguments)
    fs = mount()
    offline, online = client(fs, stack), client(fs, stack, online=True)
    repos = ["acme/one", "acme/two", "acme/borrower"]
    wanted = [["one", 1], ["two", 2], ["lender", 3]]
    for _ in ("cold", "warm"):
        with ThreadPoolExecutor() as pool:
            forwards = pool.submit(offline.load, "remote_code", *repos)
            backwards = pool.submit(online.load, "remote_code", *repos[::-1])
        assert forwards.result() == wanted == backwards.result()[::-1]
    paths = [fs.cli("path", "--named", repo).stdout.strip() for repo in repos]
    assert offline.load("remote_code", *paths) == wanted
    if stack == "current":  # 4 goes by the last component
        assert offline.load("remote_code", *map(fs.model, repos)) == wanted
    assert offline.said == []

    publish_custom(hub, "one", 4)
    assert online.load("remote_code", "acme/one") == [["one", 4]]
    assert offline.load("remote_code", "acme/one") == [["one", 1]]


def test_llama_cpp_writes_the_text_of_a_plain_folder_from_shards(
    mount, hub, client, plain, tmp_path
):
    program = tool("llama.cpp") / "bin/llama-completion"
    shards = ggufs.convert(plain("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "smol.gguf")
    hub.commit("acme/smol-GGUF", {shard.name: shard for shard in shards})

    def complete(model):
        options = [
            "-p",
            "The capital of France is",
            "-n",
            "8",
            "-c",
            "64",
            "--temp",
            "0",
            "-t",
            "1",
        ]
        done = subprocess.run([program, "-m", model, *options, "-no-cnv"], capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    wanted, size = complete(shards[0]), sum(shard.stat().st_size for shard in shards)
    assert b"Paris" in wanted and len(shards) > 1
    by_path, by_name = mount(), mount()
    first = by_path.model("acme/smol-GGUF") / shards[0].name
    check_cold_and_warm(by_path, lambda: complete(first), wanted, size)
    named = client(by_name)(f"hf.hf_hub_download('acme/smol-GGUF', {shards[0].name!r})")
    check_cold_and_warm(by_name, lambda: complete(named), wanted, size)
