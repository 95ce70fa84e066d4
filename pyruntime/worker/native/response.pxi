# pb_utils.InferenceResponse, and its conversion to and from the C++ Response.

from libcpp.algorithm cimport count as occurrences


@cython.freelist(16)
cdef class InferenceResponse:
    cdef list _outputs
    cdef TritonError _error
    cdef dict _parameters
    cdef bint _is_bad_output  # its error is that a model gave a wrong output

    def __init__(self, output_tensors=(), TritonError error=None, parameters=None):
        is_only_error = output_tensors is None and error is not None
        self._outputs = [] if is_only_error else tensor_list(output_tensors)
        self._error = error
        self._parameters = None if parameters is None else checked_parameters(parameters)

    def output_tensors(self):
        return list(self._outputs)

    def has_error(self):
        return self._error is not None

    def error(self):
        return self._error

    def parameters(self):
        return parameters_json(self._parameters or {})

    def __reduce__(self):
        # The parameters are not checked again: a callee's may hold what a model cannot set.
        return InferenceResponse, (self._outputs, self._error), self._parameters

    def __setstate__(self, dict parameters):
        self._parameters = parameters


def get_output_tensor_by_name(InferenceResponse inference_response not None, name):
    return find_tensor(inference_response._outputs, name)


cdef InferenceResponse take_response(Response& native, int device):
    cdef InferenceResponse response = InferenceResponse.__new__(InferenceResponse)
    response._outputs = take_tensors(native.outputs, False, device)
    response._parameters = take_parameters(native.parameters)
    if native.status.code != Code.ok:
        # TritonError has no code for a deadline.
        code = min(<int>native.status.code, <int>Code.cancelled)
        response._error = TritonError(<bytes>native.status.message, code)
        response._is_bad_output = native.status.is_bad_output
    return response


cdef put_error(Code code, str message, Response& native, bint is_bad_output=False):
    native.outputs.clear()
    native.parameters.clear()
    native.status.code = code
    native.status.is_bad_output = is_bad_output
    native.status.message = message.encode(errors="backslashreplace")


cdef put_response(
    InferenceResponse response,
    vector[string]& requested,
    bint may_stay_on_device,
    check_names,
    Response& native,
):
    cdef TritonError error = response._error
    if error is not None:
        return put_error(<Code>error._code, error._message, native, response._is_bad_output)
    cdef string name
    for tensor in response._outputs:
        name = (<Tensor>tensor)._name.encode()
        if check_names is None or occurrences(requested.begin(), requested.end(), name):
            native.outputs.resize(native.outputs.size() + 1)
            native.outputs.back().name = name
            put_tensor(<Tensor>tensor, native.outputs.back(), may_stay_on_device)
    cdef size_t sent = native.outputs.size()
    if sent < requested.size() and sent < <size_t>len(response._outputs):
        given = [(<Tensor>tensor)._name for tensor in response._outputs]
        problem = check_names(given, [name.decode() for name in requested])
        if problem is not None:
            return put_error(Code.internal, problem, native, True)
    if response._parameters is not None:
        put_parameters(response._parameters, native.parameters)
