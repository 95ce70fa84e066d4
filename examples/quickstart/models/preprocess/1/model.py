"""Flattens each image, and scales its ink from 0 (paper) to 1 (its darkest pixel)."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        images = pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy()
        pixels = images.reshape(-1, 64).astype(np.float32)
        features = pixels / pixels.max(axis=1, keepdims=True, initial=1)
        return pb_utils.InferenceResponse([pb_utils.Tensor("FEATURES", features)])
