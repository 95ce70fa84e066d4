# The channel to the server, which any of the model's threads may use while it holds the GIL.

from cpython.exc cimport PyErr_CheckSignals

cdef ServerLink* link = NULL  # once the model has loaded
# See worker/outputs.py. None if the model declares no tensors, so all that it gives is sent.
cdef object check_output_names = None


cdef bint has_link() noexcept:
    return link != NULL and not memory.is_in_child()


cdef int await_news() except -1:
    """Sleep until the server may have said something, and take it in."""
    cdef Nap nap = link.prepare_sleep()
    with nogil:
        link.sleep(nap)
    link.end_sleep(nap)
    PyErr_CheckSignals()
    link.pump()
    return 0


cdef int flush() except -1:
    link.pump()
    while not link.is_flushed():
        await_news()
    return 0


cdef bint is_cancelled(uint64_t call) except -1:
    if not has_link():
        return False
    link.pump()
    return link.is_cancelled(call)
