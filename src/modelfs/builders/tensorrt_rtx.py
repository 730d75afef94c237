"""A TensorRT-RTX engine from an ONNX file. It needs no GPU."""

import sys
from pathlib import Path
from typing import Any

from . import shapes
from .common import Options, from_extra, onnx_file

_USUAL_LENGTH = 128


def versions(_: Options) -> list[str]:
    parts = (
        [f"tensorrt-rtx-cu{cuda}-{part}" for cuda in (13, 12)] for part in ("bindings", "libs")
    )
    return from_extra("tensorrt-rtx", *parts)


def build(options: Options) -> None:
    import tensorrt_rtx_bindings as trt

    source = onnx_file(options)
    logger = trt.Logger(trt.Logger.INFO)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        problem = parser.get_error(0).desc() if parser.num_errors else "it is not an ONNX model"
        sys.exit(f"cannot read {source.name}: {problem}")

    config = builder.create_builder_config()
    config.builder_optimization_level = int(options["level"])
    _target(config, trt.ComputeCapability.__members__, options["capabilities"])
    if ranges := _ranges(network, options):
        profile = builder.create_optimization_profile()
        for name, bounds in ranges.items():
            print(f"{name}: min, opt, max = {', '.join(map(shapes.spell, bounds))}", flush=True)
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        sys.exit("TensorRT-RTX built no engine; its reasons are above")
    Path(options["out"], "model.engine").write_bytes(engine)


def _target(config: Any, members: dict[str, Any], capabilities: str) -> None:
    known = {name[2:]: member for name, member in members.items() if name.startswith("SM")}
    if wanted := [capability for capability in capabilities.split(",") if capability]:
        config.num_compute_capabilities = len(wanted)
    for index, capability in enumerate(wanted):
        if capability not in known or not config.set_compute_capability(known[capability], index):
            sys.exit(f"TensorRT-RTX cannot build for {capability}; it knows {', '.join(known)}")


def _ranges(network: Any, options: Options) -> dict[str, list[shapes.Shape]]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    declared = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    given = shapes.ranges(options)
    if unknown := given.keys() - declared.keys():
        sys.exit(f"the model has no input {min(unknown)}; it has {', '.join(declared)}")
    dynamic = {name: shape for name, shape in declared.items() if -1 in shape}
    return {name: _default_range(shape, options) for name, shape in dynamic.items()} | given


def _default_range(declared: shapes.Shape, options: Options) -> list[shapes.Shape]:
    """The first axis is taken for the batch, and any other for a length."""
    longest = int(options["max_length"])
    batch, length = (1, 1, int(options["max_batch"])), (1, min(_USUAL_LENGTH, longest), longest)
    axes = [
        (size,) * 3 if size >= 0 else length if axis else batch
        for axis, size in enumerate(declared)
    ]
    return list(zip(*axes, strict=True))
