"""Completes a configuration from an engine's outline, and checks one against it."""

from __future__ import annotations

from dataclasses import replace

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common import signature
from pyruntime.backends.common.ragged import is_ragged
from pyruntime.backends.common.signature import Port, Signature
from pyruntime.backends.tensorrt.outline import Outline, Profile


def profiles_of(group: Config, outline: Outline) -> list[Profile]:
    """Those that an instance group names, or else all."""
    known = {str(profile.index): profile for profile in outline.profiles}
    for name in group["profile"]:
        if name not in known:
            raise LoadError(
                f"instance_group {group['name']!r} has profile {name!r}, "
                f"but the engine's profiles are {list(known)}"
            )
    return [known[name] for name in dict.fromkeys(group["profile"] or known)]


def completed(config: Config, outline: Outline) -> Config:
    """Batch as far as the engine can, and fill in the tensors, or what each of them lacks."""
    _check_shape_tensors(config, outline)
    config = dict(config)
    ports = _batched(outline.signature)
    if config["max_batch_size"] == 0 and _may_batch(config, outline, ports):
        groups = config["instance_group"]
        config["max_batch_size"] = min(_most_rows(profiles_of(one, outline)) for one in groups)
    if config["max_batch_size"] == 0:
        ports = outline.signature
    config = signature.completed(config, ports, default_max_batch_size=0)
    for side in ("input", "output"):
        config[side] = [
            _filled(side, tensor, ports, config)
            | ({"is_shape_tensor": True} if tensor["name"] in outline.shape_tensors else {})
            for tensor in config[side]
        ]
    return config


def check(config: Config, outline: Outline, profiles: list[Profile]) -> None:
    rows = config["max_batch_size"]
    _check_shape_tensors(config, outline)
    signature.check(config, _batched(outline.signature) if rows else outline.signature)
    if rows > _most_rows(profiles) and not is_ragged(config):
        raise LoadError(
            f"max_batch_size is {rows}, but the engine takes at most {_most_rows(profiles)} rows: "
            + "; ".join(map(str, profiles))
        )


def _check_shape_tensors(config: Config, outline: Outline) -> None:
    for tensor in config["input"] + config["output"]:
        if tensor.get("is_shape_tensor") and tensor["name"] not in outline.shape_tensors:
            raise LoadError(f"{tensor['name']!r} has is_shape_tensor, but is not one in the engine")
    if outline.shape_tensors and config["max_batch_size"]:
        raise LoadError(
            f"{min(outline.shape_tensors)!r} is a shape tensor, which cannot be batched; "
            "set max_batch_size: 0, and put the batch's axis in dims"
        )


def _most_rows(profiles: list[Profile]) -> int:
    return max(profile.most_rows for profile in profiles)


def _batched(ports: Signature) -> Signature:
    """An engine that was built for exactly one row can be served with max_batch_size: 1."""
    if any(port.shape[:1] != (1,) for port in ports.inputs.values()):
        return ports

    def opened(side: dict[str, Port]) -> dict[str, Port]:
        return {
            name: replace(port, shape=(None, *port.shape[1:])) if port.shape[:1] == (1,) else port
            for name, port in side.items()
        }

    return Signature(opened(ports.inputs), {}, opened(ports.outputs))


def _may_batch(config: Config, outline: Outline, ports: Signature) -> bool:
    """Whether every tensor has a variable first axis, which any dims that are given leave out."""
    if outline.shape_tensors:
        return False
    for side in ("input", "output"):
        if not all(port.can_batch for port in ports.ports(side).values()):
            return False
        for tensor in config[side]:
            rank = len(tensor.get("reshape", {}).get("shape", tensor["dims"]))
            port = ports.ports(side).get(tensor["name"])
            if port and tensor["dims"] and rank == len(port.shape):
                return False
    return True


def _filled(side: str, tensor: Config, ports: Signature, config: Config) -> Config:
    if tensor["dims"] and tensor["data_type"] != "TYPE_INVALID":
        return tensor
    port = signature.find(side, tensor["name"], ports)
    found = signature.describe(side, port, config["max_batch_size"] > 0)
    lacking = ["data_type"] if tensor["data_type"] == "TYPE_INVALID" else []
    lacking += [] if tensor["dims"] else ["dims", "reshape"]
    return tensor | {field: found[field] for field in lacking if field in found}
