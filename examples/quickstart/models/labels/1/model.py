"""Names the digit with the best score, and gives its softmax probability."""

import numpy as np
import triton_python_backend_utils as pb_utils

NAMES = np.array(b"zero one two three four five six seven eight nine".split(), dtype=object)


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        scores = pb_utils.get_input_tensor_by_name(request, "SCORES").as_numpy()
        label = NAMES[scores.argmax(axis=1, keepdims=True)]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        confidence = 1 / odds.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("LABEL", label), pb_utils.Tensor("CONFIDENCE", confidence)]
        )
