"""Serves a TensorRT engine, whose tensors and profiles complete and check the configuration.

The modules that import TensorRT are imported late, so that a missing GPU is reported first.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common import signature
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.model_tensors import is_ragged, with_sequence_tensors
from pyruntime.backends.common.row_independence import asks_for_batching, batched_if_independent
from pyruntime.backends.common.signature import ModelSignature, TensorInfo

if TYPE_CHECKING:
    from pyruntime.backends.tensorrt.engine import Engine, Profile


class TensorRTBackend(BuiltinBackend):
    takes_device_inputs = True

    def __init__(self, instance: Instance) -> None:
        if instance.device is None:
            raise LoadError(
                "a TensorRT model runs only on a GPU, and this instance has none; "
                "it needs NVIDIA's driver, and an instance_group of KIND_GPU or KIND_AUTO"
            )
        require_extra(
            "TensorRT models", "tensorrt-cu13", "tensorrt", "cupy", note=" (-cu12 for CUDA 12)"
        )
        super().__init__(instance)
        self._device = instance.device
        self._engine: Engine | None = None
        self._settings: dict[str, object] = {}  # that the engine was opened with

    def complete_config(self, config: Config) -> Config:
        from pyruntime.backends.tensorrt.runner import TensorRTRunner

        engine = self._open(config)
        filled = _completed(config, engine)
        if asks_for_batching(config):
            return filled
        profiles = _profiles_of(self._instance.group(config), engine)
        widest = max(profiles, key=lambda profile: profile.max_rows)
        shapes = {name: sizes.opt_shape[1:] for name, sizes in widest.ranges.items()}
        no_graphs: Config = filled | {"optimization": {}}
        make_runner = functools.partial(TensorRTRunner, engine, profiles, no_graphs, self._device)
        return batched_if_independent(config, filled, lambda: make_runner().run, shapes)

    def load(self, config: Config) -> None:
        from pyruntime.backends.tensorrt.runner import TensorRTRunner

        engine = self._open(config)
        config = with_sequence_tensors(config)
        profiles = _profiles_of(self._instance.group(config), engine)
        _check(config, engine, profiles)
        runner = TensorRTRunner(engine, profiles, config, self._device)
        buffers = runner.graphs.input_buffers
        batches = BatchRunner(config, runner.run, device=self._device, input_buffers=buffers)
        self.execute = batches.execute

    def _open(self, config: Config) -> Engine:
        from pyruntime.backends.tensorrt.plans import TensorRTSettings, open_engine

        settings = TensorRTSettings(config, self._instance)
        if self._engine is None or vars(settings) != self._settings:
            self._engine = open_engine(settings, self._device, self._engine)
            self._settings = vars(settings)
        return self._engine


def _profiles_of(group: Config, engine: Engine) -> list[Profile]:
    """The profiles that an instance group names, or else all of them."""
    known = {str(profile.index): profile for profile in engine.profiles}
    for name in group["profile"]:
        if name not in known:
            raise LoadError(
                f"instance_group {group['name']!r} has profile {name!r}, "
                f"but the engine's profiles are {list(known)}"
            )
    return [known[name] for name in dict.fromkeys(group["profile"] or known)]


def _completed(config: Config, engine: Engine) -> Config:
    """Batch as far as the engine can, and fill in the tensors, or what each of them lacks."""
    _check_shape_tensors(config, engine)
    config = dict(config)
    declared = _with_batch_axis(engine.signature)
    if config["max_batch_size"] == 0 and _may_batch(config, engine, declared):
        groups = config["instance_group"]
        config["max_batch_size"] = min(_max_rows(_profiles_of(one, engine)) for one in groups)
    if config["max_batch_size"] == 0:
        declared = engine.signature
    config = signature.completed(config, declared, default_max_batch_size=0)
    for side in ("input", "output"):
        config[side] = [
            _filled(side, tensor, declared, config)
            | ({"is_shape_tensor": True} if tensor["name"] in engine.shape_tensors else {})
            for tensor in config[side]
        ]
    return config


def _check(config: Config, engine: Engine, profiles: list[Profile]) -> None:
    rows = config["max_batch_size"]
    _check_shape_tensors(config, engine)
    signature.check(config, _with_batch_axis(engine.signature) if rows else engine.signature)
    if rows > _max_rows(profiles) and not is_ragged(config):
        raise LoadError(
            f"max_batch_size is {rows}, but the engine takes at most {_max_rows(profiles)} rows: "
            + "; ".join(map(str, profiles))
        )


def _check_shape_tensors(config: Config, engine: Engine) -> None:
    for tensor in config["input"] + config["output"]:
        if tensor.get("is_shape_tensor") and tensor["name"] not in engine.shape_tensors:
            raise LoadError(f"{tensor['name']!r} has is_shape_tensor, but is not one in the engine")
    if engine.shape_tensors and config["max_batch_size"]:
        raise LoadError(
            f"{min(engine.shape_tensors)!r} is a shape tensor, which cannot be batched; "
            "set max_batch_size: 0, and put the batch's axis in dims"
        )


def _max_rows(profiles: list[Profile]) -> int:
    return max(profile.max_rows for profile in profiles)


def _with_batch_axis(declared: ModelSignature) -> ModelSignature:
    """An engine that was built for exactly one row can be served with max_batch_size: 1."""
    if any(info.shape[:1] != (1,) for info in declared.inputs.values()):
        return declared

    def opened(side: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        return {
            name: replace(info, shape=(None, *info.shape[1:])) if info.shape[:1] == (1,) else info
            for name, info in side.items()
        }

    return ModelSignature(opened(declared.inputs), {}, opened(declared.outputs))


def _may_batch(config: Config, engine: Engine, declared: ModelSignature) -> bool:
    """Whether every tensor has a variable first axis, and any configured dims omit it."""
    if engine.shape_tensors:
        return False
    for side in ("input", "output"):
        if not all(info.can_batch for info in declared.tensors(side).values()):
            return False
        for tensor in config[side]:
            rank = len(tensor.get("reshape", {}).get("shape", tensor["dims"]))
            info = declared.tensors(side).get(tensor["name"])
            if info and tensor["dims"] and rank == len(info.shape):
                return False
    return True


def _filled(side: str, tensor: Config, declared: ModelSignature, config: Config) -> Config:
    if tensor["dims"] and tensor["data_type"] != "TYPE_INVALID":
        return tensor
    info = signature.find(side, tensor["name"], declared)
    found = signature.describe(side, info, config["max_batch_size"] > 0)
    lacking = ["data_type"] if tensor["data_type"] == "TYPE_INVALID" else []
    lacking += [] if tensor["dims"] else ["dims", "reshape"]
    return tensor | {field: found[field] for field in lacking if field in found}
