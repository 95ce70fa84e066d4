"""Tensors between steps on a GPU: what is copied, and that zero copy never shows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_models import (
    ADD_ONE,
    ADD_TEN_IN_PLACE,
    WHERE,
    copied,
    numbers,
    serve_on_gpus,
    write_executor,
    write_step,
)
from harness import X_TO_Y, write_chain, write_ensemble, write_expression

SIZES = [1, 256, 1_500_001]

STEPS = {
    "first": ADD_ONE,
    "middle": ADD_ONE,
    "last": ADD_ONE,
    "where": WHERE,
    "in_place": ADD_TEN_IN_PLACE,
    "own_memory": "x = self.on_gpu(tensor); y = toy.add(x, 100, toy.Array(x.shape))",
    "tail": "y = _worker.device_array_of(tensor)[1:]",
    "reuser": """
        self.kept = self.kept or self.empty(tensor.shape())
        y = toy.add(self.on_gpu(tensor), 1, self.kept)
    """,
    # Answers with the input of the request before.
    "hoarder": "y, self.kept = self.kept or self.on_gpu(tensor), self.on_gpu(tensor)",
    # A temporary is dropped while the kernel that reads it is still queued.
    "temporaries": """
        y = self.on_gpu(tensor)
        for _ in range(5):
            y = toy.add(y, 1, self.empty(y.shape))
            self.empty(y.shape).set(np.zeros(y.shape, np.float32))
    """,
}

# One array for the whole batch, of which each request gets its rows.
BATCHED = """
inputs = [_worker.device_array_of(request.inputs()[0]) for request in requests]
whole = _worker.device_empty(self.gpu, (len(inputs), inputs[0].shape[1]), np.float32)
_worker.gather(inputs, whole)
toy.add(toy.view(whole), 1, toy.view(whole))
rows = [pb_utils.Tensor("Y", whole[i : i + 1]) for i in range(len(inputs))]
return [pb_utils.InferenceResponse([one]) for one in rows]
"""
BATCHES = X_TO_Y + "max_batch_size: 4\n"

TWO_OUTPUTS = X_TO_Y + 'output { name: "Z" data_type: TYPE_FP32 dims: [-1] }'


@pytest.fixture(scope="module")
def server(tmp_path_factory, gpu_env):
    root = tmp_path_factory.mktemp("models")
    for name, statements in STEPS.items():
        write_step(root, name, statements)
        write_chain(root, f"via_{name}", ["first", name, "last"])
    write_expression(root, "numpy", "x * 2")
    write_chain(root, "via_numpy", ["first", "numpy", "last"])
    write_chain(root, "ends_in_where", ["first", "where"])
    write_chain(root, "ends_in_nothing", ["first", "tail", "where"])
    write_chain(root, "nested", ["via_middle", "via_middle"])
    forks = [
        ("first", {"X": "X"}, {"Y": "t"}),
        ("in_place", {"X": "t"}, {"Y": "Y"}),
    ]
    write_ensemble(root, "forked", [*forks, ("last", {"X": "t"}, {"Y": "Z"})], TWO_OUTPUTS)
    write_ensemble(root, "tapped", [*forks, ("last", {"X": "Y"}, {"Y": "Z"})], TWO_OUTPUTS)
    write_step(root, "row", ADD_ONE, BATCHES)
    write_step(root, "row_in_place", ADD_TEN_IN_PLACE, BATCHES)
    waits = "dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    write_executor(root, "batched", BATCHED, BATCHES + waits)
    write_chain(root, "via_batched", ["row", "batched", "row_in_place"], BATCHES)
    with serve_on_gpus(root, env=gpu_env) as server:
        yield server


def copies_of(server, model, x, step):
    before = copied(server, step)
    y = server.infer(model, x)["Y"]
    return y, copied(server, step) - before


@pytest.mark.parametrize("size", SIZES)
def test_a_client_on_the_host_is_answered_from_the_gpu(server, size):
    assert np.array_equal(server.infer("first", numbers(size))["Y"], numbers(size) + 1)


def test_an_empty_tensor_goes_on_from_the_host(server):
    assert server.infer("ends_in_nothing", [1])["Y"].tolist() == [-1]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("step", "added"), [("middle", 3), ("in_place", 12)])
def test_a_step_between_two_on_the_gpu_copies_nothing(server, size, step, added):
    y, copies = copies_of(server, f"via_{step}", numbers(size), step)
    assert np.array_equal(y, numbers(size) + added)
    assert copies == 0


def test_the_next_step_finds_its_input_on_the_gpu(server):
    assert server.infer("ends_in_where", [1])["Y"].tolist() == [0]


def test_a_tensor_stays_on_the_gpu_from_one_ensemble_to_the_next(server):
    def all_copies(model, expected):
        before = server.metric("pyruntime_copied_bytes")
        assert server.infer(model, [1, 2])["Y"].tolist() == expected
        return server.metric("pyruntime_copied_bytes") - before

    assert all_copies("nested", [7, 8]) == all_copies("via_middle", [4, 5]) > 0


def test_part_of_an_input_is_passed_on_in_place(server):
    y, copies = copies_of(server, "via_tail", numbers(1000), "tail")
    assert np.array_equal(y, numbers(1000)[1:] + 2)
    assert copies == 0


@pytest.mark.parametrize("size", SIZES)
def test_an_output_from_outside_the_pool_is_copied_once(server, size):
    y, copies = copies_of(server, "via_own_memory", numbers(size), "own_memory")
    assert np.array_equal(y, numbers(size) + 102)
    assert copies == 4 * size


@pytest.mark.parametrize("size", SIZES)
def test_a_step_on_the_cpu_is_given_host_memory(server, size):
    y, copies = copies_of(server, "via_numpy", numbers(size), "numpy")
    assert np.array_equal(y, (numbers(size) + 1) * 2 + 1)
    assert copies >= 4 * size


def test_a_step_that_overwrites_a_shared_input_harms_no_other_reader(server):
    for _ in range(5):
        outputs = server.infer("forked", [1, 2])
        assert (outputs["Y"].tolist(), outputs["Z"].tolist()) == ([12, 13], [3, 4])


def test_a_tensor_may_go_both_to_the_client_and_to_a_step(server):
    outputs = server.infer("tapped", [1, 2])
    assert (outputs["Y"].tolist(), outputs["Z"].tolist()) == ([12, 13], [13, 14])


@pytest.mark.parametrize(("step", "added"), [("reuser", 3), ("middle", 3), ("temporaries", 7)])
def test_concurrent_requests_never_see_each_others_memory(server, step, added):
    with ThreadPoolExecutor(8) as clients:
        answers = clients.map(lambda n: server.infer(f"via_{step}", numbers(500) + n), range(48))
    for n, answer in enumerate(answers):
        assert np.array_equal(answer["Y"], numbers(500) + n + added)


def test_each_request_of_a_batch_gets_its_own_rows(server):
    rows = [numbers(333)[None] + 1000 * n for n in range(4)]
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda x: server.infer("via_batched", x)["Y"], rows))
    assert all(np.array_equal(y, x + 12) for x, y in zip(rows, answers, strict=True))
    assert server.statistics("batched").execution_count == 1


def test_an_input_that_a_model_keeps_stays_as_it_was(server):
    server.infer("via_hoarder", [1, 2])
    for n in range(5):
        server.infer("via_middle", [n, n])
    assert server.infer("via_hoarder", [7, 7])["Y"].tolist() == [3, 4]
    server.infer("hoarder", [0])  # so that it holds no input
