# pb_utils.TritonError and pb_utils.TritonModelException.

cdef str CANCELLED_MESSAGE = "the request was cancelled"
cdef str DROPPED_MESSAGE = "the model dropped the request without a response"


class TritonModelException(Exception):
    def message(self):
        return str(self)


cdef class TritonError:
    UNKNOWN = <int>Code.unknown
    INTERNAL = <int>Code.internal
    NOT_FOUND = <int>Code.not_found
    INVALID_ARG = <int>Code.invalid_argument
    UNAVAILABLE = <int>Code.unavailable
    UNSUPPORTED = <int>Code.unsupported
    ALREADY_EXISTS = <int>Code.already_exists
    CANCELLED = <int>Code.cancelled

    cdef str _message
    cdef int _code

    def __cinit__(self, message, int code=<int>Code.internal):
        if message is None:
            raise TypeError("TritonError needs a message, not None")
        if not <int>Code.unknown <= code <= <int>Code.cancelled:
            raise TypeError(f"{code} is not one of TritonError's codes, such as INVALID_ARG")
        self._message = message.decode(errors="replace") if type(message) is bytes else str(message)
        self._code = code

    def message(self):
        return self._message

    def code(self):
        return self._code

    def __reduce__(self):
        return TritonError, (self._message, self._code)

    def __repr__(self):
        return f"TritonError({self._message!r}, {self._code})"
