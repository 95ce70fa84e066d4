"""The models of workloads.py, for MLServer.

It has no ensembles, so a chain is one model that evaluates its steps in turn. That is less work
than the other servers do: no tensor leaves the process between two steps.
"""

import json
from pathlib import Path

from workloads import BATCH_SIZE, ENSEMBLES, EXPRESSIONS

_MODEL = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Model(MLModel):
    async def predict(self, payload):
        x = NumpyCodec.decode_input(payload.inputs[0])
        {}
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("Y", x)])
"""


def write_repository(root: Path) -> Path:
    for name, steps in ({"first": ["first"]} | ENSEMBLES).items():
        _write_model(root, name, steps, {})
    _write_model(
        root, "batched", ["first"], {"max_batch_size": BATCH_SIZE, "max_batch_time": 0.001}
    )
    return root


def _write_model(root: Path, name: str, steps: list[str], settings: dict[str, float]) -> None:
    folder = root / name
    folder.mkdir(parents=True)
    source = _MODEL.format("; ".join(f"x = {EXPRESSIONS[step]}" for step in steps))
    (folder / f"{name}.py").write_text(source)
    identity = {"name": name, "implementation": f"{name}.Model"}
    (folder / "model-settings.json").write_text(json.dumps(identity | settings))
