"""Which GPU a builder would use. NVML tells without starting CUDA in the daemon."""

import importlib
import os
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from modelfs.errors import ModelfsError

_CHOOSE = "set CUDA_VISIBLE_DEVICES for the daemon to the UUID of one (see nvidia-smi -L)"


class _Gpu(NamedTuple):
    uuids: list[str]  # its own, then those of its MIG instances
    identity: tuple[str, str]


def identity() -> tuple[str, str]:
    """The model and compute capability, such as ("NVIDIA H100 80GB HBM3", "9.0")."""
    gpus = _installed()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (visible := gpus if setting is None else _visible(gpus, setting)):
        if gpus:
            raise ModelfsError(f"CUDA_VISIBLE_DEVICES={setting!r} leaves no GPU visible", _CHOOSE)
        raise ModelfsError("this recipe needs an NVIDIA GPU, and this host has none")
    if len(kinds := {gpu.identity for gpu in visible}) > 1:
        models = ", ".join(sorted(model for model, _ in kinds))
        raise ModelfsError(f"a builder could get GPUs of different models ({models})", _CHOOSE)
    return visible[0].identity


def _visible(gpus: list[_Gpu], setting: str) -> list[_Gpu]:
    """As in CUDA, the list ends at the first word that names no GPU."""
    named = takewhile(bool, (_named(gpus, word.strip()) for word in setting.split(",")))
    return [gpu for candidates in named for gpu in candidates]


def _named(gpus: list[_Gpu], word: str) -> list[_Gpu]:
    """The GPUs that the word may mean. By default, CUDA numbers them in an order of its own."""
    if word.isdecimal():
        at_index = gpus[int(word) : int(word) + 1]
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return at_index if by_bus or not at_index else gpus
    prefix = word.removeprefix("MIG-").partition("/")[0] if word.startswith("MIG-GPU-") else word
    found = [gpu for gpu in gpus if any(uuid.startswith(prefix) for uuid in gpu.uuids)]
    return found if len(found) == 1 and prefix.startswith(("GPU-", "MIG-")) else []


def _installed() -> list[_Gpu]:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise ModelfsError(
            "this recipe depends on the GPU, and nvidia-ml-py is not installed",
            "pip install nvidia-ml-py in the daemon's environment",
        ) from None
    try:
        nvml.nvmlInit()
        try:
            return [_describe(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        raise ModelfsError(
            f"this recipe needs an NVIDIA GPU, and none can be found ({error})",
            "check that nvidia-smi works for the daemon's user",
        ) from None


def _describe(nvml: Any, index: int) -> _Gpu:
    device = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(device)
    uuids = [nvml.nvmlDeviceGetUUID(each) for each in (device, *_instances(nvml, device))]
    return _Gpu(uuids, (nvml.nvmlDeviceGetName(device), f"{major}.{minor}"))


def _instances(nvml: Any, device: object) -> list[object]:
    instances = []
    with suppress(nvml.NVMLError):  # no MIG
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
            with suppress(nvml.NVMLError):  # an empty slot
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
    return instances
