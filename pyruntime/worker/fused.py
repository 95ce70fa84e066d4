"""The backend of a worker that runs several steps of an ensemble, for --fuse-steps.

It loads each step's own backend, and `native/fused.pxi` runs each batch through them. See "Fused
steps" in docs/how-to/ensembles.md.
"""

from __future__ import annotations

import functools
import inspect
import json
import logging
import pkgutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from pyruntime import _worker
from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Backend, Config, Instance, LoadError
from pyruntime.backends.common import failures
from pyruntime.backends.python import pb_utils
from pyruntime.ipc.control import STEPS_PARAMETER, StepPlan
from pyruntime.worker.warmup import warm_up

log = logging.getLogger("pyruntime")

_SHARED_PATH = tuple(sys.path)
_PACKAGE_FOLDERS = tuple(entry for entry in _SHARED_PATH if entry.endswith("-packages"))
_PRELOADED = frozenset(sys.modules)  # as they are in a model's own worker
# joblib keeps one pool of processes in these globals, and a pool has its first user's modules.
_POOL_GLOBALS = {
    "joblib.executor": ["_executor_args"],
    "joblib.externals.loky.reusable_executor": ["_executor", "_executor_kwargs"],
    "loky.reusable_executor": ["_executor", "_executor_kwargs"],
}

# These are not class attributes, because setting one invalidates Python's caches for the class.
_shared = set(sys.modules)  # the modules that have been found to be no model's own
_entered: _ModelImports | None = None
_pool_globals: list[tuple[ModuleType, str]] = []  # those that have been imported


class _Model:
    def __init__(self, plan: StepPlan, instance_number: int) -> None:
        self._name = plan["model_name"]
        self._reported: set[str] = set()
        folder, name = Path(plan["model_folder"]), plan["instance_names"][instance_number]
        instance = Instance(self._name, plan["version"], folder, name, 0)
        self.imports = _ModelImports(instance)
        self.imports.enter()
        step = f"step {plan['label']!r}"
        try:
            self._backend: Backend = pkgutil.resolve_name(plan["backend"])(instance)
            self._backend.load(plan["config"])
            warm_up(self._backend, plan["config"], instance)
        except LoadError as error:
            raise LoadError(f"{step}: {error}") from None
        except Exception as error:
            raise RuntimeError(f"{step}: {type(error).__name__}: {error}") from error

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
        plans: list[StepPlan] = json.loads(config["parameters"][STEPS_PARAMETER]["string_value"])
        for plan in plans:
            key = plan["model_name"], plan["version"]
            if key not in self._models:
                self._models[key] = _Model(plan, self._instance_number)
            model = self._models[key]
            describe = functools.partial(failures.describe, plan["model_name"])
            check = failures.name_check(plan["model_name"], plan["config"])
            self._steps.append(_worker.FusedStep(plan, model.execute, describe, model.warn, check))
        _leave_imports()
        for model in self._models.values():
            model.imports.check_name_clashes()

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return _worker.execute_fused(self._steps, requests)

    def unload(self) -> None:
        for model in self._models.values():
            model.unload()


class _ModelImports:
    """A model's `sys.path` and its own modules, which are installed only while that model runs.

    Fused models share a process, and each may have its own `model.py` and helpers.
    A module is the model's own if it is in the model's folder, or in one that the model adds to the
    path, even briefly. Installed packages are shared, except for joblib's pool of processes.
    """

    def __init__(self, instance: Instance) -> None:
        self._name = instance.model_name
        self._folder = instance.model_folder.resolve()
        self._model_dir = str(instance.version_folder)
        self._path = list(_SHARED_PATH)
        self._modules: dict[str, ModuleType] = {}
        self._pool: dict[tuple[ModuleType, str], object] = {}

    def enter(self) -> None:
        global _entered
        _leave_imports()
        _entered = self
        sys.path = self._path
        sys.modules.update(self._modules)
        for variable in _pool_globals:
            setattr(*variable, self._pool.get(variable))
        pb_utils.set_model_dir(self._model_dir)

    def check_name_clashes(self) -> None:
        """Raises LoadError if a shared module would stand in for one of the model's own."""
        for _, name, _ in pkgutil.iter_modules(_uninstalled(self._path)):
            if name in _PRELOADED or name not in _shared:
                continue
            own = PathFinder.find_spec(name, self._path)
            shared = inspect.getattr_static(sys.modules.get(name), "__spec__", None)
            if own and shared and shared.has_location and own.origin != shared.origin:
                raise LoadError(
                    f"model {self._name!r} has a module {name!r}, but another step has imported "
                    f"{shared.origin} under that name; rename {own.origin}"
                )

    def _leave(self) -> None:
        self._path = sys.path
        if len(sys.modules) != len(_shared) + len(self._modules):
            self._sort_new_modules()
        for name in self._modules:
            sys.modules.pop(name, None)
        for variable in _pool_globals:
            self._pool[variable] = getattr(*variable, None)

    def _sort_new_modules(self) -> None:
        modules = sys.modules.copy()
        added = {Path(entry).resolve() for entry in self._path if entry not in _SHARED_PATH}
        # `torch.hub.load` takes its folder off the path again, but Python remembers searching it.
        searched = {Path(entry).resolve() for entry in _uninstalled(list(sys.path_importer_cache))}
        searched -= {Path(entry).resolve() for entry in _SHARED_PATH}
        own: dict[str, ModuleType] = {}
        for name in sorted(modules.keys() - _shared):
            locations = _locations_of(modules[name])
            folders = added if "." in name else added | searched
            if name.partition(".")[0] in own or any(
                location.parent.resolve() in folders or self._folder in location.resolve().parents
                for location in locations
            ):
                own[name] = modules[name]
        self._modules = own
        _pool_globals[:] = [
            (modules[module], name)
            for module in _POOL_GLOBALS.keys() & modules.keys()
            for name in _POOL_GLOBALS[module]
        ]
        _shared.clear()
        _shared.update(modules.keys() - own.keys())


def _leave_imports() -> None:
    """Leaves only the shared modules in place."""
    global _entered
    if _entered is not None:
        _entered._leave()
    _entered = None


def _uninstalled(folders: list[str]) -> list[str]:
    """Without those that every worker searches, and those within installed packages."""
    unshared = (str(one) for one in folders if one not in _SHARED_PATH)
    return [one for one in unshared if not one.startswith(_PACKAGE_FOLDERS)]


def _locations_of(module: object) -> list[Path]:
    """A package's folders, or a module's file."""
    spec = inspect.getattr_static(module, "__spec__", None)  # which does not load a lazy module
    if folders := getattr(spec, "submodule_search_locations", None):
        return [Path(folder) for folder in folders]
    return [Path(spec.origin)] if spec and getattr(spec, "has_location", False) else []
