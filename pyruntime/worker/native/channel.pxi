# The worker's channel to the server. Any of the model's threads may use it while it holds the GIL.

from cpython.exc cimport PyErr_CheckSignals

# See backends/common/failures.py. None for a schemaless model, all of whose outputs are sent.
cdef object check_output_names = None


cdef bint has_link() noexcept:
    return link != NULL and not memory.is_in_child()


cdef int wait_for_server() except -1:
    """Sleeps until the server may have sent a message, and handles any that it has."""
    cdef SleepPlan plan = link.prepare_sleep()
    with nogil:
        link.sleep(plan)
    link.end_sleep(plan)
    PyErr_CheckSignals()
    link.pump()
    return 0


cdef int flush() except -1:
    link.pump()
    while not link.is_flushed():
        wait_for_server()
    return 0


def core_share(uint32_t cores):
    cdef CoreReport report
    if link != NULL:
        report = link.core_report()
    return report.share_of(cores), not report.is_contended


cdef bint is_cancelled(uint64_t call) except -1:
    if not has_link():
        return False
    link.pump()
    return link.is_cancelled(call)
