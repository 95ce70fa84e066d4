"""A PyTorch model is padded where its configuration says how."""

import numpy as np
import torch
from batches import FOUR_ROWS, in_one_batch
from config_parameters import parameter
from harness import serve
from torch_models import Subtract, config_of, write_script


def test_requests_of_mixed_length_share_a_run(tmp_path):
    padding = parameter("pad_inputs", "a=0, b=0") + parameter("trim_outputs", "less, more")
    config = f'backend: "pytorch" {FOUR_ROWS} {config_of("a b", "less more")} {padding}'
    write_script(tmp_path, "m", Subtract(), config)
    arrays = [torch.rand(2, *shape).numpy() for shape in ((1, 9), (2, 10), (1, 11))]
    with serve(tmp_path) as server:
        futures = in_one_batch(server, "m", [{"a": a, "b": b} for a, b in arrays])
        assert server.statistics("m").execution_count == 1
    for (a, b), future in zip(arrays, futures, strict=True):
        np.testing.assert_array_equal(future.result()["less"], a - b, strict=True)
        np.testing.assert_array_equal(future.result()["more"], a + b, strict=True)
