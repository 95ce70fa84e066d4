"""A query and 16 passages, through the MS MARCO cross-encoder, to a score for each passage."""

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

_SOURCE = "cross-encoder/ms-marco-MiniLM-L6-v2"
_PASSAGES = 16
_LOGITS = Tensor("logits", "FP32", (1,))
_QUERIES = {  # each with the word by which a search would find its passages
    "how are exceptions handled": "exception",
    "what is a class": "class",
    "when are default arguments evaluated": "argument",
    "how do I look up an attribute": "attribute",
    "which sequences are mutable": "sequence",
    "scope of a name": "name",
    "in what order is an expression evaluated": "expression",
    "how to format a string": "string",
}


def _export(folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForSequenceClassification

    shutil.copyfile(hf_hub_download(_SOURCE, "tokenizer.json"), folder / "tokenizer.json")
    model = AutoModelForSequenceClassification.from_pretrained(_SOURCE, attn_implementation="eager")
    tokenizer, names = text.load_tokenizer(folder), [one.name for one in text.TOKENS]
    example = text.padded([tokenizer.encode("a query", one) for one in ("short", "a longer one")])
    torch.onnx.export(
        model.eval(),
        (),
        folder / "model.onnx",
        kwargs=dict(zip(names, map(torch.from_numpy, example), strict=True)),
        input_names=names,
        output_names=[_LOGITS.name],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names} | {"logits": {0: "rows"}},
        dynamo=False,
    )


def _requests() -> list[Tensors]:
    sentences, choose = text.sentences(), random.Random(0)
    return [
        {
            "QUERY": text.row(query),
            "PASSAGES": text.row(*choose.sample([s for s in sentences if word in s], _PASSAGES)),
        }
        for query, word in _QUERIES.items()
    ]


def _load_tokenizer(files: Path, threads: int) -> Function:
    tokenizer = text.load_tokenizer(files)

    def tokenize(queries: Array, passages: Array) -> list[Array]:
        pairs = zip(queries.repeat(_PASSAGES), passages.flat, strict=True)
        return text.padded([tokenizer.encode(a.decode(), b.decode()) for a, b in pairs])

    return tokenize


def _score(logits: Array) -> list[Array]:
    return [1 / (1 + np.exp(-logits.reshape(-1, _PASSAGES)))]


_INPUTS = [Tensor("QUERY", "BYTES", (1,)), Tensor("PASSAGES", "BYTES", (_PASSAGES,))]
RERANK = Pipeline(
    "rerank",
    [
        Step("tokenize", _INPUTS, text.TOKENS, _load_tokenizer, 0),
        onnx_step("cross_encoder", text.TOKENS, _LOGITS, 64),
        python_step("score", [_LOGITS], [Tensor("SCORES", "FP32", (_PASSAGES,))], _score, 0),
    ],
    lambda: cache.built("rerank", _SOURCE, _export),
    _requests,
    in_flight=4,
    batch=2,
    p99_target_s=0.5,
)
