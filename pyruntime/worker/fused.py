"""The backend of a worker that runs several steps of an ensemble, for --fuse-steps.

It loads each step's own backend, and `native/fused.pxi` runs each batch through them. See "Fused
steps" in docs/how-to/ensembles.md.
"""

from __future__ import annotations

import functools
import json
import logging
import pkgutil
from pathlib import Path
from typing import ClassVar

from pyruntime import _worker
from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Backend, Config, Instance, LoadError
from pyruntime.worker import failures, fused_imports, output_names
from pyruntime.worker.fused_plan import PARAMETER, StepPlan
from pyruntime.worker.warmup import warm_up

log = logging.getLogger("pyruntime")


class _Model:
    def __init__(self, plan: StepPlan, instance_number: int) -> None:
        self._name = plan["model_name"]
        self._reported: set[str] = set()
        folder, name = Path(plan["model_folder"]), plan["instance_names"][instance_number]
        instance = Instance(self._name, plan["version"], folder, name, 0)
        self.imports = fused_imports.ModelImports(instance)
        self.imports.enter()
        self._backend: Backend = pkgutil.resolve_name(plan["backend"])(instance)
        self._backend.load(plan["config"])
        warm_up(self._backend, plan["config"], instance)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        self.imports.enter()
        return self._backend.execute(requests)

    def warn(self, output: str, problem: str) -> None:
        if output not in self._reported:
            self._reported.add(output)
            log.warning("model %r: output %r %s", self._name, output, problem)

    def unload(self) -> None:
        self.imports.enter()
        try:
            self._backend.unload()
        except Exception as error:
            failures.report(f"unloading {self._name!r}", error)


class FusedBackend:
    writes_inputs: ClassVar[bool] = True

    def __init__(self, instance: Instance) -> None:
        self._instance_number = int(instance.name.rpartition("_")[2])
        self._models: dict[tuple[str, int], _Model] = {}  # steps that call one model share it
        self._steps: list[_worker.FusedStep] = []

    def complete_config(self, config: Config) -> Config:
        return config

    def load(self, config: Config) -> None:
        plans: list[StepPlan] = json.loads(config["parameters"][PARAMETER]["string_value"])
        for plan in plans:
            key = plan["model_name"], plan["version"]
            if key not in self._models:
                self._models[key] = _load(plan, self._instance_number)
            model = self._models[key]
            describe = functools.partial(failures.describe, plan["model_name"])
            check = output_names.name_check(plan["model_name"], plan["config"])
            self._steps.append(_worker.FusedStep(plan, model.execute, describe, model.warn, check))
        fused_imports.leave()
        for model in self._models.values():
            model.imports.check_name_clashes()

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return _worker.execute_fused(self._steps, requests)

    def unload(self) -> None:
        for model in self._models.values():
            model.unload()


def _load(plan: StepPlan, instance_number: int) -> _Model:
    try:
        return _Model(plan, instance_number)
    except LoadError as error:
        raise LoadError(f"step {plan['label']!r}: {error}") from None
    except Exception as error:
        raise RuntimeError(f"step {plan['label']!r}: {type(error).__name__}: {error}") from error
