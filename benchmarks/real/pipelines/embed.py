"""A text, through a tokenizer, MiniLM and mean pooling, to a vector."""

from __future__ import annotations

import random
import shutil
from pathlib import Path

import numpy as np

from real import cache
from real.pipelines import text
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

_SOURCE = "Xenova/all-MiniLM-L6-v2"
_STATES = Tensor("last_hidden_state", "FP32", (-1, 384))


def _download(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in "onnx/model.onnx", "tokenizer.json":
        shutil.copyfile(hf_hub_download(_SOURCE, name), folder / Path(name).name)


def _requests() -> list[Tensors]:
    """Mostly single sentences, and some paragraphs."""
    sentences, lengths = text.sentences(), [1] * 48 + [2] * 10 + [3] * 4 + [5] * 2
    choose = random.Random(0)
    choose.shuffle(lengths)
    starts = choose.sample(range(len(sentences) - max(lengths)), len(lengths))
    return [
        {"TEXT": text.row(" ".join(sentences[start : start + length]))}
        for start, length in zip(starts, lengths, strict=True)
    ]


def _load_tokenizer(files: Path, threads: int) -> Function:
    tokenizer = text.load_tokenizer(files)
    return lambda texts: text.padded([tokenizer.encode(one.decode()) for one in texts.flat])


def _pool(states: Array, mask: Array) -> list[Array]:
    total = (mask.astype(np.float32)[:, np.newaxis] @ states)[:, 0]
    return [total / np.sqrt((total * total).sum(axis=1, keepdims=True))]


EMBED = Pipeline(
    "embed",
    [
        Step("tokenize", [Tensor("TEXT", "BYTES", (1,))], text.TOKENS, _load_tokenizer, 32),
        onnx_step("minilm", text.TOKENS, _STATES, 32),
        python_step(
            "pool", [_STATES, text.TOKENS[1]], [Tensor("EMBEDDING", "FP32", (384,))], _pool, 32
        ),
    ],
    lambda: cache.built("embed", _SOURCE, _download),
    _requests,
    in_flight=8,
    batch=4,
    p99_target_s=0.1,
)
