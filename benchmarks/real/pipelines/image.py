"""A JPEG, decoded and resized, through ResNet-18, to its five likeliest labels."""

from __future__ import annotations

import io
import json
import random
import runpy
from pathlib import Path

import numpy as np

from real import cache
from real.pipelines.base import (
    Array,
    Function,
    Pipeline,
    Step,
    Tensor,
    Tensors,
    onnx_step,
    python_step,
)

_WEIGHTS = "timm/resnet18.a1_in1k"
_CLASS_NAMES = "microsoft/resnet-50"  # its config.json names ImageNet's classes
_NETWORK = Path(__file__).resolve().parents[3] / "examples/image-classification/resnet.py"
_SIZE = 224
_TOP = 5
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_PIXELS = Tensor("pixels", "FP32", (3, _SIZE, _SIZE))
_LOGITS = Tensor("logits", "FP32", (1000,))


def _export(folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = runpy.run_path(str(_NETWORK))["ResNet18"]().eval()
    model.load_state_dict(load_file(hf_hub_download(_WEIGHTS, "model.safetensors")))
    torch.onnx.export(
        model,
        (torch.zeros(2, *_PIXELS.dims),),
        folder / "model.onnx",
        input_names=[_PIXELS.name],
        output_names=[_LOGITS.name],
        dynamic_axes={one.name: {0: "rows"} for one in (_PIXELS, _LOGITS)},
        dynamo=False,
    )
    names = json.loads(Path(hf_hub_download(_CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    (folder / "labels.json").write_text(json.dumps([names[str(i)] for i in range(len(names))]))


def _requests() -> list[Tensors]:
    """Crops of the photographs that come with scikit-learn and Matplotlib, 320 to 1,024 wide."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    paths = [*load_sample_images().filenames, get_sample_data("grace_hopper.jpg", asfileobj=False)]
    choose, requests = random.Random(0), []
    for i in range(16):
        with Image.open(paths[i % len(paths)]) as photo:
            left, right = (choose.uniform(0, 0.25) * photo.width for _ in range(2))
            top, bottom = (choose.uniform(0, 0.25) * photo.height for _ in range(2))
            crop = photo.crop((left, top, photo.width - right, photo.height - bottom))
        width, file = choose.randint(320, 1024), io.BytesIO()
        resized = crop.resize((width, width * crop.height // crop.width))
        resized.save(file, "JPEG", quality=choose.randint(75, 92))
        requests.append({"IMAGE": np.array([[file.getvalue()]], object)})
    return requests


def _decode(files: Array) -> list[Array]:
    from PIL import Image

    pixels = np.empty((len(files), *_PIXELS.dims), np.float32)
    for i, data in enumerate(files.flat):
        image = Image.open(io.BytesIO(data)).convert("RGB")
        side = min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
        square = np.asarray(image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR, box))
        pixels[i] = ((square / np.float32(255) - _MEAN) / _DEVIATION).transpose(2, 0, 1)
    return [pixels]


def _load_labels(files: Path, threads: int) -> Function:
    labels = np.array(json.loads((files / "labels.json").read_text()), object)

    def label(logits: Array) -> list[Array]:
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, :_TOP]
        return [labels[best], np.take_along_axis(odds, best, 1) / odds.sum(axis=1, keepdims=True)]

    return label


_OUTPUTS = [Tensor("LABELS", "BYTES", (_TOP,)), Tensor("SCORES", "FP32", (_TOP,))]
IMAGE = Pipeline(
    "image",
    [
        python_step("decode", [Tensor("IMAGE", "BYTES", (1,))], [_PIXELS], _decode, 16),
        onnx_step("resnet", [_PIXELS], _LOGITS, 16),
        Step("label", [_LOGITS], _OUTPUTS, _load_labels, 16),
    ],
    lambda: cache.built("image", _WEIGHTS, _export),
    _requests,
    is_binary=True,
    in_flight=8,
    batch=4,
    p99_target_s=0.2,
)
