"""Tells from a TorchScript module's graph whether several threads may run it at once."""

from collections.abc import Iterator
from typing import Any

import torch

# These change the module, or run code that is not in the graph.
_OPAQUE = {
    "prim::SetAttr",
    "prim::CallMethod",
    "prim::CallFunction",
    "prim::PythonOp",
    "prim::fork",
}
_KEPT_BETWEEN_RUNS = {"prim::GetAttr", "prim::Constant"}


def is_stateless(module: Any) -> bool:
    """False if it may write to anything that outlasts a run, or if that cannot be ruled out."""
    try:
        # Freezing a copy drops the branches for training, which do write.
        return _only_reads(torch.jit.freeze(module, optimize_numerics=False).graph)
    except RuntimeError:  # it cannot be frozen, or an operator does not say what it writes
        return False


def _only_reads(graph: Any) -> bool:
    nodes = list(_nodes_in(graph))
    for kind in {node.kind() for node in nodes}:
        # Quantized operators may use one pool of threads for the whole process.
        if kind in _OPAQUE or not kind.startswith(("aten::", "prim::")) or "quantize" in kind:
            return False
    kept = (node for node in nodes if node.kind() in _KEPT_BETWEEN_RUNS)
    has_writers = graph.alias_db().has_writers
    return not any(has_writers(value) for node in kept for value in node.outputs())


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)
