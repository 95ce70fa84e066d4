"""Fills in a configuration's defaults and runs the rules on it, before its model loads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from pyruntime.config import support
from pyruntime.config.errors import DeferredCheck, at, refuse
from pyruntime.config.files import version_numbers
from pyruntime.config.formats import ENSEMBLE
from pyruntime.config.rules import backends, general
from pyruntime.config.schema import ModelConfig

# Triton's default number of instances in a group on the CPU, where it is not one.
_DEFAULT_COUNTS = {"onnxruntime": 2, "tensorflow": 2}
_DEFAULT_SEQUENCE_IDLE_US = 1_000_000


def finish_config(
    config: ModelConfig, folder: Path, deferred: Collection[DeferredCheck] = ()
) -> list[str]:
    """Fill in the defaults, refuse what is invalid or unsupported, and return any warnings.

    Problems of the `deferred` kinds are not errors. It may be called again, once a backend has
    added to the configuration.
    """
    warnings: list[str] = []

    def not_deferred(problems: Iterable[str]) -> Iterator[str]:
        for problem in map(at, problems):
            if problem.deferral not in deferred:
                yield problem
            elif problem.deferral is DeferredCheck.MACHINE:
                warnings.append(problem)

    refuse(folder, not_deferred(backends.selection_problems(config)))
    found = list(backends.problems(config))
    fill_defaults(config)
    refuse(
        folder,
        not_deferred(chain(support.refusals(config), found, general.problems(config, folder))),
    )
    warnings += chain(support.warnings(config), backends.warnings(config))
    return [*warnings, *_version_warnings(config, folder)]


def auto_groups(config: ModelConfig) -> dict[int, int]:
    """Before `fill_defaults`: the groups that leave their kind open, and each one's `count`."""
    if not config.instance_group:
        return {0: 0}
    groups = enumerate(config.instance_group)
    return {n: one.count for n, one in groups if one.kind == one.KIND_AUTO and not one.gpus}


def fill_defaults(config: ModelConfig) -> None:
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    if config.platform == ENSEMBLE:
        # Whatever the file says, an ensemble is decoupled only if a step is.
        config.model_transaction_policy.decoupled = False
        return

    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = _DEFAULT_SEQUENCE_IDLE_US
    for owner, field in ((config, "dynamic_batching"), (sequences, "oldest")):
        sizes = getattr(owner, field).preferred_batch_size
        if owner.HasField(field) and config.max_batch_size > 0 and not sizes:
            sizes.append(config.max_batch_size)

    for buffer in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(buffer):
            getattr(config.optimization, buffer).enable = True

    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == group.KIND_AUTO:
            group.kind = group.KIND_GPU if group.gpus else group.KIND_CPU
        if group.count < 1:
            is_gpu = group.kind == group.KIND_GPU
            group.count = 1 if is_gpu else _DEFAULT_COUNTS.get(config.backend, 1)


def _version_warnings(config: ModelConfig, folder: Path) -> Iterator[str]:
    present = version_numbers(folder)
    if present and (missing := set(config.version_policy.specific.versions) - set(present)):
        problem = f"version_policy lists versions that have no folder: {sorted(missing)}"
        yield at(problem, "version_policy")
    for path in sorted(folder.glob("0[0-9]*")):
        if path.is_dir():
            yield f"the folder {path.name!r} is ignored: a version's number has no leading zero"
