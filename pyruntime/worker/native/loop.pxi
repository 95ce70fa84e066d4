# A worker's life: claim a job, execute it, answer.

from cpython.exc cimport PyErr_CheckSignals
from posix.unistd cimport _exit


cdef list checked_responses(result, size_t expected):
    if not isinstance(result, (list, tuple)):
        raise TritonModelException(
            f"execute must return a list of InferenceResponse, not {type(result).__name__}"
        )
    if <size_t>len(result) != expected:
        raise TritonModelException(
            f"execute must return one response for each of its {expected} requests, "
            f"not {len(result)}"
        )
    return list(result)


cdef list execute_job(ServerLink* link, execute, bint writes_inputs):
    global is_executing
    cdef size_t count = link.requests().size()
    is_executing = True
    try:
        try:
            requests = [take_request(link.requests()[i], writes_inputs) for i in range(count)]
        finally:
            link.begin_compute()
        return checked_responses(execute(requests), count)
    finally:
        if memory.is_in_child():  # the model forked, and its child came back here
            _exit(0)
        is_executing = False
        link.end_compute()


# On return, only the model still refers to the job's arrays.
cdef run_job(ServerLink* link, execute, bint writes_inputs, describe):
    cdef size_t i
    try:
        responses = execute_job(link, execute, writes_inputs)
    except Exception as error:
        message = describe(error)
        for i in range(link.responses().size()):
            put_error(Code.internal, message, link.responses()[i])
        return
    for i in range(link.responses().size()):
        try:
            response = responses[i]
            if not isinstance(response, InferenceResponse):
                raise TritonModelException(
                    f"execute must return a list of InferenceResponse, "
                    f"but it holds {type(response).__name__}"
                )
            put_response(response, link.requests()[i].outputs, link.responses()[i])
        except Exception as error:
            put_error(Code.internal, describe(error), link.responses()[i])


def serve(fds, execute, bint writes_inputs, describe):
    cdef ServerLink* link = new ServerLink(fds, writes_inputs)
    join_pool(&link.memory())
    cdef Event event = link.poll()
    while event != Event.stop:
        if event == Event.job:
            run_job(link, execute, writes_inputs, describe)
            link.finish_job()
        else:
            with nogil:
                link.sleep()
            PyErr_CheckSignals()
        event = link.poll()
