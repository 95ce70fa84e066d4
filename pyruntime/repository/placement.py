"""Decides which models run on threads and divide the cores, and which of those share a process.

Any other model has a process for each instance in its `instance_group`, as in Triton.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pyruntime.config import execution_timeout
from pyruntime.config.schema import ModelConfig, parameters_of
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.supervisor import environments
from pyruntime.supervisor.hosts import Host
from pyruntime.supervisor.runtime import Runtime

# The backends that run no user code and release the GIL, and their parameters about threads.
_THREAD_PARAMETERS = {
    "onnxruntime": {
        "intra_op_thread_count",
        "inter_op_thread_count",
        "execution_mode",
        "session.intra_op.allow_spinning",
    },
    "xgboost": {"thread_count"},
    "lightgbm": {"thread_count"},
    "fil": {"cpu_nthread"},
    "pytorch": {
        "INTRA_OP_THREAD_COUNT",
        "NUM_THREADS",
        "INTER_OP_THREAD_COUNT",
        "NUM_INTEROP_THREADS",
        "DISABLE_OPTIMIZED_EXECUTION",  # which PyTorch keeps for each thread
    },
}
_UNSHARED_BACKENDS = {"pytorch"}  # their settings are for a whole process


def runs_on_threads(spec: ModelSpec, config: ModelConfig) -> bool:
    """`config` is the spec's, with its devices chosen."""
    if config.backend not in _THREAD_PARAMETERS or not spec.leaves_count_open:
        return False
    given = parameters_of(config)
    return not (
        _THREAD_PARAMETERS[config.backend] & given.keys()
        or any(group.kind != group.KIND_CPU for group in config.instance_group)
        or config.HasField("sequence_batching")
        or config.model_operations.op_library_filename  # the user's code
        or spec.has_torch_source  # likewise
        or given.get(environments.PARAMETER)
        or execution_timeout.seconds_in(config)  # it kills the process, for one batch's sake
    )


def shared_hosts(
    runtime: Runtime, loading: Mapping[str, ModelSpec], graphs: Iterable[ModelSpec]
) -> dict[str, Host]:
    """The process of each model in `loading` that is to share one with other steps of a graph.

    Only models that load together share, so a reload never disturbs a process that is serving. A
    model of several graphs goes with the first, or else one crash could reach a whole repository.
    """
    free = {
        name
        for name, one in loading.items()
        if one.config
        and one.config.backend not in _UNSHARED_BACKENDS
        and runs_on_threads(one, one.config)
    }
    hosts: dict[str, Host] = {}
    for graph in sorted(graphs, key=lambda one: one.name):
        if len(steps := free.intersection(graph.steps)) > 1:
            hosts |= dict.fromkeys(steps, Host(runtime))
            free -= steps
    return hosts
