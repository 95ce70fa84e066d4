"""Mapping a configuration's tensors to a PyTorch model, and the errors when that fails.

These run the backend's parts in this process, since each worker takes seconds to import PyTorch.
"""

import importlib
import re
import sys

import numpy as np
import pytest
import torch
from config_parameters import parameter
from harness import write_model
from torch_models import Subtract, config_of, write_exported, write_script

from pyruntime.backends.base import Instance, LoadError
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.pytorch.backend import PyTorchBackend
from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config, to_dict
from pyruntime.config.validation import finish_config

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class Defaults(torch.nn.Module):
    def forward(self, a, b: torch.Tensor | None, scale: float = 2.0):
        return [a * scale if b is None else a - b, a.sum()]


class Modes(torch.nn.Module):
    def forward(self, a):
        return a + 1, torch.tensor([float(torch.is_grad_enabled())])


class Named(torch.nn.Module):
    def forward(self, a):
        return {"minus": -a, "twice": a * 2}


@pytest.fixture(autouse=True)
def _shared_process(monkeypatch):
    monkeypatch.setattr(torch, "set_num_interop_threads", lambda _: None)  # allowed only once


def loading(folder):
    config = read_config(folder)
    finish_config(config, folder)
    name = f"{config.instance_group[0].name}_0"
    return to_dict(config), Instance(folder.name, 1, folder, name, 4)


def run(folder, **values):
    config, instance = loading(folder)
    backend = PyTorchBackend(instance)
    backend.load(config)
    inputs = {name: np.array(value, np.float32, ndmin=1) for name, value in values.items()}
    outputs = backend.run(inputs, [tensor["name"] for tensor in config["output"]])
    return {name: array.item() if array.size == 1 else array for name, array in outputs.items()}


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Subtract(), (torch.ones(1), torch.ones(1)))


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    ("listed", "first", "second"),
    [
        ("b a", "a", "b"),
        ("IN__1 other__0", "other__0", "IN__1"),
        ("P Q", "P", "Q"),
        ("b X__0", "b", "X__0"),
    ],
)
def test_inputs_go_by_argument_name_or_index_or_else_in_order(
    tmp_path, exported, is_exported, listed, first, second
):
    write, model = (write_exported, exported) if is_exported else (write_script, Subtract())
    folder = write(tmp_path, "m", model, config_of(listed, "Y"))
    assert run(folder, **{first: 5, second: 1}) == {"Y": 4}


def test_names_that_the_order_overrules_are_warned_about(tmp_path, caplog):
    run(write_script(tmp_path, "m", Subtract(), config_of("b c", "Y")), b=1, c=1)
    assert "follow no one naming convention" in caplog.text


@pytest.mark.parametrize(
    "expected", [{"SUM__1": 6, "D__0": 4}, {"SUM__1": 6}, {"P": 4, "Q": 6}, {"P__1": 4, "Q": 6}]
)
def test_outputs_go_by_index_or_else_in_order(tmp_path, expected):
    folder = write_script(tmp_path, "m", Subtract(), config_of("a b", " ".join(expected)))
    assert run(folder, a=5, b=1) == expected


def test_a_dicts_outputs_go_by_key(tmp_path):
    folder = write_script(tmp_path, "m", Named(), config_of("a", "twice minus"))
    assert run(folder, a=5) == {"twice": 10, "minus": -5}


def test_an_optional_argument_may_be_left_out(tmp_path):
    optional = 'input { name: "b" data_type: TYPE_FP32 dims: [1] optional: true }'
    folder = write_script(tmp_path, "m", Defaults(), config_of("a", "Y TOTAL") + optional)
    assert run(folder, a=5) == {"Y": 10, "TOTAL": 5}
    assert run(folder, a=5, b=1) == {"Y": 4, "TOTAL": 5}


def test_an_exported_program_batches_over_a_dynamic_axis(tmp_path):
    rows = {0: torch.export.Dim("rows")}
    pair = (torch.ones(2, 1), torch.ones(2, 1))
    program = torch.export.export(Subtract(), pair, dynamic_shapes=(rows, rows))
    config = 'backend: "pytorch" max_batch_size: 4 ' + config_of("a b", "Y", dims=[1])
    folder = write_exported(tmp_path, "m", program, config)
    assert run(folder, a=[[5]], b=[[1]]) == {"Y": 4}
    assert run(folder, a=[[5], [6], [7]], b=[[1]] * 3)["Y"].tolist() == [[4], [5], [6]]


def test_a_traced_model_runs_under_any_file_name(tmp_path):
    config = 'backend: "pytorch" default_model_filename: "net.ts"' + config_of("INPUT__0", "Y")
    folder = write_model(tmp_path, "m", config)
    (folder / "1").mkdir()
    torch.jit.trace(torch.nn.Sequential(torch.nn.ReLU(True)), torch.ones(1)).save(
        folder / "1/net.ts"
    )
    assert run(folder, INPUT__0=-3) == {"Y": 0}


def test_a_module_in_source_is_compiled_with_the_given_options(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"backend\": \"eager\"}")
    config = 'backend: "pytorch" default_model_filename: "tells.py"' + config_of("X", "Y")
    folder = write_model(tmp_path, "m", config + options)
    (folder / "1").mkdir()
    (folder / "1/tells.py").write_text(
        "import torch\n"
        "class Tells(torch.nn.Module):\n"
        "    def forward(self, x): return x + int(torch.compiler.is_compiling())\n"
    )
    assert run(folder, X=1) == {"Y": 2}


@pytest.mark.parametrize("inference_mode", ["true", "false"])
def test_gradients_are_off_in_either_mode(tmp_path, inference_mode):
    config = config_of("a", "Y GRAD") + parameter("INFERENCE_MODE", inference_mode)
    assert run(write_script(tmp_path, "m", Modes(), config), a=1) == {"Y": 2, "GRAD": 0}


def test_parameters_reach_pytorch(tmp_path):
    config = config_of("a b", "Y") + parameter("INTRA_OP_THREAD_COUNT", 3)
    for key in ("ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING", "ENABLE_TENSOR_FUSER"):
        config += parameter(key, "true")
    config += parameter("DISABLE_OPTIMIZED_EXECUTION", "true")
    run(write_script(tmp_path, "m", Subtract(), config), a=1, b=1)
    assert torch.get_num_threads() == 3
    assert not torch._C._get_graph_executor_optimize()


OPTIONAL_B = 'input { name: "b" data_type: TYPE_FP32 dims: [1] optional: true }'
STRING_B = 'input { name: "b" data_type: TYPE_STRING dims: [-1] }'
COUNTS = 'batch_input { source_input: "a" target_name: "N" data_type: TYPE_FP32 }'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("a", "Y"), "no input is the model's argument 'b'; the model takes (a, b)"),
        (config_of("P Q R", "Y"), "input 'R' would be argument 2"),
        (config_of("P__0 Q__0", "Y"), "'P__0' and 'Q__0' are both argument 0"),
        (config_of("a", "Y") + OPTIONAL_B, "'b' is optional in the configuration"),
        (config_of("a", "Y") + STRING_B, "List[str], but the model's argument 'b' takes Tensor"),
        ("max_batch_size: 2 " + config_of("a", "Y") + STRING_B, "only one axis may be variable"),
        (config_of("a", "Y") + COUNTS, "batch_input 'N' must be named the way the inputs are"),
        (config_of("a b", "Y") + parameter("INFERENCE_MODE", "maybe"), "'maybe'; it must be 0"),
        (config_of("a b", "Y") + parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", "x"), "JSON"),
    ],
)
def test_a_configuration_that_cannot_call_the_model_is_refused(tmp_path, config, message):
    with pytest.raises((ConfigError, LoadError), match=re.escape(message)):
        run(write_script(tmp_path, "m", Subtract(), config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("a b", "Y").replace("FP32", "FP64"), "but the model has TYPE_FP32"),
        (config_of("a b", "Y", dims=[2]), "but the model was exported for [1]"),
        (config_of("ARGS[0] ARGS[2]", "Y"), "its inputs are ['ARGS[0]', 'ARGS[1]']"),
        (
            "max_batch_size: 2 " + config_of("a b", "Y", [1]).replace("}", "reshape {} }"),
            "export with dynamic_shapes",
        ),
    ],
)
def test_an_exported_program_is_checked_as_it_loads(tmp_path, exported, config, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        run(write_exported(tmp_path, "m", exported, config))


@pytest.mark.parametrize(
    ("module", "config", "message"),
    [
        (Modes(), config_of("a", "Y__2"), "would be result 2, from 0, but the model returned 2"),
        (Named(), config_of("a", "minsu"), "no output 'minsu', but a dict of ['minus', 'twice']"),
        (
            Modes(),
            config_of("a", "") + config_of("", "Y").replace("FP32", "INT32"),
            "'Y' is TYPE_INT32 in the configuration, but the model returned TYPE_FP32",
        ),
    ],
)
def test_a_result_that_lacks_an_output_fails_the_request(tmp_path, module, config, message):
    with pytest.raises(RunError, match=re.escape(message)):
        run(write_script(tmp_path, "m", module, config), a=1)


def test_a_file_that_is_no_model_says_how_to_write_one(tmp_path):
    folder = write_model(tmp_path, "m", 'backend: "pytorch"' + config_of("a", "Y"))
    (folder / "1").mkdir()
    with pytest.raises(LoadError, match=r"found no .*/1/model\.pt;"):
        run(folder)
    (folder / "1/model.pt").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(LoadError, match="neither TorchScript nor an exported program"):
        run(folder)
    torch.save({"weight": torch.ones(1)}, folder / "1/model.pt")
    with pytest.raises(LoadError, match=r"need their class in a model\.py"):
        run(folder)


def test_a_model_needs_a_configuration(tmp_path):
    with pytest.raises(ConfigError, match="lists its inputs and outputs"):
        loading(write_script(tmp_path, "m", Subtract(), ""))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LoadError, match=re.escape("pip install '.[torch]'")):
        importlib.reload(sys.modules["pyruntime.backends.pytorch"])
