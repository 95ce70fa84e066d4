"""How the built-in backends fail a request without failing the rest of its batch."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from pyruntime._worker import InferenceRequest, InferenceResponse, TritonError
from pyruntime.backends.common import failures

Parsed = TypeVar("Parsed")


class RunError(Exception):
    """A model could not compute these inputs. The client gets the message and the code."""

    def __init__(self, message: str, code: int = TritonError.INTERNAL) -> None:
        super().__init__(message)
        self.code = code

    def response(self) -> InferenceResponse:
        return InferenceResponse(error=TritonError(str(self), self.code))


def bad_request(message: str) -> RunError:
    """For a request that is itself at fault."""
    return RunError(message, TritonError.INVALID_ARG)


def failure_of(error: Exception) -> InferenceResponse:
    """Any exception but a `RunError` is unexpected, so its traceback is logged."""
    if isinstance(error, RunError):
        return error.response()
    failures.report("execute", error)
    return InferenceResponse(error=TritonError(failures.last_line(error)))


def answer_each(
    requests: Sequence[InferenceRequest],
    read: Callable[[InferenceRequest], Parsed],
    key: Callable[[Parsed], Hashable | None],
    run: Callable[[list[Parsed]], list[InferenceResponse]],
    failure: Callable[[Exception], InferenceResponse] = failure_of,
    *,
    may_retry: bool = True,
) -> list[InferenceResponse]:
    """Parses each request with `read`, and calls `run` on each group that has the same `key`.

    A request whose key is None runs alone. If `read` or `run` raises, `failure` makes the response.
    When a group of several fails, each of its requests is retried alone, so `run` must not modify
    them. Retrying is wrong for a model whose failed run may have changed its state: without
    `may_retry`, the whole group gets the error.
    """
    if len(requests) == 1:
        try:
            return run([read(requests[0])])
        except Exception as error:
            return [failure(error)]
    responses: dict[int, InferenceResponse] = {}
    groups: dict[Hashable, dict[int, Parsed]] = {}
    for index, request in enumerate(requests):
        try:
            parsed = read(request)
            shared = key(parsed)
        except Exception as error:
            responses[index] = failure(error)
        else:
            groups.setdefault(index if shared is None else (shared,), {})[index] = parsed
    waiting = list(groups.values())
    for group in waiting:  # retries are appended meanwhile
        try:
            responses.update(zip(group, run(list(group.values())), strict=True))
        except Exception as error:
            if may_retry and len(group) > 1:
                waiting += ({index: parsed} for index, parsed in group.items())
            else:
                responses.update({index: failure(error) for index in group})
    return [responses[index] for index in range(len(requests))]
