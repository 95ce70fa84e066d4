# A batch's way through fused steps, each of which is executed as if it had the worker to itself.

from libcpp.optional cimport optional
from libcpp.utility cimport pair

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

    cdef cppclass FusedInput:
        size_t source
        string output
        string input
        cbool is_last_use

    cdef cppclass FusedCall:
        string model
        Signature signature
        cbool batches_requests
        vector[FusedInput] inputs
        vector[string] outputs

    cdef cppclass Passage:
        Request request
        Response response
        uint32_t rows
        size_t enter(const FusedCall&, WorkerMemory&) except +
        cbool can_share_batch(const Passage&, const FusedCall&)
        void isolate_outputs(WorkerMemory&) except +
        vector[pair[string, string]] leave(const FusedCall&) except +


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
cdef class FusedStep:
    cdef FusedCall _call
    cdef str _label
    cdef object _execute
    cdef object _describe
    cdef object _warn
    cdef object _check_names

    def __init__(self, dict plan, execute, describe, warn, check_names):
        self._label, self._execute, self._describe = plan["label"], execute, describe
        self._warn, self._check_names = warn, check_names
        self._call.model = plan["model_name"].encode()
        self._call.signature.max_batch_size = plan["config"]["max_batch_size"]
        self._call.batches_requests = (
            "dynamic_batching" in plan["config"] and self._call.signature.max_batch_size != 0
        )
        put_specs(plan["input_specs"], self._call.signature.inputs)
        put_specs(plan["output_specs"], self._call.signature.outputs)
        self._call.outputs = [name.encode() for name in plan["outputs"]]
        for source, output, name, is_last_use in plan["inputs"]:
            self._call.inputs.resize(self._call.inputs.size() + 1)
            self._call.inputs.back().source = source
            self._call.inputs.back().output = output.encode()
            self._call.inputs.back().input = name.encode()
            self._call.inputs.back().is_last_use = is_last_use

    cdef list batches(self, list relays):
        """In order, and within the model's own limits."""
        cdef list batches = []
        cdef Relay relay, first = None
        cdef size_t rows = 0
        for relay in relays:
            rows += max(relay._passage.rows, 1u)
            if (
                first is None
                or not self._call.batches_requests
                or rows > self._call.signature.max_batch_size
                or not first._passage.can_share_batch(relay._passage, self._call)
            ):
                first, rows = relay, max(relay._passage.rows, 1u)
                batches.append([])
            (<list>batches[-1]).append(relay)
        return batches

    # On return, only the model still refers to the batch's arrays.
    cdef execute(self, list batch):
        cdef Relay relay
        cdef list requests = [relay.request_to(self) for relay in batch]
        try:
            try:
                responses = checked_responses(self._execute(requests), len(batch))
            finally:
                if memory.is_in_child():  # the model forked, and its child came back here
                    _exit(0)
        except Exception as error:
            message = self._describe(error)
            for relay in batch:
                relay.fail(Code.internal, message)
            return
        for i, relay in enumerate(batch):
            try:
                relay.answer(responses[i])
            except Exception as error:
                relay.fail(Code.internal, self._describe(error))
        settle_devices()

    cdef run(self, list batch):
        cdef Relay relay
        self.execute(batch)
        for relay in batch:
            relay.await_answer()


@cython.final
@cython.internal
cdef class Relay(DryRun):
    """Stands in for the server, for one request of the batch, at each step in turn."""

    cdef InferenceRequest _request  # as the server sent it
    cdef Passage _passage
    cdef FusedStep _step  # that has the request
    cdef bint _is_answered

    cdef bint enter(self, FusedStep step, list steps) except -1:
        if is_cancelled(self._request._call):
            put_error(Code.cancelled, "the request was cancelled", self._passage.response)
            return False
        return self.goes_on(steps[self._passage.enter(step._call, memory[0])])

    cdef InferenceRequest request_to(self, FusedStep step):
        cdef InferenceRequest request = InferenceRequest.__new__(InferenceRequest)
        request._call = self._request._call
        request._trace_context = self._request._trace_context
        request._context = self._request._context
        request._outputs = step._call.outputs
        request._inputs, self._request._inputs = self._request._inputs, None
        if request._inputs is None:
            request._inputs = take_tensors(self._passage.request.inputs, True, on_host)
        self._sender = request._sender = new_sender(request._call, request._outputs, False)
        request._sender._rehearsal = self
        self._step = step
        self._is_answered = False
        return request

    cdef put(self, InferenceResponse response):
        cdef InferenceResponseSender sender = self._sender
        put_response(
            response, sender._outputs, False, self._step._check_names, self._passage.response
        )

    cdef close(self):
        cdef InferenceResponseSender sender = self._sender
        sender._has_ended = sender._is_closed = self._is_answered = True

    cdef answer(self, response):
        if response is None:
            return
        check_response(response, self._sender)
        self.put(response)
        self.close()

    cdef fail(self, Code code, str message):
        if not (<InferenceResponseSender>self._sender)._has_ended:
            put_error(code, message, self._passage.response)
            self.close()

    cdef record(self, InferenceResponse response, bint is_final):
        """The model answers through its sender, perhaps on another thread."""
        try:
            self.put(response)
            settle_devices()
            self._passage.isolate_outputs(memory[0])
        except BaseException:
            self._passage.response.outputs.clear()
            self._passage.response.parameters.clear()
            (<InferenceResponseSender>self._sender)._has_ended = False
            raise
        self._is_answered = True
        if self._ended is not None:
            self._ended.set()

    cdef await_answer(self):
        if not self._is_answered:
            self._ended = threading.Event()
        while not self._is_answered:
            if Py_REFCNT(<PyObject*>self._sender) == 1:
                self.fail(Code.internal, "the model dropped the request without a response")
            elif not self._ended.wait(0.01) and is_cancelled(self._request._call):
                self.fail(Code.cancelled, "the request was cancelled")
        self._sender = None
        self._passage.isolate_outputs(memory[0])

    cdef bint goes_on(self, FusedStep step) except -1:
        """If not, its error now names the step."""
        cdef Status* status = &self._passage.response.status
        if status.code == Code.ok:
            return True
        status.message = f"step '{step._label}': ".encode() + <bytes>status.message
        return False

    cdef bint leave(self, FusedStep step) except -1:
        cdef vector[pair[string, string]] departures
        if self._passage.response.status.code == Code.ok:
            departures = self._passage.leave(step._call)
        for i in range(departures.size()):
            step._warn(departures[i].first.decode(), departures[i].second.decode())
        return self.goes_on(step)


def execute_fused(list steps, list requests):
    cdef Relay relay
    cdef list relays = []
    for request in requests:
        relay = Relay.__new__(Relay)
        relay._request = request
        relays.append(relay)

    # The server has checked and batched these for the first step, and presents the last's outputs.
    cdef FusedStep following, step = steps[0]
    cdef list going = relays
    step.run(going)
    for following in steps[1:]:
        going = [relay for relay in going if relay.leave(step) and relay.enter(following, steps)]
        step = following
        for batch in step.batches(going):
            step.run(batch)
    for relay in going:
        relay.goes_on(step)
    return [take_response(relay._passage.response, on_host) for relay in relays]
