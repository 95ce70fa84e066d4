# A model's calls to other models: Triton's "business logic scripting".

@cython.final
cdef class ResponseIterator:
    """The responses to one call, as they come."""

    cdef uint64_t _id
    cdef bint _is_stream
    cdef bint _has_ended
    cdef int _place  # for outputs that are on a GPU
    cdef bint _uploads  # those that are not go there too
    cdef object _future  # while it is awaited

    def __iter__(self):
        return self

    def __next__(self):
        if self._has_ended or not has_link():
            raise StopIteration
        link.pump()
        while not link.has_answer(self._id):
            await_news()
        cdef Response native = link.take_answer(self._id)
        self._has_ended = native.is_final
        cdef InferenceResponse response = take_response(native, self._place)
        if self._uploads:
            for tensor in response._outputs:
                upload(tensor, self._place)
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
        except BaseException:  # a signal's handler raised, and the inputs are the model's again
            self.cancel()
            raise

    def __dealloc__(self):
        if has_link():
            link.forget_model_call(self._id)


cdef upload(Tensor tensor, int device):
    if tensor._on_device is None and tensor._type != DataType.bytes:
        tensor._on_device, tensor._array = to_device(tensor._array, device), None


cdef int place_of_outputs(InferenceRequest request) except? -3:
    """A model that has shown no sign of knowing GPUs is given none of their memory."""
    preferred = request._preferred_memory
    if preferred is not None:
        is_gpu = preferred.preferred_memory_type == MEMORY_GPU
        return <int><unsigned short>preferred.preferred_device_id if is_gpu else on_host
    if input_place == on_host:
        for tensor in request._inputs:
            if (<Tensor>tensor)._on_device is not None:
                return ANYWHERE
    return input_place


cdef size_t refusals = 0


def refused_calls():
    return refusals


cdef ResponseIterator start_call(InferenceRequest request, bint is_stream, bint waits):
    """`waits` says that this thread does nothing else until the call has ended."""
    global refusals
    if not has_link():
        refusals += 1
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
    responses._place = place_of_outputs(request)
    responses._uploads = request._preferred_memory is not None and devices.has_pool(responses._place)
    call.request.takes_device_outputs = responses._place != on_host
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
        settle_devices()

    responses._is_stream = is_stream
    responses._id = link.call_model(call)
    call.request.inputs.clear()  # the server may free their blocks, for reuse, while we wait
    flush()
    return responses


def begin_call(InferenceRequest request not None, bint is_stream):
    return start_call(request, is_stream, False)


cdef bint is_models_child() except -1:
    if has_link():
        return False
    from pyruntime.worker import relay  # which imports this module

    return relay.is_child


cdef child_calls():
    from pyruntime.worker import child_calls as module

    return module


@cython.final
@cython.internal
cdef class Courier:
    """One thread that waits on the channel for every `async_exec`."""

    # Each awaited call and its loop. This thread never refers to a future: holding on to one, and so
    # to its response, for a moment too long would get the response's tensors copied.
    cdef dict _loops
    cdef object _has_work

    def __cinit__(self):
        self._loops = {}
        self._has_work = threading.Event()
        threading.Thread(target=self.run, name="pyruntime-courier", daemon=True).start()

    cdef add(self, ResponseIterator responses, loop):
        self._loops[responses._id] = responses, loop
        link.await_answer(responses._id)
        self._has_work.set()
        self.hand_out()  # its answer may have come while the call was being sent

    cdef hand_out(self):
        cdef vector[uint64_t] answered = link.take_answered()
        for responses, loop in [self._loops.pop(one) for one in answered]:
            if not loop.is_closed():
                loop.call_soon_threadsafe(settle, responses)

    def run(self):
        while self._has_work.wait():
            self._has_work.clear()
            while self._loops:
                # Other threads run during `hand_out`, and may take in answers for us.
                if not link.has_answered():
                    await_news()
                self.hand_out()


def settle(ResponseIterator responses):
    future, responses._future = responses._future, None
    if not future.done():
        future.set_result(responses.result())


cdef Courier courier = None


cdef await_call(InferenceRequest request, bint is_stream):
    import asyncio  # slow to import, and most models never need it

    global courier
    future = asyncio.get_running_loop().create_future()
    cdef ResponseIterator responses = start_call(request, is_stream, False)
    future.add_done_callback(lambda done: done.cancelled() and responses.cancel())
    if courier is None:
        courier = Courier()
    responses._future = future
    courier.add(responses, future.get_loop())
    return future
