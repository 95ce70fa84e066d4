"""Whether an ensemble's joins make sense when some of its steps are decoupled.

A decoupled step gives any number of responses, and the steps after it run once for each. So all
that a step reads must be from one stream: the request, or the responses of one decoupled step.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from pyruntime.config.errors import at
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.ensemble.wiring import Step


def is_decoupled(callees: Iterable[ModelConfig]) -> bool:
    return any(callee.model_transaction_policy.decoupled for callee in callees)


def problems(
    config: ModelConfig, run_order: Iterable[Step], callees: Mapping[Step, ModelConfig]
) -> Iterator[str]:
    # For each tensor, when it comes. Tensors of one stream have the same text.
    streams = {tensor.name: "once for the request" for tensor in config.input}

    def clash(tensors: Iterable[str]) -> str | None:
        examples = {streams[tensor]: tensor for tensor in tensors}
        found = " and ".join(f"{tensor!r} comes {stream}" for stream, tensor in examples.items())
        return f"{found}; pass both through one decoupled step" if len(examples) > 1 else None

    for step in run_order:
        if found := clash(step.inputs.values()):
            yield step.problem(f"{step} joins different streams: {found}", "input_map")
        stream = streams[next(iter(step.inputs.values()))]
        if is_decoupled([callees[step]]):
            stream = f"with each response of {step}"
        streams.update(dict.fromkeys(step.outputs.values(), stream))
    if found := clash(tensor.name for tensor in config.output):
        yield at(f"the outputs are from different streams: {found}", "output")
