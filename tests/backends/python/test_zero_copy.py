"""Large tensors pass between Python steps uncopied, and no model can tell."""

import numpy as np
import pytest
from harness import X_TO_Y, serve, wait_until, write_chain, write_ensemble, write_model

ELEMENTS = 2 << 20  # 8 MB

# Each body maps `x` to the output, and may keep things on `self`.
MODEL = """
import multiprocessing, os
import numpy as np
import triton_python_backend_utils as pb_utils

def scaled(factor):
    return float((shared * factor)[-1])

class TritonPythonModel:
    kept = None

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(r, "X").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.map(x))]) for x in inputs]

    def map(self, x):
        global shared
        {}
"""
BODIES = {
    "add": "return x + 1",
    "double": "return x * 2",
    "in_place": "x += 1; return x",
    "second_half": "return x[len(x) // 2 :]",
    "reverse": "return x[::-1]",
    "through_dlpack": "return pb_utils.Tensor.from_dlpack('Y', x + 1).as_numpy()",
    "grow": "y = x + 1; y.resize(2 * len(x), refcheck=False); return y",
    "clobber": "x[:] = -1; return x[:1].copy()",
    "previous_input": "old, self.kept = self.kept, x; return x if old is None else old",
    "previous_output": """
        old, self.kept = self.kept, memoryview(y := x + 1)
        return y if old is None else np.asarray(old).copy()
    """,
    "reuse_buffer": """
        self.kept = np.empty_like(x) if self.kept is None else self.kept
        return np.add(x, 1, out=self.kept)
    """,
    "fork_pool": """
        shared = x + 1
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return np.array(pool.map(scaled, range(20)), np.float32)
    """,
    "fork_and_write": """
        y = x + 1
        if (child := os.fork()) == 0:
            x[:] = y[:] = -1
            return x + 5  # the child even comes back out of execute
        os.waitpid(child, 0)
        return x + y
    """,
}
CHAINS = {
    "fresh": ["add", "double", "add"],
    "mixed": ["add", "in_place", "second_half", "through_dlpack"],
    "reversed": ["add", "reverse", "add"],
    "remember_input": ["add", "previous_input", "in_place"],
    "remember_output": ["previous_output", "in_place"],
    "reused": ["reuse_buffer", "previous_input_2"],
}
THREE_OUTPUTS = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output [
  { name: "A" data_type: TYPE_FP32 dims: [-1] },
  { name: "B" data_type: TYPE_FP32 dims: [-1] },
  { name: "SHARED" data_type: TYPE_FP32 dims: [-1] }
]
"""


def write_repository(root):
    for name, body in BODIES.items():
        write_model(root, name, X_TO_Y, MODEL.format(body.strip()))
    write_model(root, "previous_input_2", X_TO_Y, MODEL.format(BODIES["previous_input"]))
    for name, steps in CHAINS.items():
        write_chain(root, name, steps)
    steps = [
        ("add", {"X": "X"}, {"Y": "SHARED"}),
        ("clobber", {"X": "SHARED"}, {"Y": "A"}),
        ("in_place", {"X": "SHARED"}, {"Y": "B"}),
    ]
    write_ensemble(root, "fan_out", steps, THREE_OUTPUTS)
    return root


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, keeps_tensors=True) as running:
        yield running


def frame(start=0):
    return np.arange(start, start + ELEMENTS, dtype=np.float32)


def copied_during(server, model, x):
    before = server.metric("pyruntime_copied_bytes")
    y = server.infer(model, x)["Y"]
    return y, server.metric("pyruntime_copied_bytes") - before


def test_new_arrays_are_never_copied(server):
    for start in range(3):
        y, copied = copied_during(server, "fresh", frame(start))
        np.testing.assert_array_equal(y, (frame(start) + 1) * 2 + 1)
        assert copied == 0


def test_inputs_written_in_place_views_and_dlpack_are_not_copied(server):
    y, copied = copied_during(server, "mixed", frame())
    np.testing.assert_array_equal(y, frame()[ELEMENTS // 2 :] + 3)
    assert copied == 0


def test_output_that_is_not_contiguous_is_copied_once(server):
    y, copied = copied_during(server, "reversed", frame())
    np.testing.assert_array_equal(y, frame()[::-1] + 2)
    assert copied == y.nbytes


def test_resized_array_keeps_its_contents(server):
    y = server.infer("grow", frame())["Y"]
    np.testing.assert_array_equal(y, np.concatenate([frame() + 1, np.zeros(ELEMENTS)]))


def test_writing_into_a_shared_input_shows_nowhere_else(server):
    for start in range(3):
        outputs = server.infer("fan_out", frame(start))
        np.testing.assert_array_equal(outputs["SHARED"], frame(start) + 1)
        np.testing.assert_array_equal(outputs["B"], frame(start) + 2)
        assert outputs["A"].tolist() == [-1]


def test_kept_input_is_not_overwritten_by_later_requests_or_steps(server):
    server.infer("remember_input", frame(0))
    for start in range(1, 5):
        server.infer("fresh", frame(1000))
        y = server.infer("remember_input", frame(start))["Y"]
        np.testing.assert_array_equal(y, frame(start - 1) + 2)


def test_output_kept_through_a_memoryview_is_not_overwritten_by_the_next_step(server):
    server.infer("remember_output", frame(0))
    y = server.infer("remember_output", frame(5))["Y"]
    np.testing.assert_array_equal(y, frame(0) + 2)


def test_reused_output_buffer_does_not_change_what_was_sent(server):
    server.infer("reused", frame(0))
    for start in range(1, 4):
        y = server.infer("reused", frame(start))["Y"]
        np.testing.assert_array_equal(y, frame(start - 1) + 1)


def test_forked_children_compute_right_answers(server):
    for start in range(3):
        x = frame(start)[: 1 << 18]
        y = server.infer("fork_pool", x)["Y"]
        np.testing.assert_array_equal(y, (x[-1] + 1) * np.arange(20, dtype=np.float32))


def test_what_a_forked_child_writes_stays_in_the_child(server):
    for start in range(2):
        y = server.infer("fork_and_write", frame(start))["Y"]
        np.testing.assert_array_equal(y, 2 * frame(start) + 1)


def test_full_pool_costs_copies_but_no_answers_and_idle_memory_goes_back(repository):
    with serve(repository, f"--pool-byte-size={10 << 20}") as server:
        y, copied = copied_during(server, "fresh", frame())
        np.testing.assert_array_equal(y, (frame() + 1) * 2 + 1)
        assert copied > 0
        assert 0 < server.metric("pyruntime_pool_resident_bytes") <= 10 << 20
        wait_until(lambda: server.metric("pyruntime_pool_resident_bytes") == 0)
