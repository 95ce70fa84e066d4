"""Checks of the config classes' fields. `subject` names a field, as in "QueuePolicy.name"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from pyruntime.common.datatypes import CONFIGURED_DTYPES
from pyruntime.config.errors import ConfigError

_DATA_TYPES = {
    **{dtype.name: one for one, dtype in CONFIGURED_DTYPES.items() if one != "TYPE_BF16"},
    "bfloat16": "TYPE_BF16",  # which ml_dtypes adds to NumPy
}


def expect(subject: str, value: object, *types: type | None) -> None:
    if not any(value is None if one is None else isinstance(value, one) for one in types):
        wanted = " or ".join("None" if one is None else one.__name__ for one in types)
        raise ConfigError(f"{subject} is {value!r}; it must be {wanted}")


def expect_each(subject: str, values: object, item_type: type) -> None:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise ConfigError(f"{subject} is {values!r}; it must be a list of {item_type.__name__}")
    for index, value in enumerate(values):
        expect(f"{subject}[{index}]", value, item_type)


def expect_mapping(subject: str, values: object, key_type: type, value_type: type) -> None:
    if not isinstance(values, Mapping):
        wanted = f"a dict from {key_type.__name__} to {value_type.__name__}"
        raise ConfigError(f"{subject} is {values!r}; it must be {wanted}")
    for key, value in values.items():
        expect(f"a key of {subject}", key, key_type)
        expect(f"{subject}[{key!r}]", value, value_type)


def expect_at_least(subject: str, value: object, minimum: int) -> None:
    if not _is_integer(value) or value < minimum:
        raise ConfigError(f"{subject} is {value!r}; it must be an integer, {minimum} or more")


def expect_shape(subject: str, shape: object) -> None:
    if not isinstance(shape, tuple) or not shape:
        raise ConfigError(f"{subject} is {shape!r}; it must be a tuple of sizes, such as (16,)")
    if not all(_is_integer(size) and (size > 0 or size == -1) for size in shape):
        raise ConfigError(f"{subject} is {shape}; each size must be 1 or more, or -1 for any size")


def as_dtype(subject: str, dtype: DTypeLike | None) -> np.dtype[Any]:
    try:
        if dtype is not None:  # which NumPy would take for float64
            data_type(dtype)
            return np.dtype(dtype)
    except (TypeError, ValueError, KeyError):
        pass
    raise ConfigError(
        f"{subject} is {dtype!r}; it must be a NumPy dtype of booleans, integers, floats or "
        "strings, such as np.float32 or np.bytes_"
    )


def data_type(dtype: DTypeLike) -> str:
    """The schema's name for a dtype."""
    known = np.dtype(dtype)
    return "TYPE_STRING" if known.kind in "OSUT" else _DATA_TYPES[known.name]


def _is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
