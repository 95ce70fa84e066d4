"""What a rival is told to serve, and the plain bodies of its requests and replies."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from real.pipelines import PIPELINES
from real.pipelines.base import DTYPES, Pipeline, Runner, Tensors

BATCH_WAIT_MS = 2  # for more requests, where a rival must be given a time
_VARIABLE = "BENCH_DEPLOYMENT"


@dataclass(frozen=True)
class Deployment:
    files: dict[str, str]  # the folder of each pipeline to serve
    folder: str  # for temporary files
    port: int
    workers: int  # for each pipeline
    threads: int  # for each worker
    batches: bool

    @classmethod
    def current(cls) -> Deployment:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def batch(self, name: str) -> int:
        return PIPELINES[name].batch if self.batches else 1

    def load(self, name: str) -> Runner:
        runner = Runner(PIPELINES[name], Path(self.files[name]), self.threads)
        Path(self.folder, f"{name}.{os.getpid()}.loaded").touch()
        return runner

    def is_loaded(self) -> bool:
        """By every worker: some servers answer as soon as one is."""
        return len(list(Path(self.folder).glob("*.loaded"))) >= self.workers * len(self.files)


def from_lists(pipeline: Pipeline, lists: dict[str, list[Any]]) -> Tensors:
    tensors = {}
    for one in pipeline.inputs:
        values = lists[one.name]
        if one.datatype == "BYTES":
            values = [text.encode() for text in values]
        tensors[one.name] = np.array([values], DTYPES[one.datatype])
    return tensors


def from_body(pipeline: Pipeline, body: bytes) -> Tensors:
    if not pipeline.is_binary:
        import orjson

        return from_lists(pipeline, orjson.loads(body))
    (one,) = pipeline.inputs
    if one.datatype == "BYTES":
        return {one.name: np.array([[bytes(body)]], object)}  # NumPy would split a bytearray
    return {one.name: np.frombuffer(body, DTYPES[one.datatype])[np.newaxis]}


def to_body(answer: Tensors) -> bytes:
    import orjson

    rows = {name: t[0].tolist() if t.dtype == object else t[0] for name, t in answer.items()}
    body: bytes = orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)
    return body
