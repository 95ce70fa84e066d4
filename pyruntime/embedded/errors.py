"""What an embedded server raises: one class for each of the protocol's codes."""

from pyruntime import _core
from pyruntime._core import Code


class Error(Exception):
    """The base of all the errors of `Server`."""


class StartError(Error):
    """The server did not start: a model did not load, say, or a port is taken."""


class InvalidArgumentError(Error, ValueError):
    """An option, a request or a model's configuration is wrong."""


class NotFoundError(Error):
    """No such model or version is being served."""


class AlreadyExistsError(Error):
    """A model answered with `TritonError.ALREADY_EXISTS`."""


class UnavailableError(Error):
    """The server is not running or is overloaded, or a queue refused the request."""


class UnsupportedError(Error):
    """The call cannot be made in this way, as when `infer` is given a decoupled model."""


class DeadlineExceededError(Error, TimeoutError):
    """The call's `timeout` has passed."""


class CancelledError(Error):
    """The request was dropped, but not by its caller."""


class InternalError(Error):
    """A model or a step failed."""


_BY_CODE: dict[Code, type[Error]] = {
    Code.INVALID_ARGUMENT: InvalidArgumentError,
    Code.NOT_FOUND: NotFoundError,
    Code.ALREADY_EXISTS: AlreadyExistsError,
    Code.UNAVAILABLE: UnavailableError,
    Code.UNSUPPORTED: UnsupportedError,
    Code.DEADLINE_EXCEEDED: DeadlineExceededError,
    Code.CANCELLED: CancelledError,
}


def public_error(error: _core.Error) -> Error:
    code, message = error.args
    return _BY_CODE.get(code, InternalError)(message)
