"""Skips a library's checks for a table that is known to pass them.

For a few rows, nearly all of a public method's time goes into checking the model and converting its
input. A shortcut does only the computation, on one thread. It gets small arrays of ordinary
numbers. All else goes to the public method, so every error is the library's own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Method = Callable[[Any], Any]  # takes an array, a DataFrame or a list of texts
Shortcut = Callable[[NDArray[Any]], NDArray[Any]]  # must not write to its argument

# Beyond this, the checks are a small part of a call, and waking other threads pays.
MAX_SMALL_ROWS = 1024

_DTYPES = [np.dtype(name) for name in ("float64", "float32", "int64", "int32")]
_MAX_WIDTH = 1 << 16  # a wider model takes sparse tables, and its trial would need much memory
_LARGEST = 1e38  # fits a float32, to which trees convert their input


def with_shortcut(public: Method, shortcut: Shortcut, width: int) -> Method:
    """`public`, sped up for the types with which `shortcut` gives the very same bits in a trial.

    The trial guards against a version of the library that computes in another way.
    """
    if width > _MAX_WIDTH:
        return public
    scales = np.array([0, 0.01, 0.1, 1, 1, 10, 100, 1000])[:, np.newaxis]
    rows = np.random.default_rng(0).normal(size=(len(scales), width)) * scales
    dtypes = {one for one in _DTYPES if _agree(public, shortcut, rows.astype(one))}
    if not dtypes:
        return public
    rows[1] = rows[3, ::2] = rows[4, 1::2] = np.nan
    floats = [one for one in dtypes if one.kind == "f"]
    takes_nan = all(_agree(public, shortcut, rows.astype(one)) for one in floats)
    row_shape = (width,)

    def method(table: Any) -> Any:
        if (
            type(table) is np.ndarray
            and table.shape[1:] == row_shape
            and 0 < len(table) <= MAX_SMALL_ROWS
            and table.dtype in dtypes
            # The sum of squares is the cheapest proof that no number is NaN, infinite or huge.
            and (
                float(np.vdot(table, table)) < _LARGEST
                or (takes_nan and not (np.abs(table) > _LARGEST).any())
            )
        ):
            return shortcut(table)
        return public(table)

    return method


def _agree(public: Method, shortcut: Shortcut, rows: NDArray[Any]) -> bool:
    try:
        expected, found = public(rows.copy()), shortcut(rows)
    except Exception:
        return False
    return (
        type(expected) is np.ndarray
        and expected.dtype == found.dtype
        and np.array_equal(expected, found, equal_nan=found.dtype.kind == "f")
    )


def row_major(table: NDArray[Any]) -> NDArray[Any]:
    """The table as a C function reads it."""
    flags = table.flags
    return table if flags.c_contiguous and flags.aligned else table.copy()


def softmax(scores: NDArray[Any]) -> NDArray[Any]:
    powers: NDArray[Any] = np.exp(scores - scores.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def both_classes(second: NDArray[Any]) -> NDArray[Any]:
    """Two classes' probabilities, from those of the second."""
    both = np.empty((len(second), 2), second.dtype)
    both[:, 0] = 1 - second
    both[:, 1] = second
    return both
