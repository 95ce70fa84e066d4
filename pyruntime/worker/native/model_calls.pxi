# The worker's side of Triton's "business logic scripting": `exec` and `async_exec`.

@cython.final
cdef class ResponseIterator:
    """The responses to one call, as they come."""

    cdef uint64_t _id
    cdef bint _is_stream
    cdef bint _has_ended
    cdef int _device  # where to put outputs that arrive on a GPU
    cdef bint _uploads  # outputs that arrive on the host are put there too
    cdef object _future  # while it is awaited

    def __iter__(self):
        return self

    def __next__(self):
        if self._has_ended or not has_link():
            raise StopIteration
        link.pump()
        while not link.has_response_to(self._id):
            wait_for_server()
        cdef Response native = link.take_response_to(self._id)
        self._has_ended = native.is_final
        cdef InferenceResponse response = take_response(native, self._device)
        cdef Tensor tensor
        if self._uploads:
            for tensor in response._outputs:
                if tensor._on_device is None and tensor._type != DataType.bytes:
                    tensor._on_device, tensor._array = to_device(tensor._array, self._device), None
        return response

    def cancel(self):
        if not self._has_ended and has_link():
            link.cancel_model_call(self._id)
            flush()

    cdef result(self):
        if self._is_stream:
            return self
        try:
            return next(self)
        except BaseException:  # a signal's handler raised, and the model may now change the inputs
            self.cancel()
            raise

    def __dealloc__(self):
        if has_link():
            link.forget_model_call(self._id)


cdef int device_for_outputs(InferenceRequest request) except? -3:
    """A model gets outputs on a GPU only if it asks for that, or already handles GPU tensors."""
    preferred = request._preferred_memory
    if preferred is not None:
        is_gpu = preferred.preferred_memory_type == MEMORY_GPU
        return <int><unsigned short>preferred.preferred_device_id if is_gpu else on_host
    if input_device == on_host:
        for tensor in request._inputs:
            if (<Tensor>tensor)._on_device is not None:
                return ANY_GPU
    return input_device


cdef size_t refused_call_count = 0


def refused_calls():
    return refused_call_count


cdef ResponseIterator start_call(InferenceRequest request, bint is_stream, bint waits):
    """`waits` says that this thread does nothing else until the call has ended."""
    global refused_call_count
    if not has_link():
        refused_call_count += 1
        raise TritonModelException("a model can call others only once it has loaded")
    if request._model is None:
        raise TritonModelException("make a new InferenceRequest, with a model_name, to execute")
    cdef ModelCall call
    call.model = request._model.encode()
    call.version = request._version
    call.takes_stream = is_stream
    call.request.context = request._context
    call.request.outputs = request._outputs
    call.request.blocks_worker = link.would_block_batch()
    call.request.parent = request._parent
    if call.request.parent == 0 and call.request.blocks_worker and link.batch().size() == 1:
        call.request.parent = link.batch()[0].call
    cdef ResponseIterator responses = ResponseIterator.__new__(ResponseIterator)
    responses._device = device_for_outputs(request)
    responses._uploads = (
        request._preferred_memory is not None and devices.has_pool(responses._device)
    )
    call.request.takes_device_outputs = responses._device != on_host
    cdef Tensor tensor
    try:
        for tensor in request._inputs:
            call.request.inputs.resize(call.request.inputs.size() + 1)
            call.request.inputs.back().name = tensor._name.encode()
            put_tensor(tensor, call.request.inputs.back(), True)
            if not waits and tensor._type != DataType.bytes and tensor.is_sole_owner():
                tensor._is_lent = call.request.inputs.back().data.size() >= smallest_pooled_tensor
            call.may_lend.push_back(waits | tensor._is_lent)
    finally:
        synchronize_devices()

    responses._is_stream = is_stream
    responses._id = link.call_model(call)
    call.request.inputs.clear()  # the server may free their blocks, for reuse, while we wait
    flush()
    return responses


def begin_call(InferenceRequest request not None, bint is_stream):
    return start_call(request, is_stream, False)


cdef child_rpc():
    from pyruntime.ipc import child_rpc as module  # which imports this module

    return module


cdef bint is_child_process() except -1:
    return not has_link() and child_rpc().is_child


@cython.final
@cython.internal
cdef class AsyncCallWaiter:
    """One thread that waits for the responses to all `async_exec` calls, and resolves them."""

    # Each awaited call and its loop. This thread never refers to a future: an extra reference to
    # its response, even a brief one, would get the response's tensors copied.
    cdef dict _loops
    cdef object _has_work

    def __cinit__(self):
        self._loops = {}
        self._has_work = threading.Event()
        threading.Thread(target=self.run, name="pyruntime-async-calls", daemon=True).start()

    cdef add(self, ResponseIterator responses, loop):
        self._loops[responses._id] = responses, loop
        link.watch_call(responses._id)
        self._has_work.set()
        self.resolve_ready()  # its response may have arrived while the call was being sent

    cdef resolve_ready(self):
        cdef vector[uint64_t] ready = link.take_ready_calls()
        for responses, loop in [self._loops.pop(one) for one in ready]:
            if not loop.is_closed():
                loop.call_soon_threadsafe(_resolve_future, responses)

    def run(self):
        while self._has_work.wait():
            self._has_work.clear()
            while self._loops:
                # Other threads run during `resolve_ready`, and may receive our responses.
                if not link.has_ready_calls():
                    wait_for_server()
                self.resolve_ready()


def _resolve_future(ResponseIterator responses):
    future, responses._future = responses._future, None
    if not future.done():
        future.set_result(responses.result())


cdef AsyncCallWaiter async_waiter = None


cdef await_call(InferenceRequest request, bint is_stream):
    import asyncio  # slow to import, and most models never need it

    global async_waiter
    future = asyncio.get_running_loop().create_future()
    cdef ResponseIterator responses = start_call(request, is_stream, False)
    future.add_done_callback(lambda done: done.cancelled() and responses.cancel())
    if async_waiter is None:
        async_waiter = AsyncCallWaiter()
    responses._future = future
    async_waiter.add(responses, future.get_loop())
    return future
