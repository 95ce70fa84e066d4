"""The NumPy dtype that carries each datatype. BYTES is an object array, and BF16 is its bits."""

from __future__ import annotations

from typing import Any

import numpy as np

# By the protocol's name, in the order of the schema's numbers.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
    "BF16": np.dtype(np.uint16),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items() if name != "BF16"}

# By a configuration's `data_type`.
CONFIGURED_DTYPES = {
    "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}": dtype for name, dtype in DTYPES.items()
}
