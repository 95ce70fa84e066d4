"""Tests whether padding changes a text model's answers, before it is padded by default.

Made-up texts of several lengths run alone and padded, and the outputs must agree to within
rounding. Whatever the trial cannot judge counts against padding. The result is written as the
parameters that a user could have given, and holds only up to the longest length that was tried.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import Arrays, on_host
from pyruntime.backends.common.batching import RunArrays
from pyruntime.backends.common.model_tensors import configured_shape, is_ragged
from pyruntime.backends.common.padded_layout import PaddedLayout, is_mask
from pyruntime.backends.common.parameters import Parameters
from pyruntime.common.datatypes import CONFIGURED_DTYPES
from pyruntime.common.padding import (
    MAX_LENGTH,
    NONE,
    PAD_INPUTS,
    TRIM_OUTPUTS,
    PaddedInput,
    Padding,
)

log = logging.getLogger(__name__)

# Of each text: its length, and how much of that is not its own padding.
_SHORT_TEXTS = ((13, 13), (12, 12), (1, 1), (2, 2), (9, 5), (23, 23))
_LONGER_LENGTHS = (64, 128, 256, 512)
_LONGER_SECONDS = 0.25  # after which no longer length is begun
_VOCABULARIES = (30_000, 1000, 100, 16)  # sizes to try, until the model accepts one
# How far a value may move, as a share of its own size plus its output's typical size.
_TOLERANCES = {"TYPE_FP64": 1e-9, "TYPE_FP32": 1e-4, "TYPE_FP16": 2e-3}


class _Doubt(Exception):
    """Why the model is not padded."""


def padded_if_harmless(config: Config, make_run: Callable[[], RunArrays]) -> Config:
    """Adds the parameters for padding to a complete `config`, if it has none and the model passes.

    A model is tried only if it batches and has a mask. `make_run` is not called otherwise.
    """
    given = Parameters.of(config)
    batches = config["max_batch_size"] > 1 and "dynamic_batching" in config
    has_mask = any(is_mask(one["name"]) and -1 in one["dims"] for one in config["input"])
    if PAD_INPUTS in given or not batches or not has_mask or is_ragged(config):
        return config
    try:
        found = _Trial(config, make_run).run(int(given.get(MAX_LENGTH, _LONGER_LENGTHS[-1])))
    except Exception as error:  # the inputs are guesses, and any library may refuse them
        reason = error if isinstance(error, _Doubt) else f"it refused made-up texts: {error}"
        log.info(
            "model %r batches only requests of equal length, as %s; set the parameter %s to pad "
            "them anyway",
            *(config["name"], reason, PAD_INPUTS),
        )
        return config
    trimmed = [f"{name}={axis}" for name, axes in found.outputs.items() for axis in axes]
    added = {
        PAD_INPUTS: ", ".join(f"{name}=0" for name in found.inputs),
        TRIM_OUTPUTS: ", ".join(trimmed) or NONE,
        MAX_LENGTH: str(found.max_length),
    }
    parameters = {key: {"string_value": text} for key, text in added.items()}
    return config | {"parameters": config["parameters"] | parameters}


def _role(name: str) -> str:
    words = name.lower()
    if is_mask(name):
        return "mask"
    if "type" in words or "segment" in words:
        return "segments"
    return "positions" if "position" in words else "ids"


def _check_tensors(config: Config) -> None:
    roles = [_role(one["name"]) for one in config["input"]]
    if len(set(roles)) != len(roles) or "ids" not in roles:
        raise _Doubt("its inputs are not one text's token ids, mask, segments and positions")
    for one, role in zip(config["input"], roles, strict=True):
        kinds = "iubf" if role == "mask" and one["data_type"] != "TYPE_BF16" else "iu"
        is_tokens = CONFIGURED_DTYPES[one["data_type"]].kind in kinds and not one["optional"]
        if not is_tokens or one["data_type"] == "TYPE_BF16" or one["dims"] != [-1]:
            raise _Doubt(f"input {one['name']!r} is not a required whole number for each token")
    for one in config["output"]:
        # A label may be the same for every made-up text, and still change for a real one.
        if one["data_type"] not in _TOLERANCES:
            raise _Doubt(f"output {one['name']!r} is too coarse to show a small change")
    for one in config["input"] + config["output"]:
        name = one["name"]
        if "reshape" in one and -1 in one["dims"]:
            raise _Doubt(f"{name!r} is reshaped")
        if name != name.strip() or "," in name or "=" in name:
            raise _Doubt(f"the name {name!r} cannot be written in a list")


class _Trial:
    def __init__(self, config: Config, make_run: Callable[[], RunArrays]) -> None:
        _check_tensors(config)
        self._config = config
        self._run = make_run()
        self._random = np.random.default_rng(0)
        self._tolerances = {one["name"]: _TOLERANCES[one["data_type"]] for one in config["output"]}
        self._vocabulary, self._has_segments = _VOCABULARIES[0], True
        self._typical: dict[str, float] = {}

    def run(self, max_length: int) -> Padding:
        """Raises _Doubt, or whatever the model does."""
        self._find_accepted_ids()
        texts = [self._text(length, used) for length, used in _SHORT_TEXTS]
        alone = [self._outputs(text) for text in texts]
        self._typical = {name: _typical_size(name, alone) for name in self._tolerances}
        self._check_sensitivity(texts[0], alone[0])
        padding = Padding(
            {one["name"]: PaddedInput(1, 0) for one in self._config["input"]},
            self._length_axes(alone),
        )
        layout = PaddedLayout(self._config, padding)
        self._compare(layout, texts[:2], alone[:2])  # with the least padding that there can be
        self._compare(layout, texts[2:], alone[2:])

        longest, began = _SHORT_TEXTS[-1][0], time.monotonic()
        for length in _LONGER_LENGTHS:
            if longest >= max_length or time.monotonic() - began > _LONGER_SECONDS:
                break
            # Mostly its own padding. With local attention, a position that is far from every token
            # attends to all positions equally, and so to any that are added.
            middling = self._text(length * 3 // 4, length // 8)
            try:
                self._compare(
                    layout, [texts[0], middling], [alone[0], self._outputs(middling)], length
                )
            except _Doubt:
                raise
            except Exception:  # this is longer than the model takes
                break
            longest = length
        return replace(padding, max_length=min(longest, max_length))

    def _find_accepted_ids(self) -> None:
        choices = list(itertools.product(_VOCABULARIES, (True, False)))
        for choice in choices:
            self._vocabulary, self._has_segments = choice
            try:
                self._outputs(self._text(8, 8))
                return
            except Exception:
                if choice == choices[-1]:
                    raise

    def _text(self, length: int, used: int) -> Arrays:
        places = np.arange(length)
        ids = self._random.integers(4, self._vocabulary, length)
        ids[length // 2] = self._vocabulary - 1  # so that a vocabulary that is too large fails
        rows = {
            "ids": ids,
            "mask": places < used,
            "segments": (places > used // 2) & self._has_segments,
            "positions": places,
        }
        return {
            one["name"]: rows[_role(one["name"])][None].astype(CONFIGURED_DTYPES[one["data_type"]])
            for one in self._config["input"]
        }

    def _outputs(self, inputs: Arrays) -> Arrays:
        copies = {name: array.copy() for name, array in inputs.items()}
        given = self._run(copies, list(self._tolerances))
        return {name: on_host(given[name]).copy() for name in self._tolerances}

    def _check_sensitivity(self, text: Arrays, outputs: Arrays) -> None:
        """An output that hardly follows the text, such as a saturated score, hides any change."""
        length = next(iter(text.values())).shape[1]
        for name, array in self._outputs(self._text(length, length)).items():
            if self._agree(name, array, outputs[name], slack=10):
                raise _Doubt(f"output {name!r} is the same for different made-up texts")

    def _length_axes(self, alone: Sequence[Arrays]) -> dict[str, tuple[int, ...]]:
        """An axis must equal the length for every text, or else be the same for all."""
        lengths = tuple(length for length, _ in _SHORT_TEXTS)
        found = {}
        for tensor in self._config["output"]:
            name, declared = tensor["name"], configured_shape(tensor, self._config)
            shapes = [outputs[name].shape for outputs in alone]
            if any(len(shape) != len(declared) or shape[0] != 1 for shape in shapes):
                raise _Doubt(f"output {name!r} does not have the shape that is declared")
            sizes = list(zip(*shapes, strict=True))
            axes = tuple(axis for axis, each in enumerate(sizes) if len(set(each)) > 1)
            if any(sizes[axis] != lengths or declared[axis] != -1 for axis in axes):
                raise _Doubt(f"the shape of output {name!r} does not simply follow the length")
            if axes:
                found[name] = axes
        return found

    def _compare(
        self, layout: PaddedLayout, texts: list[Arrays], alone: list[Arrays], length: int = 0
    ) -> None:
        """Runs the texts in batches, each padded to `length` or else to the longest of all."""
        lengths = [next(iter(text.values())).shape[1] for text in texts]
        length = length or max(lengths)
        # A part without rows sets the length, and costs the model nothing.
        ruler = {name: np.empty((0, length), array.dtype) for name, array in texts[0].items()}
        most = self._config["max_batch_size"]
        for start in range(0, len(texts), most):
            part = slice(start, start + most)
            batch = [*texts[part], ruler]
            joined = {name: layout.join(name, [one[name] for one in batch]) for name in ruler}
            counts = [1] * len(texts[part]) + [0]
            for name, array in self._outputs(joined).items():
                *padded, _ = layout.split(name, array, counts, [*lengths[part], length])
                for one, expected in zip(padded, alone[part], strict=True):
                    if not self._agree(name, one, expected[name]):
                        raise _Doubt(f"padding changes its output {name!r}")

    def _agree(self, name: str, one: NDArray[Any], other: NDArray[Any], slack: float = 1) -> bool:
        share = self._tolerances[name] * slack
        return one.shape == other.shape and np.allclose(
            one.astype(np.float64), other.astype(np.float64), share, share * self._typical[name]
        )


def _typical_size(name: str, alone: Sequence[Arrays]) -> float:
    """A low quantile, since a few huge values, such as masked scores, would excuse any change."""
    sizes = np.abs(np.concatenate([outputs[name].ravel() for outputs in alone]))
    if not sizes.size or not np.isfinite(sizes).all():
        raise _Doubt(f"output {name!r} is empty or not finite for made-up texts")
    return float(np.quantile(sizes.astype(np.float64), 0.4))
