# Requests and responses as a model sees them.

cdef value_of(const Value* value):
    if get_if[cbool](value):
        return get_if[cbool](value)[0]
    if get_if[int64_t](value):
        return get_if[int64_t](value)[0]
    if get_if[uint64_t](value):
        return get_if[uint64_t](value)[0]
    if get_if[double](value):
        return get_if[double](value)[0]
    return get_if[string](value)[0].decode()


cdef put_parameter(name, value, Parameter& native):
    if not isinstance(name, str):
        raise TritonModelException(f"a parameter's name must be a string, not {name!r}")
    native.name = name.encode()
    if isinstance(value, bool):
        native.value = Value(<cbool>value)
    elif isinstance(value, int):
        native.value = Value(<int64_t>value)
    elif isinstance(value, float):
        native.value = Value(<double>value)
    elif isinstance(value, str):
        native.value = Value(<string>value.encode())
    else:
        raise TritonModelException(
            f"parameter {name!r} must be a bool, an int, a float or a string, not {value!r}"
        )


cdef str parameters_json(dict parameters):
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)


cdef list tensor_list(tensors):
    cdef list result = list(tensors)
    for tensor in result:
        if not isinstance(tensor, Tensor) or (<Tensor>tensor)._array is None:
            raise TypeError(f"expected a list of Tensor, but it holds {type(tensor).__name__}")
    return result


cdef Tensor find_tensor(list tensors, name):
    for tensor in tensors:
        if (<Tensor>tensor)._name == name:
            return <Tensor>tensor
    return None


@cython.freelist(16)
cdef class InferenceRequest:
    cdef shared_ptr[const Context] _context
    cdef list _inputs
    cdef vector[string] _outputs

    def __init__(self, *args, **kwargs):
        raise TritonModelException(
            "a model cannot call another model (BLS) in pyruntime: join them in an ensemble"
        )

    def inputs(self):
        return list(self._inputs)

    def requested_output_names(self):
        return {name.decode() for name in self._outputs}

    def request_id(self):
        return self._context.get().id.decode()

    def correlation_id(self):
        cdef const SequenceId* sequence = &self._context.get().sequence_id
        if sequence_if[string](sequence):
            return sequence_if[string](sequence)[0].decode()
        return sequence_if[uint64_t](sequence)[0]

    def flags(self):
        return <int>self._context.get().sequence_start | <int>self._context.get().sequence_end << 1

    def timeout(self):
        return self._context.get().timeout_us

    def parameters(self):
        cdef const vector[Parameter]* native = &self._context.get().parameters
        cdef dict parameters = {}
        cdef size_t i
        for i in range(native.size()):
            parameters[native[0][i].name.decode()] = value_of(&native[0][i].value)
        return parameters_json(parameters)


@cython.freelist(16)
cdef class InferenceResponse:
    cdef list _outputs
    cdef TritonError _error
    cdef dict _parameters

    def __init__(self, output_tensors=None, TritonError error=None, parameters=None):
        self._outputs = [] if output_tensors is None else tensor_list(output_tensors)
        self._error = error
        self._parameters = dict(parameters) if parameters else None

    def output_tensors(self):
        return list(self._outputs)

    def has_error(self):
        return self._error is not None

    def error(self):
        return self._error

    def parameters(self):
        return parameters_json(self._parameters or {})


def get_input_tensor_by_name(InferenceRequest inference_request not None, name):
    return find_tensor(inference_request._inputs, name)


def get_output_tensor_by_name(InferenceResponse inference_response not None, name):
    return find_tensor(inference_response._outputs, name)


cdef InferenceRequest take_request(Request& native, bint is_writable):
    cdef InferenceRequest request = InferenceRequest.__new__(InferenceRequest)
    request._context = native.context
    request._outputs = native.outputs
    request._inputs = [take_tensor(native.inputs[i], is_writable) for i in range(native.inputs.size())]
    native.inputs.clear()
    return request


cdef put_error(Code code, str message, Response& native):
    native.outputs.clear()
    native.parameters.clear()
    native.status.code = code
    native.status.message = message.encode(errors="backslashreplace")


cdef bint is_among(string& name, vector[string]& names) noexcept:
    for i in range(names.size()):
        if names[i] == name:
            return True
    return False


cdef put_response(InferenceResponse response, vector[string]& requested, Response& native):
    if response._error is not None:
        return put_error(<Code>response._error._code, response._error._message, native)
    cdef string name
    for tensor in response._outputs:
        name = (<Tensor>tensor)._name.encode()
        if is_among(name, requested):
            native.outputs.resize(native.outputs.size() + 1)
            native.outputs.back().name = name
            put_tensor(<Tensor>tensor, native.outputs.back())
    if response._parameters is not None:
        for key, value in response._parameters.items():
            native.parameters.resize(native.parameters.size() + 1)
            put_parameter(key, value, native.parameters.back())
