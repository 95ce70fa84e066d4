"""How a TensorRT model gets its plan and its configuration, or is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from gpu_libraries import is_fake, parameters, reasons, with_libraries, with_stand_ins
from harness import refusal, serve, write_model
from tensorrt_models import DOUBLE, GPU_0, WIDE, events, scratch_env, write_engine

X = np.float32([[1, 2, 3]])
ONE_ROW = "(float[1, 3] X) => (float[1, 3] Y) { Y = Add(X, X) }"
TWO_ROWS = "(float[2, 3] X) => (float[2, 3] Y) { Y = Add(X, X) }"
RESHAPE = "(float[n, 6] X, int64[2] S) => (float[a, b] Y) { Y = Reshape(X, S) }"
TWO_PROFILES = parameters(max_shapes="X:2x3;X:16x3")


@pytest.fixture
def env(gpu_env, tmp_path):
    return with_libraries(gpu_env, "tensorrt", "cupy") | scratch_env(tmp_path)


@pytest.fixture
def fake_env(fake_gpu_env, tmp_path):
    return with_stand_ins(fake_gpu_env, "server") | scratch_env(tmp_path)


def plans(env):
    return sorted(Path(env["XDG_CACHE_HOME"]).rglob("*.plan"))


def config_of(server, model):
    with server.http_client() as client:
        return client.get_model_config(model)


def test_a_plan_is_built_once_outside_the_repository_and_serves_by_itself(env, tmp_path):
    root = tmp_path / "models"
    write_engine(root, "m", DOUBLE, group="instance_group { kind: KIND_GPU gpus: [0] count: 2 }")
    files = sorted(root.rglob("*"))
    with serve(root, env=env) as server:
        assert server.infer("m", X)["Y"].tolist() == [[2, 4, 6]]
        assert server.log().count("building a plan") == 1
    assert sorted(root.rglob("*")) == files

    (plan,) = plans(env)
    (root / "bare/1").mkdir(parents=True)
    shutil.copy(plan, root / "bare/1/model.plan")
    major_minor = (
        ("9.0",) if is_fake(env) else [f"{a}.{b}" for a in range(7, 13) for b in range(10)]
    )
    names = "".join(f'cc_model_filenames {{ key: "{one}" value: "own" }}' for one in major_minor)
    chosen = write_model(root, "chosen", f'backend: "tensorrt" {GPU_0} {names}')
    (chosen / "1").mkdir()
    shutil.copy(plan, chosen / "1/own")
    with serve(root, env=env) as server:
        for model in ("m", "chosen", "bare"):
            assert server.infer(model, X)["Y"].tolist() == [[2, 4, 6]]
        assert "building" not in server.log()
        config = config_of(server, "bare")
    assert (config["platform"], config["max_batch_size"]) == ("tensorrt_plan", 4)
    assert "dynamic_batching" in config
    assert [(one["name"], one["data_type"], one["dims"]) for one in config["input"]] == [
        ("X", "TYPE_FP32", [3])
    ]


def test_the_cache_never_serves_a_stale_or_damaged_plan(fake_env, tmp_path):
    root = tmp_path / "models"

    def answer(graph, config="", **changes):
        write_engine(root, "m", graph, config)
        with serve(root, env=fake_env | changes) as server:
            return server.infer("m", X)["Y"].tolist()

    assert answer(DOUBLE) == [[2, 4, 6]]
    plans(fake_env)[0].write_bytes(b"cut short")
    assert answer(DOUBLE) == [[2, 4, 6]]
    assert answer(DOUBLE.replace("Add", "Mul")) == [[1, 4, 9]]
    options = parameters(precision_mode="FP16", max_workspace_size_bytes=1024)
    assert answer(DOUBLE, options, STAND_IN_TENSORRT="10.3.0") == [[2, 4, 6]]
    builds = [one for one in events(fake_env, "m") if one.startswith("build")]
    assert builds == [*["build TF32 None"] * 3, "build FP16 TF32 1024"]
    assert len(plans(fake_env)) == 3


def test_a_cache_that_cannot_be_written_costs_only_a_warning(fake_env, tmp_path):
    write_engine(tmp_path / "models", "m", DOUBLE)
    (tmp_path / "cache").write_text("a file, and not a folder")
    with serve(tmp_path / "models", env=fake_env) as server:
        assert server.infer("m", X)["Y"].tolist() == [[2, 4, 6]]
        assert "set XDG_CACHE_HOME" in server.log()


def test_the_engine_completes_what_the_configuration_leaves_out(env, tmp_path):
    root = tmp_path / "models"
    write_engine(root, "one_row", ONE_ROW)
    write_engine(root, "two_rows", TWO_ROWS)
    write_engine(root, "named", DOUBLE, 'input { name: "X" } output { name: "Y" }' + TWO_PROFILES)
    first = 'instance_group { kind: KIND_GPU gpus: [0] profile: "0" }'
    write_engine(root, "first", DOUBLE, TWO_PROFILES, first)
    write_engine(root, "unbatched", DOUBLE, 'input { name: "X" dims: [-1, 3] }' + TWO_PROFILES)
    expected = {
        "one_row": (1, [3]),
        "two_rows": (0, [2, 3]),
        "named": (16, [3]),
        "first": (2, [3]),
        "unbatched": (0, [-1, 3]),
    }
    with serve(root, env=env) as server:
        for model, (rows, dims) in expected.items():
            config = config_of(server, model)
            found = (
                config["max_batch_size"],
                config["input"][0]["dims"],
                config["output"][0]["dims"],
            )
            assert found == (rows, dims, dims), model
            x = X.repeat(rows or 2, axis=0)
            np.testing.assert_array_equal(server.infer(model, x)["Y"], 2 * x)


def test_a_model_that_cannot_be_served_is_told_why(fake_env, tmp_path):
    root = tmp_path / "models"
    spec = "optimization { cuda { graphs: true graph_spec { batch_size: 9 } } }"
    cases = {
        "unbounded": (WIDE, "", "'max_shapes', with a value such as 'X:4x64'"),
        "syntax": (WIDE, parameters(max_shapes="X=4,8"), "must be like 'image:8x3x224x224'"),
        "stranger": (WIDE, parameters(max_shapes="Z:4x8"), "the model's inputs are ['X']"),
        "order": (WIDE, parameters(min_shapes="X:9x1", max_shapes="X:4x8"), "be no smaller"),
        "half": (DOUBLE, parameters(precision_mode="FP16"), "export the model in FP16"),
        "rows": (DOUBLE, "max_batch_size: 32" + TWO_PROFILES, "takes at most 16 rows"),
        "type": (
            DOUBLE,
            'input { name: "X" data_type: TYPE_INT32 dims: 3 } max_batch_size: 2',
            "FP32",
        ),
        "spec": (DOUBLE, spec, "a graph_spec has 'X' [9, 3], but profile 0 takes"),
        "shape": (
            RESHAPE,
            "max_batch_size: 2" + parameters(max_shapes="S:6x6"),
            "cannot be batched",
        ),
        "format": (DOUBLE.replace("X", "VECTORIZED"), "", "has the format CHW4"),
        "plugin": (DOUBLE, 'model_operations { op_library_filename: "/no.so" }', "'/no.so'"),
    }
    for name, (graph, config, _) in cases.items():
        write_engine(root, name, graph, config)
    write_engine(root, "profile", DOUBLE, group='instance_group { gpus: [0] profile: "1" }')
    write_engine(root, "cpu", DOUBLE, group="instance_group { kind: KIND_CPU }")
    (write_engine(root, "damaged", DOUBLE) / "1/model.plan").write_bytes(b"nonsense")
    (write_engine(root, "unreadable", DOUBLE) / "1/model.onnx").write_bytes(b"nonsense")
    (write_engine(root, "absent", DOUBLE) / "1/model.onnx").unlink()
    expected = {name: reason for name, (*_, reason) in cases.items()} | {
        "profile": "the engine's profiles are ['0']",
        "cpu": "runs only on a GPU",
        "damaged": "Serialization assertion failed. A plan needs the version of TensorRT",
        "unreadable": "cannot read",
        "absent": "found no",
    }
    with serve(root, "--exit-on-error=false", env=fake_env) as server:
        found = reasons(server)
        assert "Traceback" not in server.log()
    for name, reason in expected.items():
        assert reason in found[name], name


def test_an_engine_that_cannot_be_captured_runs_without_graphs(fake_env, tmp_path):
    root = tmp_path / "models"
    write_engine(root, "uncapturable", DOUBLE, "optimization { cuda { graphs: true } }")
    with serve(root, env=fake_env) as server:
        assert server.infer("uncapturable", X)["Y"].tolist() == [[2, 4, 6]]
        assert "runs without CUDA graphs" in server.log()


def test_an_engine_runs_on_the_gpu_that_its_group_names(fake_env, tmp_path):
    write_engine(tmp_path / "models", "m", DOUBLE, group="instance_group { gpus: [1] }")
    with serve(tmp_path / "models", env=fake_env) as server:
        assert server.infer("m", X)["Y"].tolist() == [[2, 4, 6]]
        (worker,) = server.workers("m_")
        mapped = Path(f"/proc/{worker.pid}/maps").read_text()
    assert "fake-gpu-1" in mapped and "fake-gpu-0" not in mapped


def test_a_machine_without_a_gpu_says_so(tmp_path):
    write_engine(tmp_path, "m", DOUBLE, group="")
    assert "a TensorRT model runs only on a GPU" in refusal(tmp_path)


def test_an_engine_that_looks_across_rows_is_not_batched_unasked(env, tmp_path):
    write_engine(tmp_path / "models", "m", DOUBLE.replace("Add(X, X)", "Softmax <axis = 0> (X)"))
    with serve(tmp_path / "models", env=env) as server:
        assert "dynamic_batching" not in config_of(server, "m")
        assert "a row's 'Y' changes with the other rows" in server.log()
