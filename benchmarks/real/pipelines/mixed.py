"""Small requests, and the large ones that other clients send to the same server meanwhile."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from real.pipelines.base import Array, Pipeline, Tensor, Tensors, python_step
from real.pipelines.tabular import TABULAR

SMALL = TABULAR
SMALL_RATE = 150  # requests a second
BULK_RATE = 5  # of each kind


def _requests(floats: int) -> list[Tensors]:
    return [{"X": np.random.default_rng(seed).random((1, floats), np.float32)} for seed in (0, 1)]


def _summarize(x: Array) -> list[Array]:
    return [np.stack([x.sum(axis=1), x[:, -1]], axis=1)]


def _bulk(name: str, floats: int, is_binary: bool) -> Pipeline:
    tensors = [Tensor("X", "FP32", (-1,))], [Tensor("SUMMARY", "FP32", (2,))]
    step = python_step("summarize", *tensors, _summarize, 0)
    return Pipeline(name, [step], Path, partial(_requests, floats), is_binary)


BULK = (_bulk("bulk_tensor", 2**21, is_binary=True), _bulk("bulk_json", 150_000, is_binary=False))
