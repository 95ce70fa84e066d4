# pb_utils.InferenceResponseSender, with which a model responds at any time and from any thread,
# instead of returning a response from `execute`.

import threading

cdef enum:
    COMPLETE_FINAL = 1


cdef class InferenceResponseSender:
    cdef uint64_t _call  # zero for a warm-up request
    cdef vector[string] _outputs
    cdef bint _is_decoupled
    cdef bint _wants_device_outputs
    cdef bint _has_ended  # the server has had the final response
    cdef bint _is_closed  # the model has sent the final flag
    cdef bint _is_rescheduled  # its request is queued for another `execute`
    cdef ResponseSink _sink  # if set, responses go there instead of to the server

    def send(self, InferenceResponse response=None, flags=0):
        cdef uint32_t bits = flag_bits(flags)
        if bits > COMPLETE_FINAL or (response is None and bits == 0):
            raise TritonModelException(
                "send takes a response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, or both"
            )
        if self._is_closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if not self._is_decoupled and (response is not None) == self._has_ended:
            raise TritonModelException("a model that is not decoupled sends exactly one response")
        if not self._has_ended:
            self.deliver(response, bits == COMPLETE_FINAL or not self._is_decoupled)
        self._is_closed = bits == COMPLETE_FINAL

    def is_cancelled(self):
        return is_cancelled(self._call)

    cdef deliver(self, InferenceResponse response, bint is_final):
        if self._sink is not None:
            self._has_ended = is_final
            return self._sink.record(response, is_final)
        if is_final and self._is_rescheduled:
            raise TritonModelException("a rescheduled request cannot end before its next execute")
        if not has_link():
            raise TritonModelException("a forked process cannot send responses")
        link.pump()
        while not is_final and not link.has_credit(self._call):
            wait_for_server()
        cdef Response native
        native.is_final = is_final
        native.is_empty = response is None
        if response is not None:
            try:
                put_response(
                    response, self._outputs, self._wants_device_outputs, check_output_names, native
                )
            finally:
                synchronize_devices()
        self._has_ended = self._has_ended or is_final
        link.send(self._call, native)
        native.outputs.clear()  # the server may free their blocks, for reuse, while we wait
        flush()

    def __dealloc__(self):
        # Nothing more can be sent, so the request must not stay open.
        cdef Response native
        if self._has_ended or self._call == 0 or not has_link():
            return
        native.is_empty = self._is_decoupled
        if not self._is_decoupled:
            put_error(Code.internal, DROPPED_MESSAGE, native)
        link.send(self._call, native)
        link.pump()


cdef InferenceResponseSender new_sender(uint64_t call, vector[string]& outputs, bint is_decoupled):
    cdef InferenceResponseSender sender = InferenceResponseSender.__new__(InferenceResponseSender)
    sender._call = call
    sender._outputs = outputs
    sender._is_decoupled = is_decoupled
    return sender


def fail_request(InferenceRequest request not None, str message not None):
    cdef InferenceResponseSender sender = request.get_response_sender()
    if not sender._has_ended:
        sender.deliver(InferenceResponse(error=TritonError(message)), True)
    sender._is_closed = True


cdef class ResponseSink:
    """Takes a sender's responses in place of the server. This class keeps only the first error."""

    cdef object _ended  # a threading.Event
    cdef InferenceResponseSender _sender
    cdef str _error

    cdef record(self, InferenceResponse response, bint is_final):
        if self._error is None and response is not None and response._error is not None:
            self._error = response._error._message
        if is_final:
            self._ended.set()

    cdef bint is_dropped(self) noexcept:
        """Whether the model no longer has the sender, and so can send nothing more."""
        return Py_REFCNT(<PyObject*>self._sender) == 1

    def wait(self):
        while not self._ended.wait(0.01) and not self.is_dropped():
            pass
        return self._error


def discard_responses(InferenceRequest request not None, bint is_decoupled=True):
    cdef ResponseSink sink = ResponseSink.__new__(ResponseSink)
    sink._ended = threading.Event()
    sink._sender = request._sender = new_sender(0, request._outputs, is_decoupled)
    request._sender._sink = sink
    return sink
