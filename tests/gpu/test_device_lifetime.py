"""The device pool's bounds, and what becomes of its memory when processes die or are idle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gpu_models import (
    ADD_ONE,
    WHERE,
    DriverLog,
    fake_memory_in,
    kill,
    numbers,
    paused,
    serve_on_gpus,
    worker_named,
    write_step,
)
from harness import X_TO_Y, wait_until, write_chain, write_expression
from tritonclient.utils import InferenceServerException

MB = 1 << 20

STEPS = {
    "first": ADD_ONE,
    "last": ADD_ONE,
    "where": WHERE,
    "slow": f"self.pause(); {ADD_ONE}",
    # Its kernel writes where there is no memory, if the input has three numbers.
    "wild": """
        x = self.on_gpu(tensor)
        y = self.empty(x.shape)
        target = toy.view(_worker.device_view(None, self.gpu, 4096, x.shape, np.float32))
        toy.add(x, 1, target if x.size == 3 else y)
    """,
    # Likewise, but the worker sees only host tensors.
    "private": """
        x = toy.upload(tensor.as_numpy(), self.gpu)
        target = toy.Array(x.shape, device=self.gpu, of=x)
        target.address = 4096 if x.size == 3 else x.address
        y = toy.add(x, 1, target).get()
    """,
    "forker": """
        x = self.on_gpu(tensor)
        if not (child := os.fork()):
            del x, tensor, request
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        y = toy.add(x, 1, x)
    """,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, statements in STEPS.items():
        write_step(root, name, statements)
        write_chain(root, f"to_{name}", ["first", name])
    write_expression(root, "numpy", "x * 2", X_TO_Y + "instance_group { kind: KIND_CPU }")
    write_chain(root, "to_numpy", ["first", "numpy"])
    return root


@pytest.fixture(scope="module")
def server(root, gpu_env):
    with serve_on_gpus(root, env=gpu_env) as server:
        yield server


def resident(server):
    return server.metric("pyruntime_cuda_pool_resident_bytes", device="0")


def time_out(server, model, x, has_arrived):
    """Lets a request pass its deadline, and another if that came too soon on a busy machine."""

    def attempt():
        with pytest.raises(InferenceServerException, match=r"(?i)deadline"):
            server.infer(model, x, client_timeout=0.3)
        return has_arrived()

    wait_until(attempt)


def test_a_tensor_outlives_the_worker_that_made_it(server, root):
    with ThreadPoolExecutor(2) as clients:
        with paused(root, "slow") as arrival:
            blocker = clients.submit(server.infer, "slow", [0])
            arrival()
            # Its input waits in the queue, and no living process has that memory mapped.
            answer = clients.submit(server.infer, "to_slow", numbers(5000))
            wait_until(lambda: server.metric("nv_inference_pending_request_count", model="slow"))
            kill(worker_named(server, "first_0_0"))
            wait_until(lambda: server.metric("pyruntime_worker_restarts", model="first"))
            assert resident(server) > 0
        assert np.array_equal(answer.result()["Y"], numbers(5000) + 2)
        assert blocker.result()["Y"].tolist() == [1]


def test_a_dead_workers_inputs_return_to_the_pool(server, root):
    with ThreadPoolExecutor(1) as clients, paused(root, "slow") as arrival:
        answer = clients.submit(server.infer, "to_slow", numbers(5000))
        worker = arrival()
        assert server.metric("pyruntime_cuda_pool_leased_bytes") >= 20_000
        kill(worker)
        with pytest.raises(InferenceServerException, match="killed by signal 9"):
            answer.result()
    assert server.metric("pyruntime_cuda_pool_leased_bytes") == 0
    assert server.infer("to_slow", [1])["Y"].tolist() == [3]


def test_a_timeout_frees_nothing_until_the_worker_has_finished(server, root):
    with paused(root, "slow"):
        time_out(server, "to_slow", numbers(5000), (root / "slow/pid").read_text)
        assert server.metric("pyruntime_cuda_pool_leased_bytes") >= 20_000
    wait_until(lambda: server.metric("pyruntime_cuda_pool_leased_bytes") == 0)


def test_a_fault_on_the_gpu_fails_its_request_and_replaces_the_worker(server):
    with pytest.raises(InferenceServerException, match="exited with status 1"):
        server.infer("to_wild", [1, 2, 3])
    assert "can no longer use the GPU" in server.log()
    assert server.infer("to_wild", [1, 2])["Y"].tolist() == [3, 4]


def test_a_fault_that_only_the_models_own_library_meets_replaces_the_worker(server):
    with pytest.raises(InferenceServerException, match="exited with status 1"):
        server.infer("private", [1, 2, 3])
    assert server.infer("private", [1, 2])["Y"].tolist() == [2, 3]


def test_a_worker_that_mps_has_cut_off_is_replaced(root, fake_gpu_env):
    env = fake_gpu_env | {"FAKE_GPU_FAULT": "810"}  # CUDA_ERROR_MPS_CLIENT_TERMINATED
    with serve_on_gpus(
        root, "--model-control-mode=explicit", "--load-model=private", env=env
    ) as server:
        with pytest.raises(InferenceServerException, match="exited with status 1"):
            server.infer("private", [1, 2, 3])
        assert server.infer("private", [1, 2])["Y"].tolist() == [2, 3]


def test_a_dead_copy_worker_is_replaced(server):
    assert server.infer("to_numpy", [1])["Y"].tolist() == [4]
    kill(worker_named(server, "gpu-mover"))
    assert server.infer("to_numpy", [2])["Y"].tolist() == [6]


def test_a_request_may_be_given_up_while_its_tensor_is_being_moved(server):
    def since(model):
        return server.statistics(model).execution_count - before[model]

    server.infer("to_numpy", [1])
    before = {model: server.statistics(model).execution_count for model in ("first", "numpy")}
    copy_worker = worker_named(server, "gpu-mover")
    copy_worker.suspend()
    try:
        time_out(server, "to_numpy", [1], lambda: since("first"))
        wait_until(
            lambda: server.statistics("to_numpy").inference_stats.fail.count >= since("first")
        )
    finally:
        copy_worker.resume()
    assert server.infer("to_numpy", [2])["Y"].tolist() == [6]
    assert since("numpy") == 1


def test_no_answer_is_wrong_while_workers_are_being_killed(server):
    victims = dict(enumerate(["first_0_0", "gpu-mover", "last_0_0", "first_0_0", "gpu-mover"], 1))

    def is_answered(n):
        if n % 40 == 0 and n:
            worker_named(server, victims[n // 40]).kill()
        x = numbers(1 + n * 997) + n
        model, expected = ("to_last", x + 2) if n % 2 else ("to_numpy", (x + 1) * 2)
        try:
            y = server.infer(model, x)["Y"]
        except InferenceServerException as error:
            assert "killed by signal 9" in error.message()
            return False
        assert np.array_equal(y, expected)
        return True

    with ThreadPoolExecutor(6) as clients:
        assert sum(clients.map(is_answered, range(240))) > 200


def test_a_models_forked_child_takes_nothing_from_it(server):
    assert server.infer("to_forker", [1, 2])["Y"].tolist() == [3, 4]


def test_the_pool_does_not_grow_under_steady_work(server):
    server.infer("to_last", numbers(MB))
    before = resident(server)
    for _ in range(20):
        server.infer("to_last", numbers(MB))
    assert resident(server) <= before


def test_idle_memory_goes_back_to_the_gpu(server):
    server.infer("to_numpy", numbers(MB))
    assert resident(server) > 0
    wait_until(lambda: resident(server) == 0)
    everyone = [psutil.Process(server.process.pid), *server.family()]
    wait_until(lambda: not any(map(fake_memory_in, everyone)))


def test_a_full_pool_sends_tensors_through_the_host(root, gpu_env):
    flags = f"--cuda-memory-pool-byte-size=0:{8 * MB}", "--model-control-mode=explicit"
    with serve_on_gpus(
        root, *flags, "--load-model=to_where", "--load-model=to_last", env=gpu_env
    ) as server:
        assert server.metric("pyruntime_cuda_pool_limit_bytes", device="0") == 8 * MB
        assert server.infer("to_where", numbers(100))["Y"].tolist() == [0]
        # It fits only once the smaller slab has been given up.
        assert server.infer("to_where", numbers(MB))["Y"].tolist() == [0]
        assert server.infer("to_where", numbers(3 * MB))["Y"].tolist() == [-1]
        with ThreadPoolExecutor(6) as clients:
            sizes = [MB // 8 * n for n in range(1, 19)]
            answers = clients.map(lambda size: server.infer("to_last", numbers(size)), sizes)
            for size, answer in zip(sizes, answers, strict=True):
                assert np.array_equal(answer["Y"], numbers(size) + 2)
        assert resident(server) <= 8 * MB


@pytest.mark.parametrize(("pinned", "kind"), [(64 * MB, "pinned"), (0, "pageable")])
def test_copies_go_through_as_much_pinned_memory_as_is_allowed(
    root, fake_gpu_env, tmp_path, pinned, kind
):
    driver = DriverLog(tmp_path / "log")
    flags = f"--pinned-memory-pool-byte-size={pinned}", "--model-control-mode=explicit"
    env = fake_gpu_env | driver.env
    with serve_on_gpus(root, *flags, "--load-model=to_numpy", env=env) as server:
        x = numbers(2_500_003)
        assert np.array_equal(server.infer("to_numpy", x)["Y"], (x + 1) * 2)
        assert {event.rpartition(" ")[0] for event in driver.events()} == {
            f"upload {kind}",
            f"download {kind}",
        }
        assert server.metric("nv_pinned_memory_pool_used_bytes") == min(pinned, 8 * MB)
        # Neither the server nor a step on the CPU has touched CUDA.
        assert driver.pids() == {worker_named(server, n).pid for n in ("first_0_0", "gpu-mover")}


def test_a_gpu_with_no_room_for_a_slab_still_serves(root, fake_gpu_env):
    env = fake_gpu_env | {"FAKE_GPU_LARGEST_SLAB": "0"}
    with serve_on_gpus(
        root, "--model-control-mode=explicit", "--load-model=to_last", env=env
    ) as server:
        assert server.infer("to_last", [1, 2])["Y"].tolist() == [3, 4]
        assert resident(server) == 0
