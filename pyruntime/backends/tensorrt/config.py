"""Completes a configuration from a TensorRT engine's tensors and profiles, and checks it."""

from __future__ import annotations

from dataclasses import replace

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common import signature
from pyruntime.backends.common.ragged import is_ragged
from pyruntime.backends.common.signature import ModelSignature, TensorInfo
from pyruntime.backends.tensorrt.engine_info import EngineInfo, Profile


def profiles_of(group: Config, engine: EngineInfo) -> list[Profile]:
    """The profiles that an instance group names, or else all of them."""
    known = {str(profile.index): profile for profile in engine.profiles}
    for name in group["profile"]:
        if name not in known:
            raise LoadError(
                f"instance_group {group['name']!r} has profile {name!r}, "
                f"but the engine's profiles are {list(known)}"
            )
    return [known[name] for name in dict.fromkeys(group["profile"] or known)]


def completed(config: Config, engine: EngineInfo) -> Config:
    """Batch as far as the engine can, and fill in the tensors, or what each of them lacks."""
    _check_shape_tensors(config, engine)
    config = dict(config)
    declared = _with_batch_axis(engine.signature)
    if config["max_batch_size"] == 0 and _may_batch(config, engine, declared):
        groups = config["instance_group"]
        config["max_batch_size"] = min(_max_rows(profiles_of(one, engine)) for one in groups)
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


def check(config: Config, engine: EngineInfo, profiles: list[Profile]) -> None:
    rows = config["max_batch_size"]
    _check_shape_tensors(config, engine)
    signature.check(config, _with_batch_axis(engine.signature) if rows else engine.signature)
    if rows > _max_rows(profiles) and not is_ragged(config):
        raise LoadError(
            f"max_batch_size is {rows}, but the engine takes at most {_max_rows(profiles)} rows: "
            + "; ".join(map(str, profiles))
        )


def _check_shape_tensors(config: Config, engine: EngineInfo) -> None:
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


def _may_batch(config: Config, engine: EngineInfo, declared: ModelSignature) -> bool:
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
