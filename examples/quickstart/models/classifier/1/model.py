"""Scores the ten digits with a network of one hidden layer, trained by train.py."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        with np.load(Path(__file__).with_name("weights.npz")) as weights:
            self.w1, self.b1 = weights["w1"], weights["b1"]
            self.w2, self.b2 = weights["w2"], weights["b2"]

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        features = pb_utils.get_input_tensor_by_name(request, "FEATURES").as_numpy()
        hidden = np.maximum(features @ self.w1 + self.b1, 0)
        scores = hidden @ self.w2 + self.b2
        return pb_utils.InferenceResponse([pb_utils.Tensor("SCORES", scores)])
