"""Reads TensorRT's options from a model's configuration, and finds the plan or the ONNX file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.arrays import Shapes
from pyruntime.backends.common.parameters import read_bool, string_parameters
from pyruntime.backends.common.ragged import model_inputs
from pyruntime.backends.common.sequences import with_sequence_tensors

BOUNDS = ("min_shapes", "opt_shapes", "max_shapes")

_PLAN_FILE, _ONNX_FILE = "model.plan", "model.onnx"
_SHAPE = re.compile(r"\s*(.+):\s*(\d+(?:x\d+)*)\s*", re.ASCII)


@dataclass(frozen=True)
class BuildOptions:
    """How to build a plan from an ONNX file."""

    profiles: list[tuple[Shapes, ...]]  # for each profile, the shapes given for each of BOUNDS
    configured: Shapes  # the configuration's input shapes, with -1 for a variable axis
    max_rows: int  # the largest batch, or 0 if the first axis is not the batch's
    precision: str
    workspace_bytes: int  # 0 is TensorRT's choice


class TensorRTSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = string_parameters(config)
        inputs = model_inputs(with_sequence_tensors(config))
        default_rows = 0 if config["input"] else instance.default_max_batch_size
        self.folder = instance.version_folder
        self.filename = config["default_model_filename"] or _PLAN_FILE
        self.filenames_by_capability = config["cc_model_filenames"]
        self.plugins = config.get("model_operations", {}).get("op_library_filename", [])
        self.allows_host_code = read_bool(given, "version_compatible", default=False)
        self.build_options = BuildOptions(
            profiles=_profiles(given),
            configured={tensor["name"]: tuple(tensor["shape"]) for tensor in inputs},
            max_rows=config["max_batch_size"] or default_rows,
            precision=given.get("precision_mode", "TF32").upper(),
            workspace_bytes=int(given.get("max_workspace_size_bytes", 0)),
        )

    def path(self, capability: str) -> Path:
        """The plan or ONNX file to use on a GPU of this compute capability, such as "9.0"."""
        name = self.filenames_by_capability.get(capability, self.filename)
        for one in (name, _ONNX_FILE) if name == _PLAN_FILE else (name,):
            if (self.folder / one).is_file():
                return self.folder / one
        raise LoadError(
            f"found no {self.folder / name}; put the plan there, or a {_ONNX_FILE} to build it "
            "from, or set default_model_filename"
        )


def _profiles(given: dict[str, str]) -> list[tuple[Shapes, ...]]:
    texts = {key: given[key].split(";") for key in BOUNDS if key in given}
    counts = {key: len(parts) for key, parts in texts.items()}
    if len(set(counts.values())) > 1:
        raise LoadError(f"the parameters must list equally many profiles, but they have {counts}")
    return [
        tuple(_shapes(key, texts[key][index]) if key in texts else {} for key in BOUNDS)
        for index in range(max(counts.values(), default=1))
    ]


def _shapes(key: str, text: str) -> Shapes:
    shapes = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := _SHAPE.fullmatch(part)):
            raise LoadError(
                f"parameter {key!r} has {part.strip()!r}; it must be like 'image:8x3x224x224', "
                "with ',' between inputs and ';' between profiles"
            )
        shapes[match[1].strip("'")] = tuple(map(int, match[2].split("x")))  # trtexec's quotes
    return shapes
