"""The workers that each run a run of fused steps, behind one scheduler that has no public name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pyruntime.config.read import to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.ensemble.fusion import Run
from pyruntime.options import RepositoryOptions
from pyruntime.repository import lowering
from pyruntime.repository.catalog import Version
from pyruntime.repository.equipment import equip
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.model_spec import copy_of
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.tasks import all_or_none, off_loop
from pyruntime.supervisor.instances import Instances, installed_backends
from pyruntime.supervisor.placement import seats
from pyruntime.worker.fused_plan import PARAMETER, StepPlan


class FusedInstances(Instances):
    def __init__(
        self, runtime: Runtime, options: RepositoryOptions, run: Run, steps: Sequence[LoadedVersion]
    ) -> None:
        self._run = run
        self._steps = steps  # which keep their files in being
        self._snapshots = [step.instances.snapshot for step in steps if step.instances]
        draft = replace(steps[-1].draft, name=run.label, config=_config(run, steps))
        super().__init__(runtime, options, draft, 1, self._snapshots[-1])

    async def load(self) -> None:
        engine, config = self._runtime.engine, copy_of(self._draft.config)
        self._scheduler = await lowering.scheduler(engine, config, self._number, self._folder)
        self.version = Version(config, self._scheduler)
        await self._find_files()
        equip(engine, self._scheduler, config, self._folder)
        await all_or_none(self._add(seat) for seat in seats(config))

    async def _find_files(self) -> None:
        folders = [await off_loop(snapshot.folder) for snapshot in self._snapshots]
        self._folder = folders[-1]
        plans = [_plan(self._run, at, step, folders[at]) for at, step in enumerate(self._steps)]
        self.version.config.parameters[PARAMETER].string_value = json.dumps(plans)

    def _backend_class(self) -> str:
        return "pyruntime.worker.fused:FusedBackend"


def _config(run: Run, steps: Sequence[LoadedVersion]) -> ModelConfig:
    """It has the first step's inputs and queue, and the last one's outputs."""
    first, last = steps[0].version.config, steps[-1].version.config
    config = ModelConfig(
        name=run.label, max_batch_size=first.max_batch_size, input=first.input, output=last.output
    )
    if first.HasField("dynamic_batching"):
        config.dynamic_batching.CopyFrom(first.dynamic_batching)
    group = config.instance_group.add(name=run.label)
    group.kind, group.count = group.KIND_CPU, min(len(seats(one.version.config)) for one in steps)
    return config


def _plan(run: Run, place: int, step: LoadedVersion, folder: Path) -> StepPlan:
    call, config, wires = run.calls[place], step.version.config, run.wires[place]
    last_uses = {wire[:2]: (at, wire) for at, into in enumerate(run.wires) for wire in into}
    input_specs, output_specs = lowering.specs(config)
    return StepPlan(
        label=call.label,
        backend=installed_backends()[config.backend],
        model_name=call.model,
        version=call.version,
        model_folder=str(folder),
        instance_names=[seat.name for seat in seats(config)],
        config=to_dict(config),
        input_specs=input_specs,
        output_specs=output_specs,
        inputs=[(*wire, last_uses[wire[:2]] == (place, wire)) for wire in wires],
        outputs=list(call.outputs),
    )
