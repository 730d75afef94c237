"""A TensorRT-LLM checkpoint, written by the example script for the model's family."""

import hashlib
import json
import sys
from pathlib import Path

from .common import Options, installed, run
from .trtllm import expect_ranks, library

_USUAL_EXAMPLES = "/app/tensorrt_llm/examples"
_FAMILIES = {
    "gpt": ("gpt2", "gpt_bigcode", "starcoder2"),
    "llama": ("llama", "mistral", "mixtral"),
    "phi": ("phi", "phi3"),
    "qwen": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}


def versions(options: Options) -> list[str]:
    found = [library(), *(installed("install it", name) for name in ("torch", "transformers"))]
    digest = hashlib.sha256()
    for family, script in _scripts(options).items():
        digest.update(family.encode() + hashlib.sha256(script.read_bytes()).digest())
    return [*found, f"convert_checkpoint.py {digest.hexdigest()[:16]}"]


def build(options: Options) -> None:
    model, out = Path(options["model"]), Path(options["out"])
    # The scripts trust a model's code and its pickles.
    if any(model.rglob("*.py")) or not any(model.glob("*.safetensors")):
        sys.exit("TensorRT-LLM is given only safetensors weights, with no code beside them")
    scripts = {
        kind: script for family, script in _scripts(options).items() for kind in _FAMILIES[family]
    }
    kind = str(json.loads((model / "config.json").read_text()).get("model_type"))
    if kind not in scripts:
        sys.exit(f"no script converts model type {kind!r}; there are ones for {', '.join(scripts)}")
    flags = [
        word
        for option in ("dtype", "tp_size", "pp_size", "workers")
        for word in (f"--{option}", options[option])
    ]
    run(sys.executable, scripts[kind], "--model_dir", model, "--output_dir", out, *flags)
    expect_ranks(out, int(options["tp_size"]) * int(options["pp_size"]), "safetensors")


def _scripts(options: Options) -> dict[str, Path]:
    examples = Path(options.get("tools", _USUAL_EXAMPLES))
    scripts = {
        family: script
        for family in _FAMILIES
        for folder in (examples, examples / "models/core")
        if (script := folder / family / "convert_checkpoint.py").is_file()
    }
    if not scripts:
        sys.exit(
            f"{examples} has no convert_checkpoint.py; "
            "set `tools` in [recipes.trtllm] to the examples folder of TensorRT-LLM's source"
        )
    return scripts
