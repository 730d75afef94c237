"""A transformers model in CTranslate2's format, with its tokenizer's files."""

import shutil
from pathlib import Path

from .common import Options, from_extra

_FOR_THE_TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.spm", "*.model", "preprocessor_config.json"),
)


def versions(_: Options) -> list[str]:
    return from_extra("ctranslate2", "ctranslate2", "numpy", "tokenizers", "torch", "transformers")


def build(options: Options) -> None:
    from ctranslate2.converters import TransformersConverter

    model, out = Path(options["model"]), Path(options["out"])
    quantization = None if options["quantization"] == "none" else options["quantization"]
    converted = out / "converted"  # the converter insists on making its folder
    converter = TransformersConverter(str(model), trust_remote_code=False)
    converter.convert(str(converted), quantization=quantization)
    for file in list(converted.iterdir()):
        file.rename(out / file.name)
    converted.rmdir()
    for pattern in _FOR_THE_TOKENIZER:
        for file in model.glob(pattern):
            if not (out / file.name).exists():
                shutil.copyfile(file, out / file.name)
    print(f"converted with quantization {options['quantization']}")
