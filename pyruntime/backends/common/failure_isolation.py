"""Answers a batch so that a bad request fails alone. Every built-in backend does it this way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from pyruntime._worker import InferenceRequest, InferenceResponse, TritonError
from pyruntime.backends.common.arrays import RunError
from pyruntime.worker import failures

Call = TypeVar("Call")


def failure_of(error: Exception) -> InferenceResponse:
    """Anything but a `RunError` is a surprise, whose traceback is logged."""
    if isinstance(error, RunError):
        return error.response()
    failures.report("execute", error)
    return InferenceResponse(error=TritonError(failures.last_line(error)))


def answer_each(
    requests: Sequence[InferenceRequest],
    read: Callable[[InferenceRequest], Call],
    key: Callable[[Call], Hashable | None],
    run: Callable[[list[Call]], list[InferenceResponse]],
    failure: Callable[[Exception], InferenceResponse] = failure_of,
    *,
    may_repeat: bool = True,
) -> list[InferenceResponse]:
    """Calls with equal keys run together, and one whose key is None runs alone.

    `read` and `run` raise to fail. If several calls fail together, each runs again alone, so `run`
    must leave them as they were. That is wrong for a model whose failed run may have advanced some
    state: without `may_repeat`, they all get the error.
    """
    responses: dict[int, InferenceResponse] = {}
    groups: dict[Hashable, dict[int, Call]] = {}
    for index, request in enumerate(requests):
        try:
            call = read(request)
            shared = key(call) if len(requests) > 1 else None
        except Exception as error:
            responses[index] = failure(error)
        else:
            groups.setdefault(index if shared is None else (shared,), {})[index] = call
    waiting = list(groups.values())
    for group in waiting:  # which grows
        try:
            responses.update(zip(group, run(list(group.values())), strict=True))
        except Exception as error:
            if may_repeat and len(group) > 1:
                waiting += ({index: call} for index, call in group.items())
            else:
                responses.update({index: failure(error) for index in group})
    return [responses[index] for index in range(len(requests))]
