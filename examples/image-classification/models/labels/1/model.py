"""Names the five likeliest classes of each image, with their probabilities."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

TOP = 5


class TritonPythonModel:
    def initialize(self, args):
        lines = Path(pb_utils.get_model_dir(), "labels.txt").read_bytes().splitlines()
        self.labels = np.array(lines, dtype=object)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        logits = pb_utils.get_input_tensor_by_name(request, "LOGITS").as_numpy()
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, :TOP]
        scores = np.take_along_axis(odds, best, axis=1) / odds.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("LABELS", self.labels[best]), pb_utils.Tensor("SCORES", scores)]
        )
