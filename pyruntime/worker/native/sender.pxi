# Answering a request apart from `execute`'s result: at any time, and from any thread.

import threading

cdef enum:
    COMPLETE_FINAL = 1


cdef class InferenceResponseSender:
    cdef uint64_t _call  # zero in a rehearsal
    cdef vector[string] _outputs
    cdef bint _is_decoupled
    cdef bint _wants_device_outputs
    cdef bint _has_ended  # the server has had the final response
    cdef bint _is_closed  # the model has sent the final flag
    cdef bint _is_resting  # its request waits for another round
    cdef DryRun _rehearsal

    def send(self, InferenceResponse response=None, flags=0):
        return self.send_checked(response, flag_bits(flags))

    cdef send_checked(self, InferenceResponse response, uint32_t flags):
        if flags > COMPLETE_FINAL or (response is None and flags == 0):
            raise TritonModelException(
                "send takes a response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, or both"
            )
        if self._is_closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if not self._is_decoupled and (response is not None) == self._has_ended:
            raise TritonModelException("a model that is not decoupled sends exactly one response")
        if not self._has_ended:
            self.deliver(response, flags == COMPLETE_FINAL or not self._is_decoupled)
        self._is_closed = flags == COMPLETE_FINAL

    def is_cancelled(self):
        return is_cancelled(self._call)

    cdef deliver(self, InferenceResponse response, bint is_final):
        if self._rehearsal is not None:
            self._has_ended = is_final
            return self._rehearsal.record(response, is_final)
        if is_final and self._is_resting:
            raise TritonModelException("a rescheduled request cannot end before its next execute")
        if not has_link():
            raise TritonModelException("a forked process cannot send responses")
        link.pump()
        while not is_final and not link.has_credit(self._call):
            await_news()
        cdef Response native
        native.is_final = is_final
        native.is_empty = response is None
        if response is not None:
            try:
                put_response(
                    response, self._outputs, self._wants_device_outputs, check_output_names, native
                )
            finally:
                settle_devices()
        self._has_ended = self._has_ended or is_final
        link.send(self._call, native)
        native.outputs.clear()  # the server may free their blocks, for reuse, while we wait
        flush()

    cdef fail(self, str message):
        if not self._has_ended:
            self.deliver(InferenceResponse(error=TritonError(message)), True)
        self._is_closed = True

    def __dealloc__(self):
        # Nothing more can be sent, so the request must not stay open.
        cdef Response native
        if self._has_ended or self._call == 0 or not has_link():
            return
        native.is_empty = self._is_decoupled
        if not self._is_decoupled:
            put_error(Code.internal, "the model dropped the request without a response", native)
        link.send(self._call, native)
        link.pump()


cdef InferenceResponseSender new_sender(uint64_t call, vector[string]& outputs, bint is_decoupled):
    cdef InferenceResponseSender sender = InferenceResponseSender.__new__(InferenceResponseSender)
    sender._call = call
    sender._outputs = outputs
    sender._is_decoupled = is_decoupled
    return sender


def fail_request(InferenceRequest request not None, str message not None):
    request.get_response_sender().fail(message)


cdef class DryRun:
    """Stands in for the server, for a request that no client sent."""

    cdef object _ended
    cdef object _sender
    cdef str _error

    cdef record(self, InferenceResponse response, bint is_final):
        if self._error is None and response is not None and response._error is not None:
            self._error = response._error._message
        if is_final:
            self._ended.set()

    def wait(self):
        # A sender that the model has dropped will send nothing more.
        while not self._ended.wait(0.01) and Py_REFCNT(<PyObject*>self._sender) > 1:
            pass
        return self._error


def rehearsal(InferenceRequest request not None, bint is_decoupled=True):
    cdef DryRun stage = DryRun.__new__(DryRun)
    stage._ended = threading.Event()
    stage._sender = request._sender = new_sender(0, request._outputs, is_decoupled)
    request._sender._rehearsal = stage
    return stage
