"""Creates the C++ core's schedulers and their options from configurations and compiled graphs."""

import asyncio
import logging
import math
import random
import struct
from functools import partial
from pathlib import Path

from pyruntime import _core
from pyruntime.config.errors import ConfigError
from pyruntime.config.files import INITIAL_STATE_FOLDER
from pyruntime.config.read import read_labels
from pyruntime.config.rules.padding import padding_of
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import DATA_TYPES
from pyruntime.graphs import ir
from pyruntime.graphs.calls import make_callback_model
from pyruntime.ipc.control import Spec

log = logging.getLogger("pyruntime")

_TABULAR_BACKENDS = ("sklearn", "xgboost", "lightgbm", "fil", "mlserver")
_MAX_INITIAL_ELEMENTS = 1 << 28

# The field that gives a control's two values, their type, and how `struct` packs one.
_PAIRS = (
    ("int32_false_true", "TYPE_INT32", "i"),
    ("fp32_false_true", "TYPE_FP32", "f"),
    ("bool_false_true", "TYPE_BOOL", "?"),
)


async def scheduler(
    engine: _core.Engine, config: ModelConfig, version: int, folder: Path
) -> _core.Scheduler:
    """Raises ConfigError."""
    signature = _signature(config)
    if not config.HasField("sequence_batching"):
        batching = config.dynamic_batching if config.HasField("dynamic_batching") else None
        return _core.Scheduler(
            engine, config.name, version, signature, batching, padding_of(config)
        )
    options = await asyncio.to_thread(_sequence_options, config, folder)
    return _core.sequence_scheduler(engine, config.name, version, signature, options)


def graph_scheduler(
    engine: _core.Engine, config: ModelConfig, version: int, graph: ir.Graph
) -> _core.GraphScheduler:
    # A schemaless graph's configuration is only for its metadata.
    signature = _signature(ModelConfig() if graph.is_schemaless else config)
    signature.takes_loose_elements = True  # each step decides for itself
    make_model, seed = partial(make_callback_model, engine), random.getrandbits(64)
    return _core.GraphScheduler(engine, config.name, version, signature, graph, make_model, seed)


def add_labels_and_cache(
    engine: _core.Engine, model: _core.Model, config: ModelConfig, folder: Path
) -> None:
    """Gives a model or graph its outputs' labels, and the response cache. Raises ConfigError."""
    for output, labels in labels_of(config, folder).items():
        model.set_labels(output, labels)
    if config.response_cache.enable and engine.has_cache:
        model.enable_cache()
    elif config.response_cache.enable:
        log.warning(
            "model %r version %d enables response_cache, but the server has none; "
            "start it with --cache-config local,size=BYTES",
            model.name,
            model.version,
        )


def labels_of(config: ModelConfig, folder: Path) -> dict[str, list[bytes]]:
    """By output. Raises ConfigError."""
    labelled = (output for output in config.output if output.label_filename)
    return {output.name: read_labels(folder / output.label_filename) for output in labelled}


def _signature(config: ModelConfig) -> _core.Signature:
    inputs, outputs = ([_core.TensorSpec(*one) for one in side] for side in tensor_specs(config))
    is_decoupled = config.model_transaction_policy.decoupled
    is_schemaless = not inputs and not outputs
    signature = _core.Signature(config.max_batch_size, inputs, outputs, is_decoupled, is_schemaless)
    signature.takes_loose_elements = config.backend in _TABULAR_BACKENDS
    return signature


def tensor_specs(config: ModelConfig) -> tuple[list[Spec], list[Spec]]:
    """The arguments of `TensorSpec`, for each input and for each output."""
    inputs = [_tensor_spec(one, one.optional, one.allow_ragged_batch) for one in config.input]
    outputs = [_tensor_spec(one, False, False) for one in config.output]
    if config.backend == "fil":
        for _, _, dims, reshape, _, _ in outputs:
            if reshape is None:  # as in Triton, its outputs lack their axes of size 1
                dims[:] = [size for size in dims if size != 1]
    return inputs, outputs


def _tensor_spec(tensor: Message, optional: bool, ragged: bool) -> Spec:
    reshape = list(tensor.reshape.shape) if tensor.HasField("reshape") else None
    return tensor.name, tensor.data_type, list(tensor.dims), reshape, optional, ragged


def _sequence_options(config: ModelConfig, folder: Path) -> _core.SequenceOptions:
    """Reads the initial states' files, so it blocks. Raises ConfigError."""
    batching = config.sequence_batching
    slots = batching.oldest.max_candidate_sequences or max(1, config.max_batch_size)
    options = _core.SequenceOptions(batching, slots, joins_states=config.backend != "python")
    for tensor in batching.control_input:
        for control in tensor.control:
            options.add_control(control.kind, tensor.name, *_control_values(control))
    for state in batching.state:
        try:
            _add_state(options, state, folder)
        except (OSError, ValueError) as error:
            where = f"{folder}: sequence_batching: state {state.input_name!r}"
            raise ConfigError(f"{where} cannot be given its first value: {error}") from None
    return options


def _control_values(control: Message) -> tuple[int, bytes, bytes]:
    for field, data_type, code in _PAIRS:
        if pair := getattr(control, field):
            return DATA_TYPES[data_type], struct.pack(code, pair[0]), struct.pack(code, pair[1])
    return control.data_type, b"", b""


def _add_state(options: _core.SequenceOptions, state: Message, folder: Path) -> None:
    dims, data = [1 if size == -1 else size for size in state.dims], None
    for initial in state.initial_state:
        dims = list(initial.dims)
        if initial.data_file:
            data = (folder / INITIAL_STATE_FOLDER / initial.data_file).read_bytes()
    if data is None and math.prod(dims) > _MAX_INITIAL_ELEMENTS:
        raise ValueError(f"dims {dims} are over the limit of {_MAX_INITIAL_ELEMENTS} elements")
    options.add_state(
        state.input_name,
        state.output_name,
        state.data_type,
        list(state.dims),
        dims,
        data,
        state.use_same_buffer_for_input_output,
    )
