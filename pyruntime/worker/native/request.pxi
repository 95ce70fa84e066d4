# pb_utils.InferenceRequest: a request that a model receives, or one that it makes to another model.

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
    elif isinstance(value, int) and -0x8000_0000_0000_0000 <= value <= 0x7FFF_FFFF_FFFF_FFFF:
        native.value = Value(<int64_t>value)
    elif isinstance(value, float):
        native.value = Value(<double>value)
    elif isinstance(value, str):
        native.value = Value(<string>value.encode())
    else:
        raise TritonModelException(
            f"parameter {name!r} must be a bool, a 64-bit int, a float or a string, not {value!r}"
        )


cdef put_parameters(dict parameters, vector[Parameter]& native):
    for name, value in parameters.items():
        native.resize(native.size() + 1)
        put_parameter(name, value, native.back())


cdef dict take_parameters(const vector[Parameter]& native):
    return {native[i].name.decode(): value_of(&native[i].value) for i in range(native.size())}


cdef str parameters_json(dict parameters):
    if not parameters:  # nearly always, and `dumps` takes microseconds
        return "{}"
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)


cdef dict checked_parameters(parameters):
    cdef dict result = parameter_dict(parameters)
    cdef vector[Parameter] native
    put_parameters(result, native)
    return result


cdef list tensor_list(tensors):
    cdef list result = list_of(tensors, "Tensor")
    for tensor in result:
        if not isinstance(tensor, Tensor) or (<Tensor>tensor)._name is None:
            kind = TritonModelException if tensor is None else TypeError
            raise kind(f"expected a list of Tensor, but it holds {type(tensor).__name__}")
    return result


cdef SequenceId sequence_id_of(value) except *:
    if isinstance(value, str):
        return SequenceId(<string>value.encode())
    if (type(value) is int or isinstance(value, Integral)) and 0 <= value <= 0xFFFF_FFFF_FFFF_FFFF:
        return SequenceId(<uint64_t>value)
    kind = TypeError if value is None else TritonModelException
    raise kind(f"correlation_id must be a string or an unsigned 64-bit number, not {value!r}")


cdef Tensor find_tensor(list tensors, name):
    for tensor in tensors:
        if (<Tensor>tensor)._name == name:
            return <Tensor>tensor
    return None


cdef class InferenceTrace:
    cdef uint64_t _call
    cdef str _context

    def get_context(self):
        return self._context or None


@cython.freelist(16)
cdef class InferenceRequest:
    cdef shared_ptr[const Context] _context
    cdef list _inputs
    cdef vector[string] _outputs
    # Only for a request that the model receives.
    cdef uint64_t _call
    cdef string _trace_context
    cdef InferenceResponseSender _sender
    cdef bint _reschedules
    cdef bint _wants_device_outputs
    # Only for a request that the model makes.
    cdef str _model
    cdef int64_t _version
    cdef uint64_t _parent
    cdef object _preferred_memory

    def __init__(
        self,
        request_id="",
        correlation_id=0,
        inputs=None,
        requested_output_names=None,
        model_name=None,
        model_version=-1,
        flags=0,
        timeout=0,
        preferred_memory=None,
        InferenceTrace trace=None,
        parameters=None,
    ):
        if inputs is None or requested_output_names is None or model_name is None:
            raise TypeError("InferenceRequest needs model_name, inputs and requested_output_names")
        cdef shared_ptr[Context] context = make_shared[Context]()
        context.get().id = text_of(request_id).encode()
        context.get().sequence_id = sequence_id_of(correlation_id)
        timeout = int(timeout) if isinstance(timeout, float) else timeout  # as from seconds * 1e6
        context.get().timeout_us = whole_number(timeout, "timeout", 0, 0xFFFF_FFFF_FFFF_FFFF)
        if parameters is not None:
            put_parameters(parameter_dict(parameters), context.get().parameters)
        self._context = <shared_ptr[const Context]>context
        self.set_flags(flags)
        self._inputs = tensor_list(inputs)
        names = list_of(requested_output_names, "output names")
        self._outputs = [tensor_name(name).encode() for name in names]
        self._model = text_of(model_name)
        self._version = whole_number(
            model_version, "model_version", -0x8000_0000_0000_0000, 0x7FFF_FFFF_FFFF_FFFF
        )
        if preferred_memory is not None and not hasattr(preferred_memory, "preferred_device_id"):
            raise TypeError(f"preferred_memory must be a PreferredMemory, not {preferred_memory!r}")
        self._preferred_memory = preferred_memory
        self._parent = 0 if trace is None else trace._call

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

    def set_flags(self, flags):
        cdef uint32_t bits = flag_bits(flags)
        cdef shared_ptr[Context] context = make_shared[Context](self._context.get()[0])
        context.get().sequence_start = bits & 1
        context.get().sequence_end = bits & 2
        self._context = <shared_ptr[const Context]>context

    def set_release_flags(self, flags):
        self._reschedules = asks_to_reschedule(flag_bits(flags))

    def parameters(self):
        return parameters_json(take_parameters(self._context.get().parameters))

    def headers(self):
        cdef dict headers = {}
        for name, value in <list>self._context.get().headers:
            name, value = name.decode("latin-1"), value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return headers

    def trace(self):
        cdef InferenceTrace trace = InferenceTrace()
        trace._call = self._call
        trace._context = self._trace_context.decode()
        return trace

    def is_cancelled(self):
        return is_cancelled(self._call)

    cpdef InferenceResponseSender get_response_sender(self):
        if self._sender is None:
            if self._call == 0:
                raise TritonModelException("only a request given to execute has a response sender")
            self._sender = new_sender(self._call, self._outputs, link.is_decoupled())
            self._sender._wants_device_outputs = self._wants_device_outputs
        return self._sender

    def exec(self, bint decoupled=False):
        if is_child_process():
            return child_rpc().Responses(self, decoupled).result()
        return start_call(self, decoupled, not decoupled).result()

    def async_exec(self, bint decoupled=False):
        if is_child_process():
            return child_rpc().call_model_async(self, decoupled)
        return await_call(self, decoupled)

    def __reduce__(self):
        if self._model is None:
            raise TritonModelException(
                "a request given to execute cannot leave its process or be executed: make a new "
                "InferenceRequest, with a model_name"
            )
        arguments = (
            self.request_id(), self.correlation_id(), self._inputs, requested_outputs(self),
            self._model, self._version, self.flags(), self.timeout(), None, None,
            take_parameters(self._context.get().parameters),
        )
        return InferenceRequest, arguments, self._parent

    def __setstate__(self, uint64_t parent):
        self._parent = parent


def requested_outputs(InferenceRequest request not None):
    return [name.decode() for name in request._outputs]


def wants_device_outputs(InferenceRequest request not None):
    return request._wants_device_outputs


def get_input_tensor_by_name(InferenceRequest inference_request not None, name):
    return find_tensor(inference_request._inputs, name)


cdef list take_tensors(vector[NativeTensor]& native, bint is_batch_input, int device):
    tensors = [take_tensor(native[i], is_batch_input, device) for i in range(native.size())]
    native.clear()
    return tensors


cdef InferenceRequest take_request(BatchItem& native):
    cdef InferenceRequest request = InferenceRequest.__new__(InferenceRequest)
    request._call = native.call
    request._trace_context = native.trace_context
    request._context = native.request.context
    request._outputs = native.request.outputs
    request._wants_device_outputs = native.request.takes_device_outputs
    if is_iterative:
        request._sender = rescheduled_senders.pop(request._call, None)
        if request._sender is not None:
            request._sender._is_rescheduled = False
    request._inputs = take_tensors(native.request.inputs, True, input_device)
    return request
