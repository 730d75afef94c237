"""An ONNX graph, optimised ahead of time for ONNX Runtime's CPU provider."""

from pathlib import Path

from .common import Options, from_extra, onnx_file

_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED"}


def versions(_: Options) -> list[str]:
    return from_extra("onnxruntime", ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"))


def build(options: Options) -> None:
    import onnxruntime

    source, target = onnx_file(options), Path(options["out"], f"model.{options['format']}")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_{_LEVELS[options['level']]}"
    )
    settings.optimized_model_filepath = str(target)
    # Packed weights are laid out for this CPU, and are of no use to a session that never runs.
    settings.add_session_config_entry("session.disable_prepacking", "1")
    if options["format"] == "onnx" and _has_external_data(Path(options["model"])):
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{target.name}_data"
        )
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_min_size_in_bytes", "1024"
        )
    onnxruntime.InferenceSession(str(source), settings, providers=["CPUExecutionProvider"])
    print(f"optimised {source.name} at level {options['level']}")


def _has_external_data(model: Path) -> bool:
    return any(
        path.is_file() and path.suffix not in (".onnx", ".json") for path in model.rglob("*")
    )
