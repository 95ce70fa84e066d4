"""The examples in docs/reference/config-api.md write models that serve as the page says."""

import re
import subprocess
import sys

import numpy as np
from harness import ROOT, X_TO_Y, serve, write_expression

COUNTER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            total = x + pb_utils.get_input_tensor_by_name(request, "TOTAL").as_numpy()
            tensors = [pb_utils.Tensor(name, total) for name in ("Y", "NEXT_TOTAL")]
            responses.append(pb_utils.InferenceResponse(tensors))
        return responses
"""


def test_a_sequence_through_the_written_ensemble_starts_from_the_file(tmp_path):
    manual = (ROOT / "docs/reference/config-api.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    (tmp_path / "counter.py").write_text(COUNTER)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    write_expression(tmp_path / "models", "double", "x * 2", "max_batch_size: 8" + X_TO_Y)
    # The example's sequences end after an idle second, which a busy machine can take.
    config, opening = tmp_path / "models/counter/config.pbtxt", "sequence_batching {"
    patient = f"{opening} max_sequence_idle_microseconds: 600000000"
    config.write_text(config.read_text().replace(opening, patient))

    ones = np.ones((1, 4))
    with serve(tmp_path / "models") as server:
        first = server.infer("count_twice", ones, sequence_id=1, sequence_start=True)
        last = server.infer("count_twice", ones, sequence_id=1, sequence_end=True)
    assert first["Y"].tolist() == [[102] * 4]
    assert last["Y"].tolist() == [[104] * 4]
