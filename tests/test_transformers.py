"""transformers loads from the mount: real models from the real Hub, and code from loopback."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.readers import run, settled

pytestmark = pytest.mark.deadline(600)

GENERATE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
"""

COMPARE = """
import sys, torch
from transformers import AutoModel, AutoTokenizer
tokenizer, model = (kind.from_pretrained(sys.argv[1]) for kind in (AutoTokenizer, AutoModel))
def embed(text):
    return model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)
first, *others = map(embed, sys.argv[2:])
print(*(torch.cosine_similarity(first, other).item() for other in others))
"""

IDENTIFY = """
import sys
from transformers import AutoConfig, AutoModel
for path in sys.argv[1:]:
    config = AutoConfig.from_pretrained(path, trust_remote_code=True)
    print(AutoModel.from_config(config, trust_remote_code=True).author)
"""

MODELING = """
from transformers import PretrainedConfig, PreTrainedModel
from .author import AUTHOR

class Config(PretrainedConfig):
    model_type = "custom_{name}"

class Model(PreTrainedModel):
    config_class = Config
    author = "{name}:" + AUTHOR
"""


@pytest.fixture
def load(tmp_path):
    """Runs a loader that has no Hub and no cache of its own, so only the mount can serve it."""

    def load(script, *arguments):
        done = subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)],
            env={**os.environ, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return load


def test_distilgpt2_writes_the_same_text_cold_warm_bound_and_offline(mount, load, tmp_path):
    fs = mount(endpoint=None)
    folder = fs.model("distilbert/distilgpt2")
    text = load(GENERATE, folder)
    assert text.startswith("The capital of France is") and len(text.split()) > 8
    settled(fs)
    cold = fs.json("status")
    weights = (folder / "model.safetensors").stat().st_size
    assert weights < cold["fetched_bytes"] < 1.02 * weights

    assert load(GENERATE, fs.model("distilgpt2")) == text  # the id from before it had an owner
    warm = fs.json("status")
    assert warm["fetched_bytes"] == cold["fetched_bytes"]
    assert warm["served_reads"] == cold["served_reads"]

    fs.env["HF_HUB_OFFLINE"] = "1"
    assert fs.restart().json("status")["offline"]
    assert load(GENERATE, folder) == text

    bound = tmp_path / "model"
    bound.mkdir()
    assert run("mount", "--bind", folder, bound).returncode == 0
    try:
        assert run("umount", "-l", fs.path).returncode == 0  # as a container sees it
        assert load(GENERATE, bound) == text
    finally:
        run("umount", "-l", bound)


def test_an_encoder_loads_through_served_reads(mount, load):
    fs = mount(endpoint=None, passthrough=False)
    folder = fs.model("sentence-transformers/all-MiniLM-L6-v2")
    texts = "A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."
    alike, unlike = map(float, load(COMPARE, folder, *texts).split())
    assert alike > 0.5 > 0.2 > unlike
    assert fs.json("status")["served_reads"] > 0


def test_repos_with_code_of_the_same_name_each_run_their_own(mount, hub, load):
    auto_map = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    wanted = [(name, rev) for name in ("first", "second") for rev in ("main", "v1.0")]
    for name, rev in wanted:
        config = {"model_type": f"custom_{name}", "auto_map": auto_map}
        files = {
            "config.json": json.dumps(config),
            "modeling.py": MODELING.format(name=name),
            "author.py": f"AUTHOR = {rev!r}",
        }
        hub.commit(f"acme/{name}", {path: text.encode() for path, text in files.items()}, rev)
    fs = mount()

    def identify(order):
        return load(IDENTIFY, *(fs.path / f"models/acme/{name}@{rev}" for name, rev in order))

    orders = wanted, wanted[::-1]
    with ThreadPoolExecutor() as pool:
        for order, said in zip(orders, pool.map(identify, orders), strict=True):
            assert said.split() == [f"{name}:{rev}" for name, rev in order]
