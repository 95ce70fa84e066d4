"""Builds the core's models from validated configurations and compiled graphs."""

from __future__ import annotations

import asyncio
import random
from functools import partial
from pathlib import Path

from pyruntime import _core
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.callbacks import make_callback_model
from pyruntime.repository.sequence_options import sequence_options
from pyruntime.worker.fused_plan import Spec

_BACKENDS_OF_TABLES = ("sklearn", "xgboost", "mlserver")


async def scheduler(
    engine: _core.Engine, config: ModelConfig, version: int, folder: Path
) -> _core.Scheduler:
    """Raises ConfigError."""
    if not config.HasField("sequence_batching"):
        return _core.Scheduler(engine, config.name, version, _signature(config), _options(config))
    options = await asyncio.to_thread(sequence_options, config, folder)
    return _core.sequence_scheduler(engine, config.name, version, _signature(config), options)


def router(
    engine: _core.Engine, config: ModelConfig, version: int, graph: ir.Graph
) -> _core.GraphScheduler:
    # An open graph's configuration is only for its metadata.
    signature = (
        _core.Signature(0, [], [], False, True) if graph.is_schemaless else _signature(config)
    )
    signature.takes_loose_elements = True  # each step has its own say
    make_model, seed = partial(make_callback_model, engine), random.getrandbits(64)
    return _core.GraphScheduler(engine, config.name, version, signature, graph, make_model, seed)


def _signature(config: ModelConfig) -> _core.Signature:
    inputs, outputs = ([_core.TensorSpec(*one) for one in side] for side in specs(config))
    is_decoupled = config.model_transaction_policy.decoupled
    is_open = not inputs and not outputs
    signature = _core.Signature(config.max_batch_size, inputs, outputs, is_decoupled, is_open)
    signature.takes_loose_elements = config.backend in _BACKENDS_OF_TABLES
    return signature


def specs(config: ModelConfig) -> tuple[list[Spec], list[Spec]]:
    """The arguments of `TensorSpec`, for each input and for each output."""
    inputs = [_spec(one, one.optional, one.allow_ragged_batch) for one in config.input]
    return inputs, [_spec(one, False, False) for one in config.output]


def _spec(tensor: Message, optional: bool, ragged: bool) -> Spec:
    reshape = list(tensor.reshape.shape) if tensor.HasField("reshape") else None
    return tensor.name, tensor.data_type, list(tensor.dims), reshape, optional, ragged


def _options(config: ModelConfig) -> _core.SchedulerOptions:
    batching = config.dynamic_batching
    options = _core.SchedulerOptions()
    options.batches = config.HasField("dynamic_batching")
    options.preferred_sizes = list(batching.preferred_batch_size)
    options.max_delay_us = batching.max_queue_delay_microseconds
    options.preserves_order = batching.preserve_ordering
    options.priority_levels = batching.priority_levels
    options.default_priority = batching.default_priority_level
    options.default_policy = _policy(batching.default_queue_policy)
    options.policies = {
        level: _policy(policy) for level, policy in batching.priority_queue_policy.items()
    }
    return options


def _policy(policy: Message) -> _core.QueuePolicy:
    return _core.QueuePolicy(
        delays=policy.timeout_action == policy.DELAY,
        timeout_us=policy.default_timeout_microseconds,
        allows_override=policy.allow_timeout_override,
        max_size=policy.max_queue_size,
    )
