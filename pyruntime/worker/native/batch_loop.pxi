# The worker's main loop, which claims a batch, calls the model's `execute`, and sends the
# responses.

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
    """The exit status of a Python program that ends with this exception."""
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return (error.code or 0) % 256
    sys.excepthook(type(error), error, error.__traceback__)
    return 1


cdef fail(InferenceResponseSender sender, Code code, str message, BatchItem& item):
    """Fails a request, unless its sender (which may be None) has already ended it."""
    if sender is None or not sender._has_ended:
        put_error(code, message, item.response)
        close(sender, item)


cdef close(InferenceResponseSender sender, BatchItem& item):
    """Marks `item.response` as the request's response, so that no sender can send another."""
    item.has_response = True
    if sender is not None:
        sender._has_ended = sender._is_closed = True
    if sender is None or sender._sink is None:
        link.close_call(item.call)


@cython.internal
cdef class Executor:
    """Runs batches through one model's `execute`: the worker's own model, or a fused step."""

    cdef object _execute
    cdef object _describe  # logs an exception, and returns the client's message
    cdef object _check_names
    cdef vector[BatchItem*] _batch  # where `run` puts the responses; a subclass fills it

    def __init__(self, execute, describe, check_names):
        self._execute, self._describe, self._check_names = execute, describe, check_names

    cdef before_execute(self, list requests):
        pass

    cdef after_execute(self):
        pass

    cdef run(self, list requests):
        """Fills in the batch's responses, except those that the model leaves to a sender.

        The caller must then drop `requests`, so that only the model refers to their arrays.
        """
        cdef InferenceRequest request
        cdef size_t i, count
        try:
            responses = self.call_model(requests)
        except Exception as error:
            message = self._describe(error)
            count = len(requests)  # less than the batch's size if one could not be read
            for i in range(self._batch.size()):
                sender = (<InferenceRequest>requests[i])._sender if i < count else None
                fail(sender, Code.internal, message, self._batch[i][0])
            return synchronize_devices()
        for i in range(self._batch.size()):
            request = requests[i]
            try:
                self.respond(request, responses[i], self._batch[i][0])
            except Exception as error:
                message = self._describe(error)
                fail(request._sender, Code.internal, message, self._batch[i][0])
        synchronize_devices()

    cdef list call_model(self, list requests):
        try:
            self.before_execute(requests)
            return checked_responses(self._execute(requests[:]), len(requests))
        except BaseException as error:
            if memory.is_in_child():
                _exit(exit_status(error))
            raise
        finally:
            if memory.is_in_child():  # the model forked, and its child came back here
                _exit(0)
            self.after_execute()

    cdef respond(self, InferenceRequest request, response, BatchItem& item):
        if request._reschedules:
            if response is not None:
                raise TritonModelException(
                    "execute must return None for a request that it reschedules"
                )
            return reschedule(request, item)
        if response is None:
            request.get_response_sender()  # which ends the request if the model drops it
            return
        check_response(response, request._sender)
        cdef bint on_device = request._wants_device_outputs
        put_response(response, request._outputs, on_device, self._check_names, item.response)
        close(request._sender, item)


@cython.final
@cython.internal
cdef class ChannelExecutor(Executor):
    """For batches from the server. It reads their requests from the channel, and times them."""

    cdef before_execute(self, list requests):
        global is_executing
        is_executing = True
        self._batch.clear()
        for i in range(link.batch().size()):
            self._batch.push_back(&link.batch()[i])
        try:
            for item in self._batch:
                requests.append(take_request(item[0]))
        finally:
            link.begin_compute()

    cdef after_execute(self):
        global is_executing
        is_executing = False
        link.end_compute()


cdef check_gpu_after_failure():
    """Exits if the GPU has faulted. Otherwise a model that calls CUDA itself would fail forever."""
    cdef size_t i
    for i in range(link.batch().size()):
        if link.batch()[i].response.status.code != Code.ok:
            with nogil:
                exit_if_faulted()
            return


def serve(fds, execute, bint model_writes_inputs, check_names, describe):
    global check_output_names
    check_output_names = check_names
    run_batches(fds, model_writes_inputs, ChannelExecutor(execute, describe, check_names))


def serve_on_thread(fds, execute, bint model_writes_inputs, check_names, describe):
    global thread_state, has_thread_states
    has_thread_states = True
    thread_state = new InstanceState()
    usual_allocator = PyDataMem_GetHandler()
    try:
        run_batches(fds, model_writes_inputs, ChannelExecutor(execute, describe, check_names))
    finally:
        thread_state = NULL
        PyDataMem_SetHandler(usual_allocator)


cdef run_batches(fds, bint model_writes_inputs, Executor model):
    global memory, writes_inputs
    writes_inputs = model_writes_inputs
    current_state().link.reset(new ServerLink(fds, writes_inputs, devices[0]))
    memory = &link.memory()
    install_pool_allocator(current_state())
    link.pump()
    while not link.must_stop():
        if link.claim_batch():
            model.run([])
            check_gpu_after_failure()
            link.finish_batch()
            link.pump()
        elif not link.must_stop():
            wait_for_server()
    flush()
