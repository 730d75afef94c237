"""The built-in recipes, through real mounts. TensorRT and TensorRT-LLM are stand-ins."""

import io
import json
import shutil
import venv
from pathlib import Path

import numpy
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from onnx import helper, numpy_helper
from safetensors.torch import load_file

from modelfs.builders import shapes

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_ONNX = "Xenova/all-MiniLM-L6-v2"
TRANSLATOR = "google-t5/t5-small"
MANIFEST = "modelfs-manifest.json"
TEXT = "A filesystem that builds what it is asked for."
WEIGHT = numpy.random.default_rng(0).standard_normal((64, 64), dtype="float32")


def flags(options):
    return [f"-o{key}={value}" for key, value in options.items()]


def add(fs, recipe, repo, **options):
    return Path(fs.cli("engine", "add", recipe, repo, *flags(options)).stdout.strip())


def build(fs, recipe, repo, **options):
    return Path(fs.cli("engine", "build", add(fs, recipe, repo, **options)).stdout.strip())


def failure(fs, recipe, repo, **options):
    """What a user is told, whether `add` or the build is what fails."""
    done = fs.cli("engine", "add", recipe, repo, *flags(options), check=False)
    if not done.returncode:
        done = fs.cli("engine", "build", done.stdout.strip(), check=False)
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr


def files(folder):
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return found - {MANIFEST}


def pickled(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.fixture
def small_onnx(hub, tmp_path):
    """y = relu(x @ WEIGHT), with a dynamic batch and the weight in a file of its own."""
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 64]) for n in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
    graph = helper.make_graph(nodes, "small", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.onnx_data")
    content = {f"onnx/{name}": tmp_path / name for name in ("net.onnx", "net.onnx_data")}
    hub.commit("acme/small", content)
    return "acme/small"


@pytest.mark.deadline(300)
def test_onnxruntime_gives_the_outputs_of_the_source(mount):
    fs = mount(endpoint=None)
    engine = fs.path / "engines/by-name/onnxruntime" / ENCODER_ONNX / "main"
    assert files(engine) == {"model.onnx"}
    source = fs.model(ENCODER_ONNX)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = dict(tokenizer([TEXT], return_tensors="np", return_token_type_ids=True))

    untouched = onnxruntime.SessionOptions()
    untouched.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    paths = source / "onnx/model.onnx", engine / "model.onnx"
    expected, got = (onnxruntime.InferenceSession(p, untouched).run(None, tokens) for p in paths)
    numpy.testing.assert_allclose(got[0], expected[0], atol=1e-4)
    before, after = (onnx.load(path) for path in paths)
    assert len(after.graph.node) < len(before.graph.node) / 2
    assert "com.microsoft.nchwc" not in {node.domain for node in after.graph.node}


@pytest.mark.parametrize(
    ("form", "written"), [("onnx", {"model.onnx", "model.onnx_data"}), ("ort", {"model.ort"})]
)
def test_onnxruntime_takes_external_data_along(mount, small_onnx, form, written):
    engine = build(mount(), "onnxruntime", small_onnx, format=form)
    assert files(engine) == written
    (y,) = onnxruntime.InferenceSession(engine / f"model.{form}").run(None, {"x": WEIGHT[:3]})
    numpy.testing.assert_allclose(y, numpy.maximum(WEIGHT[:3] @ WEIGHT, 0), atol=1e-4)


@pytest.mark.deadline(300)
def test_ctranslate2_gives_the_outputs_of_the_source(mount):
    import ctranslate2

    fs = mount(endpoint=None)
    engine = build(fs, "ctranslate2", ENCODER)
    tokens = transformers.AutoTokenizer.from_pretrained(engine)([TEXT], return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(fs.model(ENCODER))(**tokens)
    got = ctranslate2.Encoder(str(engine)).forward_batch(tokens["input_ids"].tolist())
    numpy.testing.assert_allclose(got.last_hidden_state, expected.last_hidden_state, atol=1e-3)

    small = build(fs, "ctranslate2", ENCODER, quantization="int8")
    assert (small / "model.bin").stat().st_size < (engine / "model.bin").stat().st_size / 3


def test_ctranslate2_runs_no_code_of_the_repo(hub, mount):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    content = {"config.json": json.dumps(config).encode(), "model.safetensors": b"\0"}
    hub.commit("acme/custom", {**content, "code.py": b"print('the code ran')"})
    fs = mount()
    engine = add(fs, "ctranslate2", "acme/custom")
    assert fs.cli("engine", "build", engine, check=False).returncode == 1
    log = fs.cli("engine", "log", engine).stdout
    assert "custom code" in log and "the code ran" not in log


def test_tensorrt_rtx_builds_a_well_formed_engine_without_a_gpu(mount, small_onnx):
    import tensorrt_rtx_bindings as trt

    fs = mount()
    every = build(fs, "tensorrt-rtx", small_onnx)
    one = build(fs, "tensorrt-rtx", small_onnx, capabilities="8.9", max_shapes="x:4x64")
    assert "x: min, opt, max = 1x64, 1x64, 8x64" in fs.cli("engine", "log", every).stdout
    assert "x: min, opt, max = 4x64, 4x64, 4x64" in fs.cli("engine", "log", one).stdout
    runtime, malformed = trt.Runtime(trt.Logger()), trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE
    plans = [(engine / "model.engine").read_bytes() for engine in (every, one)]
    faults = [runtime.get_engine_validity(plan)[1] for plan in (*plans, bytes(len(plans[0])))]
    assert [bool(fault & int(malformed)) for fault in faults] == [False, False, True]
    assert WEIGHT.nbytes < len(plans[1]) < len(plans[0])
    assert "it knows 75, " in failure(fs, "tensorrt-rtx", small_onnx, capabilities="52")
    assert "no input z; it has x" in failure(fs, "tensorrt-rtx", small_onnx, min_shapes="z:1")


@pytest.mark.deadline(300)
def test_safetensors_from_the_shards_of_a_real_model(hub, mount, tmp_path):
    wanted = ["config.json", "generation_config.json", "model.safetensors"]
    source = Path(snapshot_download(TRANSLATOR, allow_patterns=wanted, cache_dir=tmp_path))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    state = model.state_dict()
    parts = [
        {name: tensor for name, tensor in state.items() if name.startswith("decoder.block") == late}
        for late in (False, True)
    ]
    content = {
        "config.json": source / "config.json",
        "pytorch_model-00001-of-00002.bin": pickled(parts[0]),
        "pytorch_model-00002-of-00002.bin": pickled(parts[1]),
        "pytorch_model.bin.index.json": b"{}",
        "training_args.bin": b"not weights",
    }
    hub.commit("acme/pickled", content)
    engine = build(mount(), "safetensors", "acme/pickled")

    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert files(engine) == {"config.json", "model.safetensors.index.json", *shards}
    stored = {shard: load_file(engine / shard) for shard in shards}
    index = json.loads((engine / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: shard for shard in shards for name in stored[shard]}
    assert index["metadata"]["total_size"] == sum(p.nbytes for p in model.parameters())
    assert state.keys() - index["weight_map"].keys() == model.all_tied_weights_keys.keys() != set()

    loaded, report = type(model).from_pretrained(engine, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.shared.weight


def test_safetensors_keeps_every_name_where_no_loader_is_known_to_tie_them(hub, mount):
    whole = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6)
    state = {"a": whole, "same": whole, "part": whole[1:3], "turned": whole.T, "none": whole[:0]}
    content = {
        "unet/diffusion_pytorch_model.fp16.bin": pickled({"state_dict": state}),
        "unet/config.json": b"{}",
        "head/pytorch_model.bin": pickled({"bias": torch.nn.Parameter(torch.ones(2))}),
    }
    hub.commit("acme/views", content)
    engine = build(mount(), "safetensors", "acme/views")
    unet = "unet/diffusion_pytorch_model.fp16.safetensors"
    assert files(engine) == {unet, "unet/config.json", "head/model.safetensors"}
    torch.testing.assert_close(load_file(engine / unet), state, rtol=0, atol=0)


class Printer:
    def __reduce__(self):
        return print, ("the pickle ran",)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("pytorch_model.bin", {"w": Printer()}, "cannot be loaded with weights_only"),
        ("pytorch_model-00001-of-00002.bin", {"w": torch.ones(1)}, "not one complete set"),
    ],
)
def test_safetensors_refuses_what_is_not_whole_weights(hub, mount, name, value, words):
    hub.commit("acme/bad", {name: pickled(value)})
    said = failure(mount(), "safetensors", "acme/bad")
    assert words in said and "the pickle ran" not in said


def test_safetensors_names_the_format_that_torch_no_longer_loads(hub, mount):
    old = pickled({"w": torch.ones(1)}, _use_new_zipfile_serialization=False)
    hub.commit("acme/old", {"pytorch_model.bin": old})
    assert "torch before 2.16" in failure(mount(), "safetensors", "acme/old")


@pytest.mark.parametrize(
    ("least", "usual", "most", "expected"),
    [
        ("", "x:2x3", "", [(2, 3), (2, 3), (2, 3)]),
        ("x:1x1", "", "x:8x9", [(1, 1), (8, 9), (8, 9)]),
        ("x:1x1", "x:2x3", "", [(1, 1), (2, 3), (2, 3)]),
    ],
)
def test_a_shape_that_is_left_out_comes_from_its_neighbour(least, usual, most, expected):
    options = {"min_shapes": least, "opt_shapes": usual, "max_shapes": most}
    assert shapes.ranges(options) == {"x": expected}


# The stand-ins take only documented flags, and write what they were given as their output.
TRTEXEC = """#!/bin/sh
echo "&&&& RUNNING TensorRT.trtexec [TensorRT vVERSION] [b7] # trtexec $*"
for flag; do
    case $flag in
    --help) exit ;;
    --onnx=*) test -s "${flag#*=}" || exit 1 ;;
    --saveEngine=*) engine=${flag#*=} ;;
    --skipInference | --builderOptimizationLevel=[0-5] | --fp16) ;;
    --minShapes=* | --optShapes=* | --maxShapes=*) ;;
    *) echo "Unknown option: $flag" && exit 1 ;;
    esac
done
printf '%s\\n' "$@" >"$engine"
"""
CONVERT_CHECKPOINT = """
import argparse, json, pathlib
parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--model_dir", "--output_dir"):
    parser.add_argument(flag, type=pathlib.Path, required=True)
for flag in ("--tp_size", "--pp_size", "--workers"):
    parser.add_argument(flag, type=int, default=1)
parser.add_argument("--dtype", choices=["auto", "float16", "bfloat16", "float32"])
given = parser.parse_args()
facts = {"dtype": given.dtype, "inputs": sorted(path.name for path in given.model_dir.iterdir())}
(given.output_dir / "config.json").write_text(json.dumps(facts))
for rank in range(given.tp_size * given.pp_size):
    (given.output_dir / f"rank{rank}.safetensors").write_text("weights")
"""
TRTLLM_BUILD = """
import argparse, json, pathlib
parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--checkpoint_dir", "--output_dir"):
    parser.add_argument(flag, type=pathlib.Path, required=True)
for limit in ("batch_size", "input_len", "seq_len", "num_tokens", "beam_width"):
    parser.add_argument(f"--max_{limit}", type=int)
parser.add_argument("--workers", type=int)
parser.add_argument("--gemm_plugin", choices=["auto", "float16", "bfloat16", "float32", "disable"])
given = vars(parser.parse_args())
checkpoint, out = given.pop("checkpoint_dir"), given.pop("output_dir")
facts = json.loads((checkpoint / "config.json").read_text())
facts |= {flag: value for flag, value in given.items() if value is not None}
(out / "config.json").write_text(json.dumps(facts))
for rank in sorted(checkpoint.glob("rank*.safetensors"))[:2]:  # a third is lost, silently
    (out / f"{rank.stem}.engine").write_text("engine")
"""
NVML = """
class NVMLError(Exception): pass
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = nvmlDeviceGetMaxMigDeviceCount = lambda _: 0
nvmlDeviceGetName = nvmlDeviceGetUUID = lambda _: "GPU-test"
nvmlDeviceGetCudaComputeCapability = lambda _: (9, 0)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def gpu_mount(mount, public_tmp):
    """Mounts whose daemon finds a stand-in for a GPU."""
    write(public_tmp / "nvml/pynvml.py", NVML)
    env = {"PYTHONPATH": public_tmp / "nvml", "CUDA_VISIBLE_DEVICES": None}
    return lambda config: mount(config=config, env=env)


def test_tensorrt_follows_the_command_line_of_trtexec(gpu_mount, small_onnx, public_tmp):
    trtexec = public_tmp / "tensorrt/trtexec"
    trtexec.parent.mkdir()
    fs = gpu_mount(f'[recipes.tensorrt]\ntools = "{trtexec.parent}"')
    assert "trtexec is not installed; install TensorRT" in failure(fs, "tensorrt", small_onnx)

    write(trtexec, TRTEXEC.replace("VERSION", "101602"))
    options = {"min_shapes": "x:1x64, in:0:1", "max_shapes": "x:8x64", "precision": "fp16"}
    old = build(fs, "tensorrt", small_onnx, **options)
    model, _, *given = (old / "model.engine").read_text().splitlines()
    assert model.startswith("--onnx=/") and model.endswith("/onnx/net.onnx")
    assert given == [
        *("--skipInference", "--builderOptimizationLevel=3", "--minShapes='in:0':1,x:1x64"),
        *("--optShapes='in:0':1,x:8x64", "--maxShapes='in:0':1,x:8x64", "--fp16"),
    ]
    backwards = {"min_shapes": "x:9x64", "max_shapes": "x:8x64"}
    assert "min <= opt <= max" in failure(fs, "tensorrt", small_onnx, **backwards)

    write(trtexec, TRTEXEC.replace("VERSION", "110400"))
    assert add(fs, "tensorrt", small_onnx, **options) != old
    assert "11 and newer have no --fp16" in failure(fs, "tensorrt", small_onnx, **options)
    assert files(build(fs, "tensorrt", small_onnx)) == {"model.engine"}


def install(prefix, name, version):
    (site,) = prefix.glob("lib/python*/site-packages")
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


def test_trtllm_converts_and_then_builds_in_another_environment(hub, gpu_mount, public_tmp):
    prefix, examples = public_tmp / "venv", public_tmp / "examples"
    venv.create(prefix, symlinks=True)
    script = examples / "models/core/llama/convert_checkpoint.py"
    write(script, CONVERT_CHECKPOINT)
    write(prefix / "bin/trtllm-build", f"#!{prefix}/bin/python{TRTLLM_BUILD}")
    for repo, kind in (("acme/llm", "mistral"), ("acme/odd", "../../odd")):
        config = json.dumps({"model_type": kind}).encode()
        hub.commit(repo, {"config.json": config, "model.safetensors": b"w", "code.py": b""})
    fs = gpu_mount(f'[recipes.trtllm]\npython = "{prefix}/bin/python"\ntools = "{examples}"')

    assert "tensorrt_llm is not installed" in failure(fs, "trtllm", "acme/llm")
    for name in ("tensorrt_llm", "tensorrt", "torch", "transformers"):
        install(prefix, name, "1.3.0rc1")
    assert "tensorrt_llm 1.3.0rc1 builds no engines" in failure(fs, "trtllm", "acme/llm")

    install(prefix, "tensorrt_llm", "1.2.1")
    options = {"dtype": "float16", "tp_size": 2, "max_seq_len": 4096}
    engine = build(fs, "trtllm", "acme/llm", **options, workers=2)
    assert files(engine) == {"config.json", "rank0.engine", "rank1.engine"}
    assert json.loads((engine / "config.json").read_text()) == {
        "dtype": "float16",
        "inputs": ["config.json", "model.safetensors"],
        "gemm_plugin": "auto",
        "max_seq_len": 4096,
        "workers": 2,
    }
    assert add(fs, "trtllm", "acme/llm", **options) == engine
    assert "rank2.engine was not written" in failure(fs, "trtllm", "acme/llm", pp_size=3)
    assert "there are ones for llama, mistral" in failure(fs, "trtllm", "acme/odd")
    write(script, f"{CONVERT_CHECKPOINT}# edited")
    assert add(fs, "trtllm", "acme/llm", **options) != engine


def test_a_missing_extra_is_named(mount, small_onnx, public_tmp):
    venv.create(prefix := public_tmp / "venv", symlinks=True)
    fs = mount(config=f'[recipes.onnxruntime]\npython = "{prefix}/bin/python"')
    said = failure(fs, "onnxruntime", small_onnx)
    assert f"onnxruntime is not installed for {prefix}" in said and "[onnxruntime] extra" in said
