"""How an ONNX model's configuration is completed, checked and applied."""

import importlib
import sys

import numpy as np
import onnx
import pytest
from config_parameters import parameter
from harness import refusal, serve
from onnx_models import DOUBLE, onnx_model, write_onnx

from pyruntime.backends.base import Instance, LoadError
from pyruntime.backends.onnx.backend import OnnxBackend
from pyruntime.backends.onnx.session import Session
from pyruntime.common.cgroups import usable_cores
from pyruntime.config.read import from_dict, read_config, to_dict

THREE = "(float[n, 3] X) => (float[n, 3] Y) { Y = Neg(X) }"
FIXED = "(float[1, 3] X) => (float[1, 3] Y) { Y = Neg(X) }"
WITH_SEQUENCE = """(float[n, 3] X) => (float[n, 3] Y, seq(float[n, 3]) S) {
    Y = Neg(X)  S = SequenceConstruct(X)
}"""


def tensor(side, name, dims, data_type="FP32", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}\n'


def instance(folder):
    return Instance(folder.name, 1, folder, f"{folder.name}_0", 4)


def load(folder):
    """Load the model in this process, as a worker does, and return its completed configuration."""
    backend = OnnxBackend(instance(folder))
    config = to_dict(from_dict(backend.complete_config(to_dict(read_config(folder)))))
    backend.load(config)
    return config


@pytest.mark.parametrize(
    ("graph", "config", "max_batch_size", "dims", "dynamic"),
    [
        (THREE, None, 4, [3], True),
        (THREE, "max_batch_size: 16", 16, [3], True),
        (THREE, "max_batch_size: 1", 1, [3], False),
        (THREE, tensor("input", "X", [3]), 4, [3], True),
        (THREE, tensor("input", "X", [-1, 3]), 0, [-1, 3], False),
        (THREE, tensor("input", "X", [-1, 3]) + tensor("output", "Y", [-1, 3]), 0, [-1, 3], False),
        (FIXED, None, 0, [1, 3], False),
        (DOUBLE, None, 4, [-1], True),
        ("(float[n] X) => (float[n] Y) { Y = Neg(X) }", None, 4, [1], True),
        ("(float X) => (float Y) { Y = Neg(X) }", None, 0, [1], False),
    ],
)
def test_the_model_file_completes_the_config(
    tmp_path, graph, config, max_batch_size, dims, dynamic
):
    config = load(write_onnx(tmp_path, "m", graph, config))
    assert config["max_batch_size"] == max_batch_size
    assert ("dynamic_batching" in config) == dynamic
    tensors = [(t["name"], t["data_type"], t["dims"]) for t in config["input"] + config["output"]]
    assert tensors == [("X", "TYPE_FP32", dims), ("Y", "TYPE_FP32", dims)]


def test_an_output_that_is_no_tensor_is_left_out_with_a_warning(tmp_path, caplog):
    config = load(write_onnx(tmp_path, "m", WITH_SEQUENCE))
    assert [output["name"] for output in config["output"]] == ["Y"]
    assert "leaving out output 'S', a seq(tensor(float))" in caplog.text


@pytest.mark.parametrize(
    ("graph", "config", "expected"),
    [
        (THREE, tensor("input", "x", [3]), "no input 'x'; its inputs are ['X']"),
        (THREE, tensor("output", "Z", [3]), "no output 'Z'; its outputs are ['Y']"),
        (
            THREE,
            tensor("input", "X", [3], "FP16"),
            "TYPE_FP16 in the configuration, but the model has TYPE_FP32",
        ),
        (THREE, tensor("input", "X", [5]), "the model has [-1, 3]; dims [3] would fit"),
        (THREE, tensor("input", "X", [-1]), "input 'X' has shape [-1, -1] in the configuration"),
        (THREE, tensor("output", "Y", [3, 1, 1]), "output 'Y' has shape [-1, 3, 1, 1]"),
        (
            THREE,
            tensor("input", "X", [3], more="reshape { shape: [3, 1, 1] }"),
            "reshape [3] would fit",
        ),
        (THREE, tensor("input", "X", [3], more="optional: true"), "but the model needs it"),
        (FIXED, "max_batch_size: 8", "shape [1, 3] in the model, and batching needs a variable"),
        (
            FIXED,
            "max_batch_size: 8" + "\n" + tensor("input", "X", [3]) + tensor("output", "Y", [3]),
            "set max_batch_size: 0",
        ),
        (
            "(float[3] X, float[3] B) => (float[3] Y) { Y = Add(X, B) }",
            tensor("input", "X", [3]),
            "lacks input 'B', a tensor(float) of shape [3]",
        ),
        (WITH_SEQUENCE, tensor("output", "S", [3]), "which the protocol cannot carry"),
        ("(string[n] X) => (bfloat16[n] Y) { Y = Cast<to=16>(X) }", "", "cast the output to FP32"),
        (THREE, parameter("intra_op_thread_count", "two"), "'two'; it must be a whole number"),
        (THREE, parameter("execution_mode", "2"), "'execution_mode' is '2'; it must be 0 or 1"),
        (THREE, 'default_model_filename: "net.onnx"', "1/net.onnx; put the model there"),
        (THREE, 'model_operations { op_library_filename: "/no/libops.so" }', "/no/libops.so"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_with_what_would(tmp_path, graph, config, expected):
    with pytest.raises(LoadError) as error:
        load(write_onnx(tmp_path, "m", graph, config))
    assert expected in str(error.value)


def test_a_missing_onnxruntime_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LoadError, match=r"extra 'onnx'.*pip install '\.\[onnx\]'"):
        importlib.reload(sys.modules["pyruntime.backends.onnx"])


def test_settings_reach_the_session(tmp_path):
    config = "optimization { graph { level: -1 } }\n" + "".join(
        parameter(key, value)
        for key, value in {
            "intra_op_thread_count": 3,
            "inter_op_thread_count": 2,
            "execution_mode": 1,
            "enable_mem_arena": "False",
            "enable_mem_pattern": 0,
            "session.use_device_allocator_for_initializers": 1,
            "memory.enable_memory_arena_shrinkage": "cpu:0",
        }.items()
    )
    folder = write_onnx(tmp_path, "m", THREE, config)
    session = Session(to_dict(read_config(folder)), instance(folder))

    options = session.native.get_session_options()
    assert options.graph_optimization_level.name == "ORT_ENABLE_BASIC"
    assert options.execution_mode.name == "ORT_PARALLEL"
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
    assert (options.enable_cpu_mem_arena, options.enable_mem_pattern) == (False, False)
    assert options.get_session_config_entry("session.use_device_allocator_for_initializers") == "1"
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    shrinkage = session.run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage")
    assert shrinkage == "cpu:0"


def test_threads_that_may_spin_stop_when_a_run_ends(tmp_path):
    folder = write_onnx(tmp_path, "m", THREE, parameter("session.intra_op.allow_spinning", 1))
    session = Session(to_dict(read_config(folder)), instance(folder))

    options = session.native.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "1"
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_more_than_two_instances_divide_the_cores(tmp_path):
    def threads(count):
        folder = write_onnx(tmp_path, f"m{count}", THREE, f"instance_group {{ count: {count} }}")
        session = Session(to_dict(read_config(folder)), instance(folder))
        return session.native.get_session_options().intra_op_num_threads

    cores = usable_cores()
    assert [threads(count) for count in (1, 2, 4, 4096)] == [cores, cores, max(1, cores // 2), 1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("onnx")
    write_onnx(repository, "bare", THREE)
    config = 'default_model_filename: "net.onnx" instance_group { count: 2 }\n'
    write_onnx(repository, "renamed", THREE, config + parameter("threads", 2), "net.onnx")

    model = onnx_model("(float[n, 3] X) => (float[n, 3] Y) { Y = Mul(X, W) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(-np.ones(3, np.float32), "W"))
    folder = repository / "external/1/model.onnx"
    folder.mkdir(parents=True)
    onnx.save(model, str(folder / "model.onnx"), save_as_external_data=True, size_threshold=0)
    with serve(repository) as server:
        yield server


@pytest.mark.parametrize("model", ["bare", "renamed", "external"])
def test_a_model_file_alone_renamed_or_in_a_folder_is_served(server, model):
    assert server.infer(model, [[1, 2, 3], [4, 5, 6]])["Y"].tolist() == [[-1, -2, -3], [-4, -5, -6]]
    with server.http_client() as client:
        config = client.get_model_config(model)
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 4)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]


def test_an_unknown_parameter_is_warned_about_once(server):
    assert server.log().count("parameter 'threads' has no effect") == 1


def test_a_file_that_is_no_model_stops_the_server_without_a_traceback(tmp_path):
    path = write_onnx(tmp_path, "m", THREE) / "1/model.onnx"
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    log = refusal(tmp_path)
    assert f"ONNX Runtime cannot load {path}" in log
    assert "Traceback" not in log
