# Runs a batch through fused steps, for worker/fused.py. Each step sees the requests as it would in
# a worker of its own: the server's BatchBuilder splits them, and `Executor.run` executes them.

from libcpp.optional cimport optional

cdef extern from "ipc/fused_steps.h" namespace "pyruntime" nogil:
    cdef cppclass TensorSpec:
        string name
        DataType type
        vector[int64_t] dims
        optional[vector[int64_t]] reshape
        cbool is_optional
        cbool is_ragged

    cdef cppclass Signature:
        uint32_t max_batch_size
        vector[TensorSpec] inputs
        vector[TensorSpec] outputs

    cdef struct FusedInput:
        size_t source
        string output
        string input
        cbool is_last_use

    cdef cppclass FusedStepSpec:
        string model
        Signature signature
        vector[FusedInput] inputs
        vector[string] outputs

    cdef cppclass FusedRequestState:
        BatchItem item
        uint32_t rows
        size_t prepare_inputs(const FusedStepSpec&, WorkerMemory&) except +
        void isolate_outputs(WorkerMemory&) except +
        vector[pair[string, string]] keep_outputs(const FusedStepSpec&) except +

cdef extern from "scheduler/dynamic_batcher.h" namespace "pyruntime" nogil:
    cdef cppclass BatchBuilder:
        BatchBuilder()
        BatchBuilder(const Signature&, cbool)
        cbool try_add(const vector[NativeTensor]&, uint32_t)
        size_t size()


cdef put_specs(list specs, vector[TensorSpec]& native):
    cdef vector[int64_t] shape
    for name, number, dims, reshape, is_optional, is_ragged in specs:
        native.resize(native.size() + 1)
        native.back().name = name.encode()
        native.back().type = <DataType><int>number
        native.back().dims = dims
        native.back().is_optional = is_optional
        native.back().is_ragged = is_ragged
        if reshape is not None:
            shape = reshape
            native.back().reshape = shape


@cython.final
cdef class FusedStep(Executor):
    cdef FusedStepSpec _spec
    cdef bint _has_dynamic_batching
    cdef str _label
    cdef object _warn

    def __init__(self, dict plan, execute, describe, warn, check_names):
        super().__init__(execute, describe, check_names)
        self._label, self._warn = plan["label"], warn
        self._has_dynamic_batching = "dynamic_batching" in plan["config"]
        self._spec.model = plan["model_name"].encode()
        self._spec.signature.max_batch_size = plan["config"]["max_batch_size"]
        put_specs(plan["input_specs"], self._spec.signature.inputs)
        put_specs(plan["output_specs"], self._spec.signature.outputs)
        self._spec.outputs = [name.encode() for name in plan["outputs"]]
        for source, output, name, is_last in plan["inputs"]:
            self._spec.inputs.push_back(FusedInput(source, output.encode(), name.encode(), is_last))

    cdef run_in_batches(self, list requests):
        cdef BatchBuilder batch
        cdef FusedRequest request
        cdef Py_ssize_t i, end, start = 0
        while start < len(requests):
            batch = BatchBuilder(self._spec.signature, self._has_dynamic_batching)
            for i in range(start, len(requests)):
                request = requests[i]
                if not batch.try_add(request._state.item.request.inputs, request._state.rows):
                    break
            end = start + batch.size()
            self.run_and_wait(requests if end - start == len(requests) else requests[start:end])
            start = end

    cdef run_and_wait(self, list batch):
        cdef FusedRequest request
        self._batch.clear()
        for request in batch:
            self._batch.push_back(&request._state.item)
        self.run([request.for_step(self) for request in batch])
        for request in batch:
            request.wait_for_response()


@cython.final
@cython.internal
cdef class FusedRequest(ResponseSink):
    """One request on its way through the steps. It collects each step's response."""

    cdef InferenceRequest _original  # as the server sent it
    cdef FusedRequestState _state
    cdef FusedStep _step  # the current one

    cdef InferenceRequest for_step(self, FusedStep step):
        cdef InferenceRequest request = InferenceRequest.__new__(InferenceRequest)
        request._call = self._original._call
        request._trace_context = self._original._trace_context
        request._context = self._original._context
        request._outputs = step._spec.outputs
        request._inputs, self._original._inputs = self._original._inputs, None
        if request._inputs is None:  # this is not the first step
            request._inputs = take_tensors(self._state.item.request.inputs, True, on_host)
        self._sender = request._sender = new_sender(request._call, request._outputs, False)
        self._sender._sink = self
        self._step = step
        self._state.item.has_response = False
        return request

    cdef record(self, InferenceResponse response, bint is_final):
        cdef Response* native = &self._state.item.response
        try:
            put_response(response, self._sender._outputs, False, self._step._check_names, native[0])
            synchronize_devices()
            self._state.isolate_outputs(memory[0])
        except BaseException:
            native.outputs.clear()
            native.parameters.clear()
            self._sender._has_ended = False
            raise
        self._state.item.has_response = True
        if self._ended is not None:
            self._ended.set()

    cdef wait_for_response(self):
        """Returns at once, unless the model responds through its sender from another thread."""
        cdef BatchItem* item = &self._state.item
        if not item.has_response:
            self._ended = threading.Event()
        while not item.has_response:
            if self.is_dropped():
                fail(self._sender, Code.internal, DROPPED_MESSAGE, item[0])
            elif not self._ended.wait(0.01) and is_cancelled(self._original._call):
                fail(self._sender, Code.cancelled, CANCELLED_MESSAGE, item[0])
        self._sender = None
        self._state.isolate_outputs(memory[0])

    cdef bint advance(self, FusedStep next_step, list steps) except -1:
        """Passes the current step's outputs on. Returns False if the request has failed."""
        cdef Response* native = &self._state.item.response
        cdef vector[pair[string, string]] mismatches
        if native.status.code == Code.ok:
            mismatches = self._state.keep_outputs(self._step._spec)
        for i in range(mismatches.size()):
            self._step._warn(mismatches[i].first.decode(), mismatches[i].second.decode())
        if not self.check(self._step):
            return False
        if is_cancelled(self._original._call):
            put_error(Code.cancelled, CANCELLED_MESSAGE, native[0])
            return False
        return self.check(steps[self._state.prepare_inputs(next_step._spec, memory[0])])

    cdef bint check(self, FusedStep step) except -1:
        """If the request has failed, names `step` in its error and returns False."""
        cdef Status* status = &self._state.item.response.status
        if status.code == Code.ok:
            return True
        status.message = f"step '{step._label}': ".encode() + <bytes>status.message
        return False


def execute_fused(list steps, list requests):
    cdef FusedRequest request
    cdef list everything = []
    for original in requests:
        request = FusedRequest.__new__(FusedRequest)
        request._original = original
        everything.append(request)

    # The server checks and batches the first step's inputs, and checks the last step's outputs.
    cdef FusedStep step = steps[0]
    cdef list active = everything
    step.run_and_wait(active)
    for step in steps[1:]:
        active = [request for request in active if request.advance(step, steps)]
        step.run_in_batches(active)
    for request in active:
        request.check(step)
    return [take_response(request._state.item.response, on_host) for request in everything]
