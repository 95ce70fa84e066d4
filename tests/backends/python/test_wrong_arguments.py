"""`triton_python_backend_utils` refuses a wrong argument at the call, with Triton's exception."""

import pytest
from harness import serve
from python_scripts import run_in, write_scripted

NAMES = """
from triton_python_backend_utils import *
array = np.ones(2, np.float32)
tensor = Tensor("X", array)

def request(**changes):
    arguments = {"model_name": "a", "inputs": [tensor], "requested_output_names": ["Y"]}
    return InferenceRequest(**arguments | changes)
"""

OUTCOMES = {
    "TypeError": [
        "Tensor(None, array)",
        "Tensor('X', None)",
        "Tensor('', None)",
        "Tensor.from_dlpack(None, array)",
        "InferenceResponse(None)",
        "InferenceResponse(tensor)",
        "InferenceResponse([array])",
        "InferenceResponse({})",
        "InferenceResponse([tensor], error='text')",
        "request(inputs=None)",
        "request(requested_output_names='Y')",
        "request(requested_output_names=[None])",
        "request(model_name=None)",
        "request(model_version=1.5)",
        "request(model_version=2**70)",
        "request(correlation_id=None)",
        "request(request_id=None)",
        "request(flags=None)",
        "request(flags=-1)",
        "request(timeout=-1)",
        "request(preferred_memory='cpu')",
        "request().set_flags(-1)",
        "request().set_release_flags(-1)",
        "TritonError(None)",
        "TritonError('text', 99)",
        "PreferredMemory('cpu')",
        "PreferredMemory(TRITONSERVER_MEMORY_GPU, '0')",
        "Logger.log('text', 1)",
        "Logger.log(None)",
        "Logger.log_verbose(None)",
        "Logger.log_error(None)",
        "unload_model('a', None)",
        "is_model_ready('a', None)",
        "MetricFamily('a', None, MetricFamily.COUNTER)",
        "MetricFamily('a', '', 'counter')",
    ],
    "TritonModelException": [
        "Tensor('', array)",
        "Tensor.from_dlpack('X', None)",
        "Tensor.from_dlpack('', None)",
        "InferenceResponse([None])",
        "InferenceResponse([tensor], parameters=[])",
        "InferenceResponse([tensor], parameters={1: 1})",
        "InferenceResponse([tensor], parameters={'a': None})",
        "InferenceResponse([tensor], parameters={'a': 2**70})",
        "request(inputs=[None])",
        "request(requested_output_names=[''])",
        "request(correlation_id=1.5)",
        "request(correlation_id=-1)",
        "request(parameters='{}')",
        "request(parameters={'a': [1]})",
    ],
    "accepted": [
        "Tensor(b'X', array)",
        "Tensor('X', [1, 2])",
        "InferenceResponse()",
        "InferenceResponse((tensor,), parameters={'a': 1.5})",
        "InferenceResponse(None, TritonError(ValueError('text')))",
        "request(inputs=[], requested_output_names={'Y'}, correlation_id=np.uint64(3))",
        "request(timeout=1e6, preferred_memory=PreferredMemory(TRITONSERVER_MEMORY_CPU))",
        "Logger.log_verbose(5)",
    ],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_scripted(tmp_path_factory.mktemp("models"), "scripted").parent) as running:
        yield running


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_call_ends_as_it_should(server, outcome):
    code = f"""
result = {{}}
for call in {OUTCOMES[outcome]!r}:
    try:
        eval(call)
        result[call] = "accepted"
    except Exception as error:
        result[call] = type(error).__name__
"""
    outcomes = run_in(server, NAMES + code)
    assert outcomes == dict.fromkeys(OUTCOMES[outcome], outcome)
