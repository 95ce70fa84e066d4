# Iterative sequences: a model asks for a request to be given to it again, in a later batch.

cdef enum:
    RELEASE_ALL = 1
    RELEASE_RESCHEDULE = 2

cdef bint is_iterative = False
# A rescheduled request comes back with the same sender, so a model may keep that.
cdef dict rescheduled_senders = {}  # by call, while the request is queued again


def allow_rescheduling():
    global is_iterative
    is_iterative = True


cdef bint asks_to_reschedule(uint32_t release_flags) except -1:
    if release_flags != RELEASE_ALL and release_flags != RELEASE_RESCHEDULE:
        raise TritonModelException(
            "set_release_flags takes TRITONSERVER_REQUEST_RELEASE_RESCHEDULE or "
            f"TRITONSERVER_REQUEST_RELEASE_ALL, not {release_flags}"
        )
    if release_flags == RELEASE_RESCHEDULE and not is_iterative:
        raise TritonModelException(
            "to reschedule a request, the configuration needs "
            "sequence_batching { iterative_sequence: true }"
        )
    return release_flags == RELEASE_RESCHEDULE


cdef reschedule(InferenceRequest request, BatchItem& native):
    cdef InferenceResponseSender sender = request.get_response_sender()
    if sender._has_ended or is_filler(native.call):
        return
    if link.is_cancelled(native.call):
        put_error(Code.cancelled, CANCELLED_MESSAGE, native.response)
        return close(sender, native)
    native.is_rescheduled = sender._is_rescheduled = True
    rescheduled_senders[native.call] = sender
