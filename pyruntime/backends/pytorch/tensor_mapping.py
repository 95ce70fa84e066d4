"""Maps a configuration's inputs to a PyTorch model's arguments, and its results to the outputs.

It follows Triton's conventions: by name, by the index in NAME__INDEX, or else in order.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.common.model_tensors import added_inputs, model_inputs

log = logging.getLogger(__name__)

TENSOR = "Tensor"
STRINGS = "List[str]"

Keys = tuple[int | str, ...]  # the way into nested tuples, lists and dicts


@dataclass(frozen=True)
class Argument:
    """One of the model's arguments, which an input may fill."""

    name: str
    takes: str = TENSOR  # TENSOR, STRINGS, or a type that no input can be
    optional: bool = False
    # Known only for exported programs.
    path: str = ""  # such as ARGS[2][mask]
    data_type: str = ""
    shape: list[int] | None = None


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """What nested containers hold, in order. A list of strings is one leaf."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*keys, key))
    elif isinstance(value, tuple | list) and not is_strings(value):
        for index, item in enumerate(value):
            yield from leaves(item, (*keys, index))
    else:
        yield keys, value


def is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def path_of(root: str, keys: Keys) -> str:
    return root + "".join(f"[{key}]" for key in keys)


def input_positions(config: Config, arguments: Sequence[Argument], by_name: bool) -> dict[str, int]:
    """The index in `arguments` of each input and batch input, once it is checked to fit there."""
    tensors = model_inputs(config)
    names = [tensor["name"] for tensor in tensors]
    positions = _positions_by_name(config, names, arguments) if by_name else None
    positions = positions or {name: index for index, name in enumerate(names)}
    takes = f"the model takes ({', '.join(argument.name for argument in arguments)})"
    filled: dict[int, str] = {}
    for tensor in tensors:
        name = tensor["name"]
        if name not in positions:
            raise LoadError(f"batch_input {name!r} must be named the way the inputs are; {takes}")
        if (position := positions[name]) >= len(arguments):
            raise LoadError(f"input {name!r} would be argument {position}, from 0, but {takes}")
        if (other := filled.setdefault(position, name)) != name:
            raise LoadError(f"inputs {other!r} and {name!r} are both argument {position}; {takes}")
        _check_fit(tensor, arguments[position], config["max_batch_size"])
    for position, argument in enumerate(arguments):
        if position not in filled and not argument.optional:
            raise LoadError(f"no input is the model's argument {argument.name!r}; {takes}")
    return positions


def _positions_by_name(
    config: Config, names: list[str], arguments: Sequence[Argument]
) -> dict[str, int] | None:
    """Positions by the first naming convention that all the inputs follow, or None.

    Batch inputs do not affect which that is. A control or state input may follow either.
    """
    own = {argument.name: position for position, argument in enumerate(arguments)}
    paths = {one.path: position for position, one in enumerate(arguments) if one.path}
    indices = {name: index for name in names if (index := _index_in(name)) is not None}
    meant = indices | own | paths
    added = {
        one["name"]: meant[one["name"]] for one in added_inputs(config) if one["name"] in meant
    }
    for convention in (added | own, added | indices | paths):
        if all(tensor["name"] in convention for tensor in config["input"]):
            return {name: convention[name] for name in names if name in convention}
    lost = [name for name in names if name.startswith(("ARGS[", "KWARGS[")) and name not in paths]
    if paths and lost:
        raise LoadError(f"the model has no input {lost[0]!r}; its inputs are {list(paths)}")
    if any(meant.get(name, position) != position for position, name in enumerate(names)):
        log.warning(
            "model %r: inputs %s follow no one naming convention, so they are passed in that "
            "order to the arguments %s",
            config["name"],
            names,
            list(own),
        )
    return None


def _index_in(name: str) -> int | None:
    """The INDEX of NAME__INDEX."""
    index = name.partition("__")[2]
    return int(index) if index.isdecimal() else None


def _check_fit(tensor: Config, argument: Argument, max_batch_size: int) -> None:
    name, data_type, shape = tensor["name"], tensor["data_type"], tensor["shape"]
    given = STRINGS if data_type == "TYPE_STRING" else TENSOR
    if given != argument.takes:
        raise LoadError(
            f"input {name!r} is {data_type}, which is passed as a {given}, "
            f"but the model's argument {argument.name!r} takes {argument.takes}"
        )
    if tensor["optional"] and not argument.optional:
        raise LoadError(
            f"input {name!r} is optional in the configuration, but the model needs it; "
            f"give its argument {argument.name!r} a default"
        )
    if argument.data_type not in ("", data_type):
        raise LoadError(
            f"input {name!r} is {data_type} in the configuration, "
            f"but the model has {argument.data_type}"
        )
    if argument.shape is None:
        return
    if len(shape) != len(argument.shape) or any(
        -1 not in sizes and sizes[0] != sizes[1]
        for sizes in zip(shape, argument.shape, strict=True)
    ):
        raise LoadError(
            f"input {name!r} has shape {shape} in the configuration, "
            f"but the model was exported for {argument.shape}"
        )
    if max_batch_size > 1 and argument.shape[0] != -1:
        raise LoadError(
            f"input {name!r} has shape {argument.shape} in the model, and batching needs a "
            "variable first dimension; set max_batch_size: 0, or export with dynamic_shapes"
        )


class ResultPicker:
    """Finds the outputs in what the model returns, whose form only a run tells."""

    def __init__(self, config: Config, by_name: bool, by_path: bool) -> None:
        names = [tensor["name"] for tensor in config["output"]]
        self._selectors: dict[str, int | str] = {}  # a result's index or path
        for name in names:
            if by_path and name.partition("[")[0] == "RESULT":
                self._selectors[name] = name
            elif (index := _index_in(name)) is not None:
                self._selectors[name] = index
        self._is_in_order = not by_name or len(self._selectors) < len(names)
        if self._is_in_order:
            self._selectors = {name: index for index, name in enumerate(names)}

    def pick(self, result: Any, wanted: Sequence[str]) -> dict[str, Any]:
        # A dict's keys are better evidence than its order.
        if isinstance(result, dict) and (
            self._is_in_order or self._selectors.keys() <= result.keys()
        ):
            if missing := [name for name in wanted if name not in result]:
                raise RunError(
                    f"the model returned no output {missing[0]!r}, but a dict of {list(result)}"
                )
            return {name: result[name] for name in wanted}
        found = list(leaves(result))
        return {name: self._find(name, found) for name in wanted}

    def _find(self, name: str, found: list[tuple[Keys, Any]]) -> Any:
        selector = self._selectors[name]
        if isinstance(selector, int):
            if selector >= len(found):
                raise RunError(
                    f"output {name!r} would be result {selector}, from 0, "
                    f"but the model returned {len(found)}"
                )
            return found[selector][1]
        paths = {path_of("RESULT", keys): value for keys, value in found}
        if selector not in paths:
            raise RunError(f"the model returned no output {name!r}, but {list(paths)}")
        return paths[selector]
