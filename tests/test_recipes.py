"""Recipes: their tables, their options, and the files that they take."""

import os
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelfs.errors import BadInput
from modelfs.recipes import from_tables, stages

MINE = """
[mine]
command = ["build", "{model}", "{out}", "--note={note}", "{batch}", "{fast}", "{{note}} {}"]
version = ["build", "--version"]
options = { batch = 8, note = "", fast = false, scale = 1.0 }
"""
CHAIN = f"""{MINE}
[next]
command = ["next"]
version = ["next"]
input = "mine"
options = {{ batch = 1, bits = 8 }}
choices = {{ bits = [4, 8] }}
"""
BARE = '[mine]\nversion = ["v"]\n'


def recipes(text=""):
    return from_tables(tomllib.loads(text))


def options(text, name, **given):
    return [stage.options for stage in stages(recipes(text), name, given)]


@given(st.text(st.sampled_from("{}ab $'\"\\\n;") | st.characters(min_codepoint=1, codec="utf-8")))
def test_a_value_stays_one_argument_of_plain_text(text):
    note = f"{{out}}{text}"
    (stage,) = stages(recipes(MINE), "mine", {"note": note})
    argv = stage.recipe.argv("/{out}", "/o", stage.options)
    assert argv == ["build", "/{out}", "/o", f"--note={note}", "8", "false", "{note} {}"]


def test_equal_values_have_one_spelling():
    (found,) = options(MINE, "mine", batch="+016", fast="Yes", scale="-0")
    assert repr(found) == "{'batch': 16, 'fast': True, 'note': '', 'scale': 0.0}"
    written = {"file": "./onnx//m.onnx", "max_shapes": "b:01x2, a:3", "capabilities": "12.0,sm_86"}
    (found,) = options("", "tensorrt-rtx", **written)
    assert [found[key] for key in written] == ["onnx/m.onnx", "a:3,b:1x2", "86,120"]


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        ({}, [8, 1]),
        ({"batch": "2"}, [2, 2]),
        ({"mine.batch": "3"}, [3, 1]),
        ({"next.batch": "3", "batch": "2"}, [2, 3]),
    ],
)
def test_an_option_goes_to_each_stage_or_to_the_one_named(given, batches):
    assert [found["batch"] for found in options(CHAIN, "next", **given)] == batches


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("nine", {}, "no recipe 'nine'; the recipes are safetensors, .*mine"),
        ("mine", {"bach": "1"}, "no option 'bach'.* batch=8, note=, fast=false"),
        ("mine", {"batch": "1.5"}, "batch: '1.5' is not a whole number.* batch=8"),
        ("mine", {"scale": "nan"}, "not a number"),
        ("mine", {"fast": ""}, "neither true nor false"),
        ("mine", {"note": "a\0"}, "not plain text"),
        ("mine", {"note": "a" * 5000}, "over 4096 characters"),
        ("next", {"mine.bits": "4"}, r"no option 'mine.bits'.* next\.bits=8"),
        ("next", {"bits": "5"}, "not one of 4, 8"),
        ("safetensors", {"python": "/bin/sh"}, "it has none"),
        ("tensorrt", {"tools": "/bin"}, "no option 'tools'"),
        ("tensorrt", {"min_shapes": "x:1 --plugins=x"}, "not one input's shape"),
        ("onnxruntime", {"level": "all"}, "not one of extended, basic, none"),
        ("onnxruntime", {"file": "../m.onnx"}, "leads outside the model"),
        ("onnxruntime", {"data": "/etc/*"}, "leads outside the model"),
        ("trtllm", {"tp_size": "0"}, "out of range"),
    ],
)
def test_wrong_requests_list_the_right_ones(name, given, words):
    with pytest.raises(BadInput, match=words):
        options(CHAIN, name, **given)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("mine = 3", "mine: expected a table"),
        ('["a/b"]', "a/b: 'a/b' is not a name"),
        (BARE, "mine: command is missing"),
        ('[mine]\ncommand = ["b"]', "mine: version is missing"),
        (f'{BARE}command = "build {{out}}"', "mine: command: expected a list"),
        (f'{BARE}command = ["b", "{{bach}}"]', "mine: command: {bach} is not a placeholder"),
        (f'{BARE}command = ["{{p}}"]\noptions.p = "x"', "mine: command: .* choose the program"),
        (f'{BARE}command = ["{{model}}/build"]', "mine: command: .* choose the program"),
        (f'{BARE}options.out = "x"', "mine: options: {out} is a folder"),
        (f"{BARE}options.sizes = [1]", "mine: options: sizes: expected text"),
        (f"{MINE}timout = 5", "mine: timout: no such key; did you mean timeout?"),
        (f'{MINE}timeout = "soon"', "mine: timeout: 'soon' is not a duration"),
        (f'{MINE}ignore = ["threads"]', "mine: ignore: there is no option 'threads'"),
        (f"{MINE}choices.batch = [1, 2]", "mine: options: batch: '8' is not one of 1, 2"),
        (f"{MINE}choices.batch = []", "mine: choices: batch: the list is empty"),
        (f'{MINE}env."A=B" = "c"', "mine: env: 'A=B' is not a variable's name"),
        (f'{MINE}reads = ["venv"]', "mine: reads: 'venv' is not an absolute path"),
        (f'{MINE}input = "safetensor"', "mine: input: .* did you mean safetensors?"),
        (CHAIN.replace("[mine]", '[mine]\ninput = "next"'), "mine: input: .* mine <- next <- mine"),
        ('[onnxruntime]\ncommand = ["x"]', "onnxruntime: command: onnxruntime is built in"),
        ('[onnxruntime]\noptions.level = "all"', "onnxruntime: options: level: 'all' is not one"),
        ('[trtllm]\npython = "python3"', "trtllm: python: 'python3' is not an absolute path"),
        ('[mine]\nlike = "gguf"', "mine: like: 'gguf' is not one of safetensors"),
    ],
)
def test_mistakes_are_named_with_their_place(text, words):
    with pytest.raises(BadInput, match=rf"^recipes\.{words}"):
        recipes(text)


@pytest.mark.parametrize(
    ("text", "same"),
    [
        (f'{MINE}timeout = "1m"\nreads = ["/opt"]', True),
        (MINE.replace("--note", "--remark"), False),
        (f'{MINE}env.MODE = "fast"', False),
        (f'{MINE}outputs = ["*.plan"]', False),
    ],
)
def test_the_identity_follows_what_shapes_the_output(text, same):
    assert (recipes(text)["mine"].identity == recipes(MINE)["mine"].identity) == same


def test_a_built_in_is_the_same_recipe_wherever_it_is_installed():
    here = recipes()
    there = recipes('[trtllm]\npython = "/{x}/bin/python"\ntools = "/x"\noptions.max_seq_len = 99')
    for name in ("trtllm", "trtllm-checkpoint"):
        assert there[name].identity == here[name].identity and "/" not in here[name].identity
        assert there[name].argv("m", "o", {})[0] == there[name].version[0] == "/{x}/bin/python"
    assert there["trtllm"].options["max_seq_len"] == 99
    assert {sys.prefix, os.path.realpath(sys.base_prefix)} <= {*here["trtllm"].reads}


def test_a_recipe_like_a_built_in_can_follow_another():
    text = f'{MINE}[fast]\nlike = "onnxruntime"\ninput = "mine"\noptions.format = "ort"'
    first, last = stages(recipes(text), "fast", {})
    assert (first.recipe.name, last.recipe.name, last.options["format"]) == ("mine", "fast", "ort")
    assert last.recipe.command == recipes()["onnxruntime"].command


TORCH = "README.md code.py config.json model.safetensors pytorch_model.bin onnx/model.onnx"
EXPORTS = "a.onnx a.onnx_data a.onnx_data_1 a_q4.onnx a_q4.onnx.data w0 w1"


def inputs(text, name, files, **given):
    (stage,) = stages(recipes(text), name, given)
    return " ".join(stage.recipe.inputs(dict.fromkeys(files.split(), 10**8), stage.options))


@pytest.mark.parametrize(
    ("text", "name", "files", "given", "taken"),
    [
        (MINE, "mine", TORCH, {}, "code.py config.json model.safetensors"),
        (f'{MINE}exclude = ["*.py"]', "mine", TORCH, {}, "config.json model.safetensors"),
        (f'{MINE}include = ["onnx", "*.gguf"]', "mine", TORCH, {}, "onnx/model.onnx"),
        ("", "ctranslate2", TORCH, {}, "config.json model.safetensors"),
        ("", "onnxruntime", f"{TORCH} {EXPORTS}", {}, "onnx/model.onnx"),
        ("", "tensorrt", EXPORTS, {"file": "a.onnx"}, "a.onnx a.onnx_data a.onnx_data_1"),
        ("", "tensorrt", EXPORTS, {"file": "a_q4.onnx"}, "a_q4.onnx a_q4.onnx.data"),
        ("", "tensorrt", "m.onnx w0 w1 x", {"data": "w*"}, "m.onnx w0 w1"),
    ],
)
def test_a_builder_gets_only_its_files(text, name, files, given, taken):
    assert inputs(text, name, files, **given) == taken


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("safetensors", TORCH, "has safetensors already"),
        ("safetensors", EXPORTS, "no pytorch_model.bin"),
        ("onnxruntime", "config.json", "no .onnx file"),
        ("onnxruntime", EXPORTS, "2 ONNX files; choose with -o file=, from a.onnx, a_q4.onnx"),
        ("ctranslate2", "unet/config.json unet/model.safetensors", "needs a config.json"),
        ("mine", "m-Q4_0.gguf m-Q8_0.gguf", "several quantisations: Q4_0, Q8_0"),
    ],
)
def test_a_model_that_does_not_suit_is_told_why(name, files, words):
    with pytest.raises(BadInput, match=f"^recipe {name}: .*{words}"):
        inputs(MINE, name, files)
