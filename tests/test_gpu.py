"""The GPU's identity, with a fake in place of the calls that need a driver."""

import sys
from typing import NamedTuple

import pynvml
import pytest

from modelfs.engines import gpu
from modelfs.errors import ModelfsError


class Card(NamedTuple):
    uuid: str
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    slots: tuple = ()


L4 = Card("GPU-aa11", "NVIDIA L4", (8, 9))
SECOND_L4 = L4._replace(uuid="GPU-aa22")
H100 = Card("GPU-bb11", "NVIDIA H100", (9, 0), (None, Card("MIG-cc11")))


def supported(value):
    if not value:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


@pytest.fixture
def host(monkeypatch):
    def install(*cards, visible=None, order="FASTEST_FIRST"):
        fakes = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": cards.__getitem__,
            "nvmlDeviceGetName": lambda card: card.name,
            "nvmlDeviceGetUUID": lambda card: card.uuid,
            "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(supported(card.slots)),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: supported(card.slots[slot]),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(pynvml, name, fake)
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install


@pytest.mark.parametrize("visible", [None, "1", "1, 0", "0,7"])
def test_like_gpus_have_one_identity(host, visible):
    host(L4, SECOND_L4, visible=visible)
    assert gpu.identity() == ("NVIDIA L4", "8.9")


@pytest.mark.parametrize("visible", ["2", "2,-1,0", "GPU-b", "MIG-cc11", "MIG-GPU-bb11/1/0"])
def test_only_visible_gpus_count(host, visible):
    host(L4, SECOND_L4, H100, visible=visible, order="PCI_BUS_ID")
    assert gpu.identity() == ("NVIDIA H100", "9.0")


@pytest.mark.parametrize("visible", [None, "GPU-aa11,GPU-bb11", "0"])
def test_a_choice_among_different_models_is_refused(host, visible):
    host(L4, H100, visible=visible)
    with pytest.raises(ModelfsError, match=r"different models \(NVIDIA H100, NVIDIA L4\).*UUID"):
        gpu.identity()


@pytest.mark.parametrize("visible", ["", "-1", "2", "GPU-aa", "none"])
def test_no_visible_gpu_names_the_setting(host, visible):
    host(L4, SECOND_L4, visible=visible)
    with pytest.raises(ModelfsError, match="leaves no GPU visible"):
        gpu.identity()


def test_no_gpu_no_driver_and_no_library_each_have_words(host, monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    host()
    with pytest.raises(ModelfsError, match="this host has none"):
        gpu.identity()
    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    with pytest.raises(ModelfsError, match=r"Library Not Found.*nvidia-smi"):
        gpu.identity()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ModelfsError, match="pip install nvidia-ml-py"):
        gpu.identity()
