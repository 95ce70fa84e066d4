"""Seeded arrays of every datatype, and their forms on the wire."""

import struct

import numpy as np

# NumPy's type, and the field of InferTensorContents. FP16 and BF16 have none.
TYPES = {
    "BOOL": ("bool", "bool_contents"),
    "UINT8": ("uint8", "uint_contents"),
    "UINT16": ("uint16", "uint_contents"),
    "UINT32": ("uint32", "uint_contents"),
    "UINT64": ("uint64", "uint64_contents"),
    "INT8": ("int8", "int_contents"),
    "INT16": ("int16", "int_contents"),
    "INT32": ("int32", "int_contents"),
    "INT64": ("int64", "int64_contents"),
    "FP16": ("float16", None),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
    "BYTES": ("object", "bytes_contents"),
    "BF16": ("uint16", None),
}
LISTABLE = [datatype for datatype, (_, field) in TYPES.items() if field]


def random_text(rng):
    alphabet = list('ab ]}"\\/\n\x00\x1f\x7fé€\uffff😀')
    return "".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(6)))


def random_array(rng, datatype, is_text):
    """Any bits at all, unless they must survive as text. Some are empty, and some large."""
    shape = (int(rng.integers(4)), int(rng.choice([0, 1, 2, 3, 7, 3000])))
    count = shape[0] * shape[1]
    if datatype == "BYTES":
        elements = [
            random_text(rng).encode() if is_text else rng.bytes(rng.integers(6))
            for _ in range(count)
        ]
        return np.array(elements, object).reshape(shape)
    if datatype == "BOOL":
        return rng.random(shape) < 0.5
    dtype = np.dtype(TYPES[datatype][0])
    array = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).reshape(shape).copy()
    if is_text and dtype.kind == "f":
        array[np.isnan(array)] = rng.choice([np.nan, np.inf, -np.inf, -0.0])
    return array


def raw(array):
    if array.dtype == object:
        return b"".join(struct.pack("<I", len(element)) + element for element in array.flat)
    return array.tobytes()


def listed(array):
    return np.frompyfunc(bytes.decode, 1, 1)(array) if array.dtype == object else array
