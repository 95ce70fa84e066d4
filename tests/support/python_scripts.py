"""A Python model that runs whatever code a test sends it."""

import json
import textwrap

import numpy as np
from harness import write_model

_CONFIG = """
input { name: "CODE" data_type: TYPE_STRING dims: [1] }
output { name: "RESULT" data_type: TYPE_STRING dims: [1] }
"""

_SOURCE = """
import json, os, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import triton_python_backend_utils as pb_utils
from triton_python_backend_utils import Logger, MetricFamily

class TritonPythonModel:
    def execute(self, requests):
        names = globals() | {"self": self, "result": None}
        exec(requests[0].inputs()[0].as_numpy()[0], names)
        result = np.array([json.dumps(names["result"])], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("RESULT", result)])]
"""


def write_scripted(repository, name, config="", methods=""):
    source = _SOURCE + textwrap.indent(textwrap.dedent(methods), "    ")
    return write_model(repository, name, _CONFIG + config, source)


def run_in(server, code, model="scripted"):
    """Run statements in `execute`, and return what they leave in `result`."""
    outputs = server.infer(model, {"CODE": np.array([textwrap.dedent(code)], object)})
    return json.loads(outputs["RESULT"][0])


# A decoupled model that sends each number of X as a response of its own.
EACH_NUMBER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for y in pb_utils.get_input_tensor_by_name(request, "X").as_numpy().reshape(-1, 1):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
