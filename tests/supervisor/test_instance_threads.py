"""Models that the server runs on threads: how many, in which process, and what a crash touches."""

import asyncio
import queue
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc
from harness import infer_inputs, is_running, launch, serve, signature, wait_until, write_chain
from onnx_models import onnx_model, write_onnx
from tritonclient.utils import InferenceServerException

import pyruntime
from pyruntime.common.cgroups import usable_cores
from pyruntime.supervisor import instance_threads, worker

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core cannot be divided")

VECTORS = signature()
NEGATE = "(float[n] X) => (float[n] Y) { Y = Neg(X) }"
# It adds 1 to X as many times as X's largest number says.
COUNT = """(float[n] X) => (float[n] Y) {
    largest = ReduceMax <keepdims = 0> (X)
    times = Cast <to = 7> (largest)
    go = Constant <value = bool {1}> ()
    Y = Loop(times, go, X) <body = add (int64 i, bool more, float[n] a) => (bool next, float[n] z) {
        one = Constant <value = float {1}> ()
        next = Identity(more)
        z = Add(a, one)
    }>
}"""
FOREVER = [1e15]
WEIGHTS = np.random.default_rng(0).normal(size=(600, 600)).astype(np.float32)


def write_product(repository, name, config=""):
    """It has enough weights for a lone request to get every core."""
    folder = write_onnx(repository, name, NEGATE, config)
    model = onnx_model("(float[n, 600] X) => (float[n, 600] Y) { Y = MatMul(X, W) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "W"))
    onnx.save(model, folder / "1/model.onnx")


def instance_names(process, model):
    """Those of the model's that the process's threads have, apart from its main one."""
    try:
        threads = (one for one in process.threads() if one.id != process.pid)
        names = {Path(f"/proc/{one.id}/comm").read_text() for one in threads}
    except (OSError, psutil.NoSuchProcess):  # it has ended, or one of its threads has
        return instance_names(process, model) if is_running(process) else set()
    return {name for name in names if name.startswith(f"{model}_")}


def processes_of(server, model):
    return [one for one in server.family() if instance_names(one, model)]


def instances(server, model):
    return server.metric("pyruntime_model_instances_running", model=model)


def wait_until_busy(process):
    before = process.cpu_times().user
    wait_until(lambda: process.cpu_times().user > before + 0.1)


def start_endless_run(server, clients, model):
    (process,) = processes_of(server, model)
    running = clients.submit(server.infer, model, FOREVER)
    wait_until_busy(process)
    return process, running


def test_only_a_model_that_leaves_it_to_the_server_has_one_process(tmp_path):
    def parameter(key):
        return f'parameters {{ key: "{key}" value {{ string_value: "1" }} }}'

    configs = {
        "open": "",
        "cpu": "instance_group { kind: KIND_CPU }",
        "counted": "instance_group { count: 2 }",
        "threads": parameter("intra_op_thread_count"),
        "timed": parameter("EXECUTION_TIMEOUT_SECONDS"),
    }
    for name, config in configs.items():
        write_onnx(tmp_path, name, NEGATE, VECTORS + config)
    with serve(tmp_path) as server, server.http_client() as client:
        counts = {name: len(server.workers(name)) for name in configs}
        assert counts == {"open": 1, "cpu": 1, "counted": 2, "threads": 2, "timed": 2}
        for name in configs:
            assert server.infer(name, [1, 2])["Y"].tolist() == [-1, -2]
            assert client.get_model_config(name)["instance_group"][0]["count"] == 2


@needs_two_cores
def test_a_request_behind_a_long_one_gets_a_thread_and_a_crash_fails_only_what_ran(tmp_path):
    write_onnx(tmp_path, "count", COUNT, VECTORS)
    with serve(tmp_path) as server, ThreadPoolExecutor() as clients:
        assert instances(server, "count") == 1
        process, running = start_endless_run(server, clients, "count")
        assert server.infer("count", [3])["Y"].tolist() == [6]
        assert (instances(server, "count"), server.workers("count")) == (2, [process])

        process.kill()
        with pytest.raises(InferenceServerException, match="killed by signal 9"):
            running.result()
        assert server.infer("count", [2])["Y"].tolist() == [4]
        assert server.metric("pyruntime_worker_restarts", model="count") == 1
        assert instances(server, "count") == server.metric("pyruntime_model_instances") == 1


@needs_two_cores
def test_threads_come_and_go_with_the_load_and_lose_no_request(tmp_path, monkeypatch):
    monkeypatch.setattr(instance_threads, "_REVIEW_S", 0.05)
    write_onnx(tmp_path, "count", COUNT, VECTORS)

    def threads():
        children = psutil.Process().children(recursive=True)
        return max(len(instance_names(one, "count")) for one in children)

    def has_grown():
        x = np.full(5000, 3000, np.float32)  # it passes through the pool
        for response in clients.map(lambda _: server.infer("count", {"X": x}), range(8)):
            assert (response["Y"] == 6000).all()
        return threads() > 1

    with pyruntime.Server(model_repository=tmp_path) as server, ThreadPoolExecutor(4) as clients:
        for _ in range(3):
            wait_until(has_grown)
            wait_until(lambda: threads() == 1)


@needs_two_cores
def test_answers_are_right_alone_and_under_load_with_one_copy_of_the_weights(tmp_path):
    write_product(tmp_path, "product", "max_batch_size: 500 dynamic_batching {}")

    def check(seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=(random.choice([1, 30, 500]), 600)).astype(np.float32)
        np.testing.assert_allclose(server.infer("product", {"X": x})["Y"], x @ WEIGHTS, atol=1e-3)

    with serve(tmp_path) as server, ThreadPoolExecutor(8) as clients:
        (process,) = server.workers("product")
        idle = process.num_threads()
        check(0)
        assert process.num_threads() == idle + usable_cores() - 1
        list(clients.map(check, range(60)))
        (weights,) = (one for one in process.memory_maps() if one.path.endswith(".weights"))
        assert weights.anonymous == 0
    assert not Path(weights.path).exists()


@needs_two_cores
def test_a_model_serves_on_when_its_temporary_files_have_been_removed(tmp_path):
    write_product(tmp_path / "models", "product")
    (temporary := tmp_path / "tmp").mkdir()
    with serve(tmp_path / "models", env={"TMPDIR": str(temporary)}) as server:
        next(temporary.rglob("*.weights")).unlink()
        x = np.ones((1, 600), np.float32)
        np.testing.assert_allclose(server.infer("product", {"X": x})["Y"], x @ WEIGHTS, atol=1e-3)
        assert "runs stay on one core" in server.log()


@pytest.fixture
def chain(tmp_path):
    write_onnx(tmp_path, "count", COUNT, VECTORS)
    write_onnx(tmp_path, "negate", NEGATE, VECTORS)
    write_onnx(tmp_path, "other", NEGATE, VECTORS)
    write_chain(tmp_path, "chain", ["count", "negate"])
    with serve(tmp_path, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


def test_steps_share_a_process_and_keep_their_own_statistics(chain):
    assert processes_of(chain, "count") == processes_of(chain, "negate")
    assert processes_of(chain, "count") != processes_of(chain, "other")
    large = np.ones(100_000, np.float32)
    assert (chain.infer("chain", large)["Y"] == -2).all()
    assert chain.infer("negate", [1])["Y"].tolist() == [-1]
    counts = [chain.statistics(name).execution_count for name in ("count", "negate")]
    assert counts == [1, 2]


def test_steps_are_split_up_after_their_process_has_crashed(chain):
    with ThreadPoolExecutor() as clients:
        process, running = start_endless_run(chain, clients, "count")
        assert chain.infer("negate", [1])["Y"].tolist() == [-1]
        process.kill()
        with pytest.raises(InferenceServerException, match="model 'count' was killed"):
            running.result()
    assert chain.infer("chain", [2])["Y"].tolist() == [-4]
    assert len({*processes_of(chain, "count"), *processes_of(chain, "negate")}) == 2


@needs_two_cores
def test_a_quick_step_leaves_the_shared_process_under_load_and_loses_no_request(chain):
    def has_left():
        answers = queue.SimpleQueue()
        for _ in range(1000):
            client.async_infer("count", inputs, lambda result, error: answers.put(error or result))
        assert all(answers.get().as_numpy("Y").tolist() == [200] for _ in range(1000))
        return shared not in processes_of(chain, "count")

    (shared,) = processes_of(chain, "count")
    inputs = infer_inputs(tritonclient.grpc, {"X": np.float32([100])})
    with chain.grpc_client() as client:
        wait_until(has_left)
    assert processes_of(chain, "negate") == [shared]
    assert chain.metric("pyruntime_worker_restarts") == 0

    processes_of(chain, "count")[0].kill()
    wait_until(lambda: chain.metric("pyruntime_worker_restarts") == 1)
    assert chain.infer("chain", [2])["Y"].tolist() == [-4]


def test_a_step_reloads_and_unloads_without_its_neighbour(chain, tmp_path):
    (shared,) = processes_of(chain, "count")
    descriptors = shared.num_fds()
    chain.infer("chain", np.ones(100_000, np.float32))
    same = onnx_model("(float[n] X) => (float[n] Y) { Y = Identity(X) }")
    onnx.save(same, tmp_path / "negate/1/model.onnx")
    with chain.grpc_client() as client:
        client.load_model("negate")
        assert chain.infer("chain", [2])["Y"].tolist() == [4]
        wait_until(lambda: shared not in processes_of(chain, "negate"))
        assert processes_of(chain, "count") == [shared]
        assert shared.num_fds() < descriptors

        client.unload_model("count")
        wait_until(lambda: not psutil.pid_exists(shared.pid))
        assert chain.infer("negate", [2])["Y"].tolist() == [2]


def test_a_step_that_cannot_load_leaves_its_neighbour_serving(tmp_path):
    write_onnx(tmp_path, "negate", NEGATE, VECTORS)
    (write_onnx(tmp_path, "broken", NEGATE, VECTORS) / "1/model.onnx").write_text("no model")
    write_chain(tmp_path, "chain", ["negate", "broken"])
    with serve(tmp_path, "--exit-on-error=false") as server:
        assert server.infer("negate", [1])["Y"].tolist() == [-1]
        with pytest.raises(InferenceServerException, match="ONNX Runtime cannot load"):
            server.infer("broken", [1])


def test_steps_whose_process_crashes_while_they_load_are_loaded_apart(tmp_path):
    warmup = """model_warmup { name: "w" batch_size: 1 inputs {
        key: "X" value { data_type: TYPE_FP32 dims: [1] input_data_file: "x" } } }"""
    (data := write_onnx(tmp_path, "count", COUNT, VECTORS + warmup) / "warmup").mkdir()
    np.float32(FOREVER).tofile(data / "x")
    write_onnx(tmp_path, "negate", NEGATE, VECTORS)
    write_chain(tmp_path, "chain", ["count", "negate"])
    with launch(tmp_path) as server:
        wait_until(lambda: "loaded 'negate'" in server.log())
        (shared,) = processes_of(server, "count")
        wait_until_busy(shared)
        np.float32([1]).tofile(data / "x")
        shared.kill()
        wait_until(lambda: server.has_started() and server.is_ready("chain"))
        assert server.infer("chain", [2])["Y"].tolist() == [-4]
        assert len({*processes_of(server, "count"), *processes_of(server, "negate")}) == 2


def embedded_processes_of(model):
    children = psutil.Process().children(recursive=True)
    return [one for one in children if instance_names(one, model)]


def abandon_endless_run(server, model):
    """Returns the process that goes on with it."""
    (process,) = embedded_processes_of(model)

    async def abandon():
        running = asyncio.create_task(server.async_infer(model, {"X": np.float32(FOREVER)}))
        await asyncio.to_thread(wait_until_busy, process)
        running.cancel()

    asyncio.run(abandon())
    return process


def test_a_step_moves_out_before_its_hung_neighbour_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(worker.HangLimit, "seconds", 0.3)
    write_onnx(tmp_path, "count", COUNT, VECTORS)
    write_onnx(tmp_path, "negate", NEGATE, VECTORS)
    write_chain(tmp_path, "chain", ["count", "negate"])
    with pyruntime.Server(model_repository=tmp_path) as server:
        shared = abandon_endless_run(server, "count")

        def has_been_killed():
            assert server.is_ready("negate")
            assert server.infer("negate", {"X": np.float32([1])})["Y"].tolist() == [-1]
            return not is_running(shared)

        wait_until(has_been_killed)
        assert server.infer("chain", {"X": np.float32([2])})["Y"].tolist() == [-4]
        restarts = re.findall(r'worker_restarts_total{model="(\w+)".* 1', server.metrics())
        assert restarts == ["count"]


def test_an_unload_kills_a_process_that_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_LEAST_TIME_TO_UNLOAD_S", 0)
    write_onnx(tmp_path, "count", COUNT, VECTORS)
    options = {"model_control_mode": "explicit", "exit_timeout_secs": 1}
    with pyruntime.Server(model_repository=tmp_path, **options) as server:
        server.load("count")
        (process,) = embedded_processes_of("count")
        process.suspend()
        server.unload("count")
        wait_until(lambda: not is_running(process))


@needs_two_cores
def test_a_models_sessions_draw_different_random_numbers(tmp_path):
    folder = write_onnx(tmp_path, "noise", NEGATE, "max_batch_size: 200")
    model = onnx_model("""(float[n, 600] X) => (float[n, 600] Y) {
        product = MatMul(X, W)
        noise = RandomUniformLike(X)
        Y = Add(product, noise)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "W"))
    onnx.save(model, folder / "1/model.onnx")

    def draw(_):
        return server.infer("noise", {"X": np.zeros((200, 600), np.float32)})["Y"][0].tobytes()

    with serve(tmp_path) as server, ThreadPoolExecutor(8) as clients:
        draws = [*map(draw, range(3)), *clients.map(draw, range(60))]
    assert len(set(draws)) == len(draws)


@needs_two_cores
def test_a_request_may_override_an_initializer(tmp_path):
    config = """
        input { name: "X" data_type: TYPE_FP32 dims: [1, 600] }
        input { name: "W" data_type: TYPE_FP32 dims: [600, 600] optional: true }
        output { name: "Y" data_type: TYPE_FP32 dims: [1, 600] }"""
    folder = write_onnx(tmp_path, "product", NEGATE, config)
    model = onnx_model(
        "(float[1, 600] X, float[600, 600] W) => (float[1, 600] Y) { Y = MatMul(X, W) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "W"))
    onnx.save(model, folder / "1/model.onnx")
    x = np.ones((1, 600), np.float32)
    with serve(tmp_path) as server:
        for given in ({}, {"W": -WEIGHTS}, {}):
            found = server.infer("product", {"X": x, **given})["Y"]
            np.testing.assert_allclose(found, x @ given.get("W", WEIGHTS), atol=1e-3)
