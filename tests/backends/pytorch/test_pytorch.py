"""PyTorch models answer through the real server, in each format and under each naming rule."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from batches import FOUR_ROWS, in_one_batch
from config_parameters import parameter
from harness import serve, wait_until, write_ensemble, write_expression
from torch_models import Subtract, config_of, write_exported, write_script
from tritonclient.utils import InferenceServerException

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

DTYPES = {
    "BOOL": np.bool_,
    **{name.upper(): name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "FP16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP32": np.float32,
    "FP64": np.float64,
}

SOURCE = """
import torch
from torch.nn import Linear

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(1, 1, bias=False)
        self.dropout = torch.nn.Dropout(0.99)

    def forward(self, a, b):
        return self.dropout(self.layer(a)) - b, torch.tensor([float(torch.get_num_threads())])
"""

TWO_SLOTS = """
max_batch_size: 2
instance_group { count: 1 }
sequence_batching {
  max_sequence_idle_microseconds: 600000000
  direct { minimum_slot_utilization: 1 max_queue_delay_microseconds: 60000000 }
}
"""


class Clone(torch.nn.Module):
    def forward(self, tensors: dict[str, torch.Tensor]):
        return {f"out_{name}": tensor.clone() for name, tensor in tensors.items()}


class Lookup(torch.nn.Module):
    """Overwrites its input, and answers from one buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.tensor([0.0, 10, 20, 30]))
        self.register_buffer("answer", torch.zeros(4, 1))

    def forward(self, x):
        answer = self.answer[: len(x)]
        x.add_(1)
        answer.copy_(self.table[x.long()])
        return answer, torch.full_like(x, len(x))


class Zero(torch.nn.Module):
    def forward(self, x):
        return x.zero_()


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words], torch.tensor([[len(word)] for word in words])


class Centre(torch.nn.Module):
    def forward(self, values, counts):
        sizes: list[int] = counts.long().tolist()
        return torch.cat([part - part.mean() for part in values.split(sizes)])


class Nested(torch.nn.Module):
    def forward(self, x, extra, power, *, bias):
        return {"z": x**power + bias, "pair": (x - extra["k"], x * 2)}


class Totals(torch.nn.Module):
    """Keeps a total for each slot, and only then looks at its input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("totals", torch.zeros(2, 1))

    def forward(self, x):
        self.totals[: len(x)] += x.abs()
        assert bool((x >= 0).all()), "negative"
        return self.totals[: len(x)].clone()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("pytorch")
    types = "".join(
        f'input {{ name: "{name}" data_type: TYPE_{name} dims: [-1] }}'
        f'output {{ name: "out_{name}" data_type: TYPE_{name} dims: [-1] }}'
        for name in DTYPES
    )
    write_script(repository, "types", Clone(), types)
    write_script(repository, "lookup", Lookup(), FOUR_ROWS + config_of("X", "Y ROWS", dims=[1]))
    write_script(repository, "lookup_any_width", Lookup(), FOUR_ROWS + config_of("X", "Y ROWS"))
    write_script(repository, "totals", Totals(), TWO_SLOTS + config_of("X", "Y", dims=[1]))
    unknown = parameter("ENABLE_CACHE_CLEANING", "true")
    two = "instance_group { kind: KIND_MODEL count: 2 }"
    write_script(repository, "zero", Zero(), config_of("X", "Y") + unknown + two)
    strings = """
        input { name: "words" data_type: TYPE_STRING dims: [1] }
        output { name: "LOUD" data_type: TYPE_STRING dims: [1] }
        output { name: "BYTES" data_type: TYPE_INT64 dims: [1] }
    """
    write_script(repository, "shout", Shout(), FOUR_ROWS + strings)
    ragged = """
        input { name: "values" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
        output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
        batch_input { source_input: "values" target_name: "counts" data_type: TYPE_INT32 }
        batch_output { source_input: "values" target_name: "Y" }
    """
    write_script(repository, "centre", Centre(), FOUR_ROWS + ragged)

    x, k, bias = torch.ones(3), torch.ones(3), torch.ones(3)
    nested = torch.export.export(Nested(), (x, {"k": k}, 2), {"bias": bias})
    names = config_of("KWARGS[bias] ARGS[1][k] INPUT__0", "RESULT[pair][0] OUTPUT__0")
    write_exported(repository, "nested", nested, names)

    folder = repository / "source/1"
    folder.mkdir(parents=True)
    (folder / "model.py").write_text(SOURCE)
    torch.save({"layer.weight": torch.tensor([[5.0]])}, folder / "model.pt")
    (folder.parent / "config.pbtxt").write_text(
        'backend: "pytorch" runtime: "model.py"'
        + parameter("NUM_THREADS", 3)
        + config_of("b a", "Y THREADS")
    )

    write_expression(repository, "plus_one", "x + 1")
    steps = [
        ("plus_one", {"X": "X"}, {"Y": "shared"}),
        ("zero", {"X": "shared"}, {"Y": "ZEROS"}),
        ("plus_one", {"X": "shared"}, {"Y": "Y"}),
    ]
    write_ensemble(repository, "fan_out", steps, config_of("X", "shared ZEROS Y"))
    with serve(repository) as server:
        yield server


def floats(**lists):
    return {name: np.array(values, np.float32) for name, values in lists.items()}


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_every_datatype_comes_back_unchanged(server, size):
    inputs = {name: (np.arange(size) % 100).astype(dtype) for name, dtype in DTYPES.items()}
    outputs = server.infer("types", inputs)
    for name, array in inputs.items():
        np.testing.assert_array_equal(outputs[f"out_{name}"], array, strict=True)


def test_a_batch_runs_once_and_each_request_gets_its_rows(server):
    first, second = in_one_batch(server, "lookup", [floats(X=[[0]]), floats(X=[[2], [1], [0]])])
    assert first.result()["Y"].tolist() == [[10]]
    assert second.result()["Y"].tolist() == [[30], [20], [10]]
    assert first.result()["ROWS"].tolist() == [[4]]


def test_a_request_with_no_rows_leaves_the_answers_of_its_batch_alone(server):
    requests = [floats(X=[[2]]), floats(X=np.empty((0, 1))), floats(X=[[1], [1]])]
    answers = [one.result()["Y"] for one in in_one_batch(server, "lookup_any_width", requests)]
    assert [one.tolist() for one in answers] == [[[30]], [], [[20], [20]]]


def test_a_failed_batch_runs_again_on_untouched_inputs_and_fails_only_the_culprit(server):
    requests = [floats(X=[[0]]), floats(X=[[9]]), floats(X=[[1], [2]])]
    first, bad, last = in_one_batch(server, "lookup", requests)
    assert first.result()["Y"].tolist() == [[10]]
    assert last.result()["Y"].tolist() == [[20], [30]]
    with pytest.raises(InferenceServerException, match="out of bounds"):
        bad.result()


@pytest.mark.parametrize("size", [3, 500_000])
def test_an_in_place_operation_never_alters_a_shared_input(server, size):
    outputs = server.infer("fan_out", np.ones(size))
    assert [set(outputs[name].tolist()) for name in ("shared", "ZEROS", "Y")] == [{2}, {0}, {3}]


def test_an_input_that_no_one_else_reads_is_not_copied(server):
    x = np.ones(500_000)
    server.infer("zero", x)
    before = server.metric("pyruntime_copied_bytes")
    assert not server.infer("zero", x)["Y"].any()
    assert server.metric("pyruntime_copied_bytes") == before


def test_strings_are_lists(server):
    requests = [[["é".encode()]], [[b""], [b"a"], [b"bcd"]]]
    futures = in_one_batch(server, "shout", [{"words": np.array(r, object)} for r in requests])
    first, second = (future.result() for future in futures)
    assert first["LOUD"].tolist() == [["é!".encode()]]
    assert second["LOUD"].tolist() == [[b"!"], [b"a!"], [b"bcd!"]]
    assert second["BYTES"].tolist() == [[0], [1], [3]]


def test_a_ragged_batch_has_its_batch_input_as_an_argument(server):
    requests = [floats(values=[[1, 2, 3]]), floats(values=[[0], [10], [50]])]
    first, second = in_one_batch(server, "centre", requests)
    assert first.result()["Y"].tolist() == [[-1, 0, 1]]
    assert second.result()["Y"].tolist() == [[-20], [-10], [30]]


def test_an_exported_programs_tensors_go_by_path_or_index(server):
    inputs = floats(**{"INPUT__0": [1, 2, 3], "ARGS[1][k]": [1, 1, 1], "KWARGS[bias]": [5, 5, 5]})
    outputs = server.infer("nested", inputs)
    assert outputs["OUTPUT__0"].tolist() == [6, 9, 14]
    assert outputs["RESULT[pair][0]"].tolist() == [0, 1, 2]


def test_a_module_in_source_gets_its_weights_and_its_inputs_in_order(server):
    outputs = server.infer("source", floats(b=[2], a=[1]))
    assert outputs["Y"].tolist() == [9]
    assert outputs["THREADS"].tolist() == [3]


def test_another_parameter_is_warned_about_once(server):
    assert server.log().count("parameter 'ENABLE_CACHE_CLEANING' has no effect") == 1


@pytest.mark.timeout(600)  # it runs a C++ compiler
def test_a_compiled_package_runs_and_refuses_a_shape_that_it_was_not_built_for(tmp_path):
    from torch._inductor import aoti_compile_and_package

    folder = tmp_path / "m/1"
    folder.mkdir(parents=True)
    exported = torch.export.export(Subtract(), (torch.ones(3), torch.ones(3)))
    aoti_compile_and_package(
        exported,
        package_path=str(folder / "model.pt2"),
        inductor_configs={"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False},
    )
    config = 'platform: "torch_aoti"' + config_of("ARGS[1] ARGS[0]", "RESULT[0]")
    (folder.parent / "config.pbtxt").write_text(config)
    with serve(tmp_path) as server:
        outputs = server.infer("m", floats(**{"ARGS[0]": [5, 6, 7], "ARGS[1]": [1, 1, 1]}))
        assert outputs["RESULT[0]"].tolist() == [4, 5, 6]
        with pytest.raises(InferenceServerException, match="PyTorch failed"):
            server.infer("m", floats(**{"ARGS[0]": [5], "ARGS[1]": [1]}))


def test_a_step_of_a_model_that_keeps_its_own_state_never_runs_twice(server):
    def step(*values, **flags):
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(server.infer, "totals", [[values[0]]], sequence_id=1, **flags)
            wait_until(lambda: server.metric("nv_inference_pending_request_count", model="totals"))
            return first, pool.submit(server.infer, "totals", [[values[1]]], sequence_id=2, **flags)

    step(1, 10, sequence_start=True)
    failed = step(2, -20)
    last = step(4, 40, sequence_end=True)
    assert [one.result()["Y"].item() for one in last] == [7, 70]
    assert all("negative" in str(one.exception()) for one in failed)
