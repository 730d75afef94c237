"""What users run. Each function takes a folder or a repo id, and gives the model's output.

These run in a client's process, in environments that each have only some of the libraries.
"""

import os

import numpy as np
from huggingface_hub import hf_hub_download

SENTENCE = "A cat sleeps on the sofa."


def file_of(source, name):
    return os.path.join(source, name) if os.path.isdir(source) else hf_hub_download(source, name)


def text(source):
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(source)(SENTENCE, return_tensors="pt")
    return AutoModel.from_pretrained(source)(**inputs).last_hidden_state.mean(1)[0].tolist()


def vision(source):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    image = Image.radial_gradient("L").convert("RGB")
    inputs = AutoImageProcessor.from_pretrained(source)(image, return_tensors="pt")
    return AutoModel.from_pretrained(source)(**inputs).pooler_output[0].tolist()


def speech(source):
    import torch
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    tone = np.sin(np.arange(16000) / 6)
    inputs = AutoProcessor.from_pretrained(source)(tone, sampling_rate=16000, return_tensors="pt")
    model = AutoModelForSpeechSeq2Seq.from_pretrained(source)
    start = torch.tensor([[model.config.decoder_start_token_id]])
    return model(**inputs, decoder_input_ids=start).logits[0, 0, :400].tolist()


def sentence_transformers(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(source).encode(SENTENCE).tolist()


def timm(source):
    import timm
    import torch

    scheme = "local-dir" if os.path.isdir(source) else "hf-hub"
    model = timm.create_model(f"{scheme}:{source}", pretrained=True).eval()
    return model(torch.linspace(0, 1, 3 * 64 * 64).reshape(1, 3, 64, 64))[0].tolist()


def safetensors(source):
    from safetensors.numpy import load_file

    tensors = load_file(file_of(source, "model.safetensors"))
    return [float(tensors[name].sum()) for name in sorted(tensors)]


def onnxruntime(source):
    from onnxruntime import InferenceSession

    session = InferenceSession(file_of(source, "onnx/model.onnx"))
    ids = np.array([[101, 1037, 4937, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return session.run(None, inputs)[0][0, 0].tolist()


def remote_code(*sources):
    """All are loaded before any is run."""
    from transformers import AutoModel

    models = [AutoModel.from_pretrained(source, trust_remote_code=True) for source in sources]
    return [model() for model in models]
