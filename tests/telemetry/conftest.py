import pytest
from harness import X_TO_Y, write_chain, write_expression, write_model

REPEATER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for x in pb_utils.get_input_tensor_by_name(request, "X").as_numpy():
                if x < 0:
                    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("negative")))
                else:
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x.reshape(1))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

# Calls `add_one` under its own trace, and answers with the context that it was given.
CALLER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        call = pb_utils.InferenceRequest(
            model_name="add_one",
            requested_output_names=["Y"],
            inputs=request.inputs(),
            trace=request.trace(),
        )
        assert not call.exec().has_error()
        context = np.array([request.trace().get_context() or ""], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("CONTEXT", context)])]
"""
CALLER_CONFIG = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "CONTEXT" data_type: TYPE_STRING dims: [1] }
"""


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("telemetry")
    write_expression(root, "add_one", "np.add(x, 1, out=x)")
    write_expression(root, "broken", "1 / 0")
    write_chain(root, "inner", ["add_one", "add_one"])
    write_chain(root, "outer", ["inner", "add_one"])
    write_chain(root, "doomed", ["add_one", "broken"])
    write_model(root, "repeater", X_TO_Y + "model_transaction_policy { decoupled: true }", REPEATER)
    write_model(root, "caller", CALLER_CONFIG, CALLER)
    return root
