# A worker's life: claim a batch, execute it, answer.

from posix.unistd cimport _exit

import sys


cdef list checked_responses(result, size_t expected):
    if result is None:
        return [None] * expected
    if link.is_decoupled():
        raise TritonModelException("a decoupled model's execute must return None, and use senders")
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


cdef check_response(response, InferenceResponseSender sender):
    if not isinstance(response, InferenceResponse):
        raise TritonModelException(
            f"execute must return a list of InferenceResponse, "
            f"but it holds {type(response).__name__}"
        )
    if sender is not None and sender._has_ended:
        raise TritonModelException("execute returned a response to a request that it had answered")


cdef int exit_status(error) noexcept:
    """Of a Python program that ends with this exception."""
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return (error.code or 0) % 256
    sys.excepthook(type(error), error, error.__traceback__)
    return 1


cdef list execute_batch(execute, list requests):
    global is_executing
    is_executing = True
    try:
        try:
            for i in range(link.batch().size()):
                requests.append(take_request(link.batch()[i]))
        finally:
            link.begin_compute()
        return checked_responses(execute(requests[:]), len(requests))
    except BaseException as error:
        if memory.is_in_child():
            _exit(exit_status(error))
        raise
    finally:
        if memory.is_in_child():  # the model forked, and its child came back here
            _exit(0)
        is_executing = False
        link.end_compute()


cdef answer(InferenceRequest request, response, Assignment& native):
    if request._wants_another_round:
        if response is not None:
            raise TritonModelException("execute must return None for a request that it reschedules")
        return reschedule(request, native)
    if response is None:
        request.get_response_sender()  # which ends the request if the model drops it
        return
    check_response(response, request._sender)
    put_response(
        response,
        native.request.outputs,
        request._wants_device_outputs,
        check_output_names,
        native.response,
    )
    close(request, native)


cdef fail(InferenceRequest request, str message, Assignment& native):
    if request is None or request._sender is None or not request._sender._has_ended:
        put_error(Code.internal, message, native.response)
        close(request, native)


cdef close(InferenceRequest request, Assignment& native):
    """The batch's result answers this request, so no sender may."""
    native.has_response = True
    link.close_call(native.call)
    if request is not None and request._sender is not None:
        request._sender._has_ended = request._sender._is_closed = True


# On return, only the model still refers to the batch's arrays.
cdef run_batch(execute, describe):
    cdef list requests = []
    cdef size_t i
    try:
        responses = execute_batch(execute, requests)
    except Exception as error:
        message = describe(error)
        for i in range(link.batch().size()):
            fail(requests[i] if i < <size_t>len(requests) else None, message, link.batch()[i])
        return settle_devices()
    for i in range(link.batch().size()):
        try:
            answer(requests[i], responses[i], link.batch()[i])
        except Exception as error:
            fail(requests[i], describe(error), link.batch()[i])
    settle_devices()


cdef check_gpu_after_failure():
    """A model that uses CUDA by itself turns a fault into an error, and would do so for ever."""
    cdef size_t i
    for i in range(link.batch().size()):
        if link.batch()[i].response.status.code != Code.ok:
            with nogil:
                exit_if_faulted()
            return


def serve(fds, execute, bint model_writes_inputs, check_names, describe):
    global link, writes_inputs, check_output_names
    check_output_names = check_names
    writes_inputs = model_writes_inputs
    cdef ServerLink* opened = new ServerLink(fds, writes_inputs, devices[0])
    join_pool(&opened.memory())
    link = opened
    link.pump()
    while not link.must_stop():
        if link.claim_batch():
            run_batch(execute, describe)
            check_gpu_after_failure()
            link.finish_batch()
            link.pump()
        elif not link.must_stop():
            await_news()
    flush()
