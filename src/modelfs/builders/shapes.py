"""The range of input shapes that a TensorRT engine is built for."""

import sys

from .common import Options

Shape = tuple[int, ...]

BOUNDS = ("min", "opt", "max")


def ranges(options: Options) -> dict[str, list[Shape]]:
    """Each named input's three shapes. One that is left out is taken from its neighbour."""
    least, usual, most = (_parse(options[f"{bound}_shapes"]) for bound in BOUNDS)
    found = {}
    for name in sorted({*least, *usual, *most}):
        middle = usual.get(name) or most.get(name) or least[name]
        found[name] = [least.get(name, middle), middle, most.get(name, middle)]
        if len(set(map(len, found[name]))) > 1 or any(
            list(lengths) != sorted(lengths) for lengths in zip(*found[name], strict=True)
        ):
            sys.exit(f"the shapes of {name} must have one rank, with min <= opt <= max")
    return found


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _parse(text: str) -> dict[str, Shape]:
    parts = (part.rpartition(":") for part in text.split(",") if part)
    return {name: tuple(map(int, shape.split("x"))) for name, _, shape in parts}
