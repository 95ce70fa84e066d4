"""How `pyruntime verify` tells two tensors apart."""

import numpy as np
import pytest

from pyruntime.common.transcript import RecordedTensor
from pyruntime.tools.verify.comparison import Tolerance, first_difference


def tensor(datatype, data, shape=(1,), name="Y"):
    return RecordedTensor(name, datatype, list(shape), memoryview(bytes(data)))


NAN = tensor("FP32", np.float32([np.nan]))


@pytest.mark.parametrize(
    ("in_graph", "alone", "words"),
    [
        (NAN, tensor("FP32", np.float32([1])), "nan in the graph, and 1.0 alone"),
        (NAN, tensor("FP32", NAN.data, [1, 1]), "FP32 [1] in the graph, and FP32 [1, 1] alone"),
        (NAN, tensor("FP32", NAN.data, name="Z"), "['Y'] in the graph, and ['Z'] alone"),
        (tensor("INT64", np.int64([2**60])), tensor("INT64", np.int64([2**60 + 1])), "1 of 1"),
        (tensor("BF16", b"\x80\x3f", []), tensor("BF16", b"\x00\x40", []), "[] is 1.0 in the"),
        (tensor("BYTES", b"\1\0\0\0a"), tensor("BYTES", b"\2\0\0\0a\0"), "b'a' in the graph"),
    ],
)
def test_a_tensor_equals_itself_and_nothing_else(in_graph, alone, words):
    tolerance = Tolerance(1e-3, 1e-3)
    assert first_difference([in_graph], [in_graph], tolerance) is None
    assert words in first_difference([in_graph], [alone], tolerance)
