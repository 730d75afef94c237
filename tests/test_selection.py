"""File choice, on listings shaped like those of well-known repos."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfs.errors import NotFound
from modelfs.selection import choose, siblings

MB = 10**6

# A line is a path, a size in MB if it is large, and a leading "+" if the default set has it.
LISTINGS = {
    "every framework": """
        .gitattributes; +README.md; +config.json; +generation_config.json; +merges.txt
        +vocab.json; +tokenizer.json; +model.safetensors 350; pytorch_model.bin 350
        tf_model.h5 330; flax_model.msgpack 330; rust_model.ot 500; 64.tflite 325
        coreml_model.mlmodel 480; onnx/config.json; onnx/decoder_model.onnx 650
        coreml/text-generation/float32_model.mlpackage/Data/com.apple.CoreML/weights/weight.bin 480
        coreml/text-generation/float32_model.mlpackage/Manifest.json""",
    "shards and the original": """
        +config.json; +model.safetensors.index.json; +chat_template.jinja; +LICENSE
        +model-00001-of-00002.safetensors 5000; +model-00002-of-00002.safetensors 1200
        pytorch_model.bin.index.json; pytorch_model-00001-of-00002.bin 5000
        pytorch_model-00002-of-00002.bin 1200; original/consolidated.00.pth 6200
        original/params.json; original/tokenizer.model 2; metal/model.bin 6000""",
    "consolidated beside shards": """
        +config.json; +params.json; +tokenizer.model.v3; +tekken.json 40
        consolidated.safetensors 14000; +model.safetensors.index.json
        +model-00001-of-00002.safetensors 7000; +model-00002-of-00002.safetensors 7000""",
    "only consolidated": "+params.json; +consolidated.00.pth 9000; +consolidated.01.pth 9000",
    "numbers after the suffix": """
        +model.safetensors.index.json; +model.safetensors-00001-of-00002.safetensors 900
        +model.safetensors-00002-of-00002.safetensors 900; pytorch_model.bin 1800""",
    "only bin, with a stray index": """
        +config.json; model.safetensors.index.json; +pytorch_model.bin 400; tf_model.h5 400
        +modeling_custom.py; +configuration_custom.py; +qwen.tiktoken 3""",
    "a sharded variant": """
        +model.safetensors 3000; model.fp32-00001-of-00002.safetensors 5000
        model.fp32-00002-of-00002.safetensors 1200; model.safetensors.index.fp32.json
        pytorch_model.fp32-00001-of-00002.bin 5000; pytorch_model.bin.index.fp32.json""",
    "only a variant": "+config.json; +model.fp16.safetensors 100; pytorch_model.fp16.bin 100",
    "a training run": """
        +config.json; +model.safetensors 500; training_args.bin; optimizer.pt 1000; scheduler.pt
        rng_state_0.pth; trainer_state.json; all_results.json; runs/May01/events.out.tfevents.1
        checkpoint-500/model.safetensors 500; checkpoint-500/config.json; loss.png
        global_step9/mp_rank_00_model_states.pt 500""",
    "only checkpoints": """
        checkpoint-500/model.safetensors 500; checkpoint-500/config.json
        +checkpoint-1000/model.safetensors 500; +checkpoint-1000/config.json
        checkpoint-1000/optimizer.pt 1000""",
    "an adapter": """
        +adapter_config.json; +adapter_model.safetensors 30; adapter_model.bin 30
        training_args.bin; checkpoint-10/adapter_model.safetensors 30""",
    "an adapter beside its base": """
        +model.safetensors 50; +adapter_config.json; +adapter_model.bin 30""",
    "extra heads": """
        +pytorch_model.bin 2270; +colbert_linear.pt 2; +sparse_linear.pt; model.pt 2270
        +sentencepiece.bpe.model 5; imgs/table.jpg; onnx/model.onnx; onnx/model.onnx_data 2270""",
    "sentence-transformers": """
        +modules.json; +1_Pooling/config.json; +2_Dense/config.json
        +2_Dense/model.safetensors 2; 2_Dense/pytorch_model.bin 2; +model.safetensors 90
        pytorch_model.bin 90; onnx/model_O1.onnx 90; openvino/openvino_model.bin 90
        openvino/openvino_model.xml""",
    "diffusers": """
        +model_index.json; sd_xl_base_1.0.safetensors 6900; v1-5-pruned.ckpt 7000; 01.png 4
        +scheduler/scheduler_config.json; +tokenizer/merges.txt; +text_encoder/config.json
        +text_encoder/model.safetensors 490; text_encoder/model.fp16.safetensors 250
        text_encoder/model.onnx 490; text_encoder/openvino_model.bin 490
        text_encoder/openvino_model.xml; text_encoder/flax_model.msgpack 490; +unet/config.json
        +unet/diffusion_pytorch_model.safetensors 10000; unet/diffusion_pytorch_model.bin 10000
        unet/diffusion_pytorch_model.non_ema.safetensors 10000; unet/model.onnx_data 10000
        +vae/diffusion_pytorch_model.bin 330; vae/diffusion_pytorch_model.fp16.safetensors 160""",
    "open_clip twice over": """
        +model.safetensors 600; open_clip_model.safetensors 600; open_clip_pytorch_model.bin 600""",
    "only ONNX": """
        +config.json; +onnx/model.onnx; +onnx/model.onnx_data 325; onnx/model_fp16.onnx 160
        onnx/model_q4f16.onnx 150; onnx/model_quantized.onnx 90; +voices/af.bin 1""",
    "only OpenVINO": "+config.json; +openvino_model.xml; +openvino_model.bin 90",
    "one GGUF": "+README.md; +tiny-q4_0.gguf 600; +mmproj-f16.gguf 80; mmproj-f32.gguf 160",
    "GGUF beside safetensors": "+model.safetensors 900; m-Q4_0.gguf 300; m-Q8_0.gguf 500",
    "NeMo": "+README.md; +parakeet-tdt-0.6b-v2.nemo 2400; plots/wer.png",
    "a pth with voices": "+config.json; +kokoro-v1_0.pth 327; +voices/af.pt 1; samples/a.wav 1",
    "an unknown format": "+config.json; +weights.npz 900",
    "an archive beside weights": "+model.safetensors 90; data.tar.gz 900",
}

QUANTISED = {
    "README.md": 1,
    "Qwen3-8B-Q4_K_M.gguf": 5000 * MB,
    "Qwen3-8B-UD-IQ2_XXS.gguf": 2600 * MB,
    "Qwen3-8B.imatrix": 5 * MB,
    "imatrix_unsloth.gguf": 5 * MB,
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf": 9000 * MB,
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf": 7000 * MB,
    "mmproj-BF16.gguf": 100 * MB,
    "mmproj-F16.gguf": 100 * MB,
}


def parse(listing):
    sizes, needed = {}, []
    for entry in listing.strip().replace("\n", ";").split(";"):
        path, _, size = entry.strip().partition(" ")
        sizes[path.lstrip("+")] = int(size) * MB if size else 1000
        if path.startswith("+"):
            needed.append(path[1:])
    return sizes, sorted(needed)


@pytest.mark.parametrize("name", LISTINGS)
def test_the_default_is_what_a_loader_needs(name):
    sizes, needed = parse(LISTINGS[name])
    selection = choose(sizes)
    assert (selection.files, selection.quantisations) == (needed, [])


def test_several_quantisations_are_a_question():
    selection = choose(QUANTISED)
    assert selection.files == []
    assert [(q.name, q.size // MB) for q in selection.quantisations] == [
        ("UD-IQ2_XXS", 2700),
        ("Q4_K_M", 5100),
        ("BF16", 16100),
    ]
    for option in selection.quantisations:
        files = choose(QUANTISED, option.include).files
        assert "mmproj-F16.gguf" in files
        assert sum(QUANTISED[file] for file in files) == option.size


def test_quantisations_with_the_same_label_get_their_file_names():
    sizes = {"a-Q4_0.gguf": 1, "b-Q4_0.gguf": 2, "b-Q8_0.gguf": 3}
    assert [q.name for q in choose(sizes).quantisations] == ["a-Q4_0", "b-Q4_0", "Q8_0"]


def test_excluding_all_quantisations_but_one_settles_the_question():
    files = choose(QUANTISED, exclude=["BF16", "*IQ2*"]).files
    assert files == ["Qwen3-8B-Q4_K_M.gguf", "README.md", "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    ("include", "exclude", "files"),
    [
        (["*.bin"], [], ["pytorch_model.bin"]),
        (["onnx"], [], ["onnx/a/model.onnx", "onnx/config.json"]),
        (["./onnx/"], ["*.json"], ["onnx/a/model.onnx"]),
        (["notes[1].txt"], [], ["notes[1].txt"]),
        (["config.json", "c*"], [], ["config.json"]),
        ([], ["*.safetensors", "notes[1].txt"], ["config.json"]),
    ],
)
def test_patterns(include, exclude, files):
    sizes, _ = parse(
        "config.json; model.safetensors; pytorch_model.bin; notes[1].txt; onnx/config.json;"
        "onnx/a/model.onnx"
    )
    assert choose(sizes, include, exclude).files == files


def test_patterns_that_leave_nothing_are_errors():
    with pytest.raises(NotFound, match="Q9"):
        choose(QUANTISED, ["*Q4_K_M*", "*Q9*"])
    with pytest.raises(NotFound, match="--exclude"):
        choose(QUANTISED, ["*Q4_K_M*"], ["*"])


ALL_PATHS = sorted({path for text in LISTINGS.values() for path in parse(text)[0]} | {*QUANTISED})


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(ALL_PATHS) | st.text(min_size=1), st.integers(0, 10**11)))
def test_any_listing_gives_its_own_files_in_any_order(sizes):
    selection = choose(sizes)
    assert set(selection.files) <= set(sizes)
    assert len(set(selection.files)) == len(selection.files)
    assert choose(dict(reversed(sizes.items()))) == selection


@pytest.mark.parametrize(
    "shape",
    [
        "model-0000{}-of-00004.safetensors",
        "pytorch_model-0000{}-of-00004.bin",
        "model.fp16-0000{}-of-00004.safetensors",
        "model.safetensors-0000{}-of-00004.safetensors",
        "Q4_K_M/llama-Q4_K_M-0000{}-of-00004.gguf",
        "llama.Q8_0.gguf.part{}of4",
        "original/consolidated.0{}.pth",
    ],
)
def test_siblings_are_the_rest_of_one_set(shape):
    others = [
        "model-00001-of-00002.safetensors",
        "unet/model-00001-of-00004.safetensors",
        "model-00001-of-00004.fp16.safetensors",
        "Q4_K_M/llama-Q8_0-00001-of-00004.gguf",
        "consolidated.00.pth",
        "model.safetensors.index.json",
    ]
    paths = others + [shape.format(number) for number in (4, 3, 2, 1)]
    assert siblings(shape.format(3), paths) == [shape.format(number) for number in (4, 1, 2)]


@pytest.mark.parametrize("path", ["model.safetensors", "model-500.pt", "1-of-2/model.bin"])
def test_a_file_that_is_no_shard_never_looks_at_the_listing(path):
    paths = iter(["model-1000.pt", "2-of-2/model.bin"])
    assert siblings(path, paths) == []
    assert len(list(paths)) == 2
