"""Opens each kind of PyTorch model file as the same thing: a function of numbered arguments."""

from __future__ import annotations

import importlib
import os
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.model_tensors import model_inputs
from pyruntime.backends.common.parameters import Parameters, json_object
from pyruntime.backends.pytorch.statelessness import is_stateless
from pyruntime.backends.pytorch.tensor_mapping import STRINGS, TENSOR, Argument, leaves, path_of
from pyruntime.common.datatypes import CONFIGURED_DTYPES

DATA_TYPES = {torch.bfloat16: "TYPE_BF16"} | {
    getattr(torch, dtype.name): data_type
    for data_type, dtype in CONFIGURED_DTYPES.items()
    if data_type not in ("TYPE_STRING", "TYPE_BF16")
}
_MODEL_FILES = ("model.pt", "model.pt2", "model.py")
_COMPILE = "TORCH_COMPILE_OPTIONAL_PARAMETERS"
_SCRIPT_TYPES = {"Optional[Tensor]": TENSOR, "Optional[List[str]]": STRINGS}

Values = dict[int, Any]  # by index in `arguments`, without the optional ones that are absent


@dataclass(frozen=True)
class Program:
    arguments: list[Argument]
    call: Callable[[Values], Any]
    is_exported: bool = False
    is_thread_safe: bool = False


def open_program(path: Path, config: Config, instance: Instance) -> Program:
    given, device = Parameters.of(config), instance.device
    compile_options = json_object(_COMPILE, given[_COMPILE]) if _COMPILE in given else None
    if path.suffix == ".py":
        return _open_source(path, config, device, compile_options)
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name.partition("/")[2] for name in archive.namelist()]
        if "constants.pkl" in members:
            return _open_script(path, config, instance)
        if any(name.startswith("data/aotinductor/") for name in members):
            return _open_compiled(path, device)
        if "data.pkl" not in members:
            return _open_exported(path, device)
    except zipfile.BadZipFile:
        pass
    except LoadError:
        raise
    except Exception as error:  # PyTorch's errors have no other base in common
        raise LoadError(f"PyTorch cannot load {path}: {error}") from None
    raise LoadError(
        f"{path} is neither TorchScript nor an exported program; write it with torch.jit.save or "
        "torch.export.save. Weights from torch.save need their class in a model.py beside them, "
        'and runtime: "model.py"'
    )


def _open_script(path: Path, config: Config, instance: Instance) -> Program:
    location: str | None = "cpu"
    if instance.device is not None:
        location = f"cuda:{instance.device}"
    elif instance.group(config)["kind"] == "KIND_MODEL" and torch.cuda.is_available():
        location = None  # the weights stay on the device that they were saved from
    module = torch.jit.load(path, map_location=location).eval()
    forward = module.forward
    formals = forward.schema.arguments[1:]  # after self
    is_thread_safe = instance.divides_cores and is_stateless(module)
    if [formal.type.annotation_str for formal in formals] == ["Dict[str, Tensor]"]:
        keys = [tensor["name"] for tensor in model_inputs(config)]
        return Program(
            [Argument(key, optional=True) for key in keys],
            lambda values: forward({keys[position]: value for position, value in values.items()}),
            is_thread_safe=is_thread_safe,
        )

    arguments = []
    absent: dict[str, None] = {}
    for formal in formals:
        takes = formal.type.annotation_str
        if takes.startswith("Optional[") and not formal.has_default_value():
            absent[formal.name] = None
        optional = formal.name in absent or formal.has_default_value()
        arguments.append(Argument(formal.name, _SCRIPT_TYPES.get(takes, takes), optional))

    def call(values: Values) -> Any:
        given = {arguments[position].name: one for position, one in values.items()}
        return forward(**absent | given)

    return Program(arguments, call, is_thread_safe=is_thread_safe)


def _open_exported(path: Path, device: int | None) -> Program:
    with path.open("rb") as file:  # by its name, PyTorch would insist on the suffix .pt2
        exported = torch.export.load(file)
    if device is not None:  # `module.to` would miss the devices that are named inside the graph
        passes = importlib.import_module("torch.export.passes")
        exported = passes.move_to_device_pass(exported, f"cuda:{device}")
    module, spec = exported.module(), exported.call_spec.in_spec
    examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    formals = [
        one.arg for one in exported.graph_signature.input_specs if one.kind.name == "USER_INPUT"
    ]
    arguments = _arguments_in(spec, exported.module_call_graph[0].signature.forward_arg_names or [])
    constants = {}
    for position, formal in enumerate(formals):
        if isinstance(example := examples.get(formal.name), torch.Tensor):
            shape = [size if isinstance(size, int) else -1 for size in example.shape]
            data_type = DATA_TYPES.get(example.dtype, str(example.dtype))
            arguments[position] = replace(arguments[position], data_type=data_type, shape=shape)
        elif hasattr(formal, "value"):  # a constant, fixed at export
            constants[position] = formal.value
            takes = f"only {formal.value!r}"
            arguments[position] = replace(arguments[position], takes=takes, optional=True)
    return Program(arguments, _caller(module, spec, constants), is_exported=True)


def _open_compiled(path: Path, device: int | None) -> Program:
    # Otherwise the compiled code trusts its inputs' shapes, and reads past a smaller one.
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
    load = importlib.import_module("torch._inductor").aoti_load_package
    model = load(str(path))  # on the current GPU, if it was compiled for one
    target = model.get_metadata()["AOTI_DEVICE_KEY"]
    if target != ("cpu" if device is None else "cuda"):
        kind = "KIND_CPU" if target == "cpu" else "KIND_GPU"
        raise LoadError(f"{path} was compiled for {target}, so its instance_group needs {kind}")
    spec = pytree.treespec_loads(model.loader.get_call_spec()[0])
    return Program(_arguments_in(spec, []), _caller(model, spec, {}), is_exported=True)


def _arguments_in(spec: Any, positional_names: list[str]) -> list[Argument]:
    """One for each leaf of an exported call's (args, kwargs), named by its key if it has one."""
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    arguments = {}
    for root, tree in (("ARGS", args), ("KWARGS", kwargs)):
        for keys, position in leaves(tree):
            name = path = path_of(root, keys)
            if isinstance(keys[-1], str):
                name = keys[-1]
            elif len(keys) == 1 and keys[-1] < len(positional_names):
                name = positional_names[keys[-1]]
            arguments[position] = Argument(name, path=path)
    return [arguments[position] for position in range(spec.num_leaves)]


def _caller(model: Any, spec: Any, constants: Values) -> Callable[[Values], Any]:
    positions = range(spec.num_leaves)

    def call(values: Values) -> Any:
        values = constants | values
        args, kwargs = pytree.tree_unflatten([values[position] for position in positions], spec)
        return model(*args, **kwargs)

    return call


def _open_source(path: Path, config: Config, device: int | None, compile_options: Any) -> Program:
    """A file that defines a torch.nn.Module, with its weights beside it if it has any."""
    sys.path.insert(0, str(path.parent))
    classes = [
        value
        for _, value in sorted(vars(importlib.import_module(path.stem)).items())
        if isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and not value.__module__.startswith("torch.")
    ]
    if not classes:
        raise LoadError(
            f"{path}: it must define a subclass of torch.nn.Module; "
            'a TritonPythonModel needs backend: "python"'
        )
    module = classes[0]()
    if (weights := path.with_suffix(".pt")).exists():
        module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    module.eval()
    if device is not None:
        module.to(f"cuda:{device}")
    if compile_options is not None:
        module = torch.compile(module, **compile_options)
    arguments = [Argument(tensor["name"]) for tensor in model_inputs(config)]
    return Program(
        arguments, lambda values: module(*(values[position] for position in sorted(values)))
    )


def model_path(version_folder: Path, config: Config) -> Path:
    names = [config["default_model_filename"]]
    if names[0] == _MODEL_FILES[0]:  # which `backend: "pytorch"` implies, whatever the file is
        # Beside a model.py that the runtime asks for, model.pt holds only the weights.
        names = sorted(_MODEL_FILES, key=lambda name: name != config["runtime"])
    for name in names:
        if (version_folder / name).is_file():
            return Path(version_folder, name)
    raise LoadError(
        f"found no {version_folder / names[0]}; put the model there, or set default_model_filename"
    )
