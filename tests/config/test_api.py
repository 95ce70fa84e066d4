"""The public classes of `pyruntime.config`, and the folders that `add_model` writes."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT

import pyruntime.config
from pyruntime.config import (
    ConfigError,
    DeviceKind,
    DynamicBatcher,
    EnsembleConfig,
    EnsembleStep,
    InputTensorFormat,
    InputTensorSpec,
    InstanceGroup,
    ModelConfig,
    ModelWarmup,
    ModelWarmupInput,
    ModelWarmupInputDataType,
    OutputTensorSpec,
    QueuePolicy,
    SequenceBatcher,
    TimeoutAction,
    add_model,
)
from pyruntime.config import SequenceBatcherControl as Control
from pyruntime.config import SequenceBatcherControlInput as ControlInput
from pyruntime.config import SequenceBatcherControlKind as Kind
from pyruntime.config import SequenceBatcherInitialState as InitialState
from pyruntime.config import SequenceBatcherState as State
from pyruntime.config import SequenceBatcherStrategyDirect as Direct
from pyruntime.config import SequenceBatcherStrategyOldest as Oldest
from pyruntime.config.text_parser import parse

START, READY, END, CORRID = Kind
ZERO, RANDOM, FILE = ModelWarmupInputDataType


def python(**fields):
    return ModelConfig(backend="python", **fields)


def stateful(*initial_states, dtype=np.float32):
    states = [State(f"S{i}", f"T{i}", dtype, (-1,), [one]) for i, one in enumerate(initial_states)]
    return python(batcher=SequenceBatcher(states=states))


def put(path, data=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def written(folder):
    return parse((folder / "config.pbtxt").read_text(encoding="utf-8"))[0]


def assert_writes(tmp_path, config, text):
    expected, mistakes = parse(f'name: "m" {text}')
    assert mistakes == []
    assert written(add_model(tmp_path / "models", "m", config)) == expected


def test_the_server_imports_none_of_the_public_classes():
    code = "import sys, pyruntime.serve; print([m for m in sys.modules if '.config.api' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs/reference/config-api.md").read_text(encoding="utf-8")
    for name in pyruntime.config.__all__:
        value = getattr(pyruntime.config, name)
        assert value.__name__ == name
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for word in (name, *(field.name for field in fields)):
            assert f"`{word}" in manual
    assert not hasattr(pyruntime.config, "expect")


def test_the_sequence_classes_have_model_navigators_fields_and_defaults():
    def fields(value):
        own = (field.name for field in dataclasses.fields(value) if not field.kw_only)
        return " ".join(f"{name}={getattr(value, name)}" for name in own)

    assert fields(SequenceBatcher()) == (
        "strategy=None max_sequence_idle_microseconds=None control_inputs=[] states=[]"
    )
    assert fields(Direct()) == "max_queue_delay_microseconds=0 minimum_slot_utilization=0.0"
    assert fields(Oldest(3)) == (
        "max_candidate_sequences=3 preferred_batch_size=[] max_queue_delay_microseconds=0"
    )
    assert fields(ControlInput("C", [])) == "input_name=C controls=[]"
    assert fields(Control(CORRID, np.uint64)) == (
        f"kind={CORRID} dtype=uint64 int32_false_true=[] fp32_false_true=[] bool_false_true=[]"
    )
    assert fields(InitialState("i", (1,), zero_data=True)) == (
        "name=i shape=(1,) dtype=None zero_data=True data_file=None"
    )
    assert fields(State("S", "T", np.int8, (-1,))) == (
        "input_name=S output_name=T dtype=int8 shape=(-1,) initial_states=[]"
    )


REFUSED_AT_ONCE = [
    (lambda: Control(CORRID), "needs the id's dtype"),
    (lambda: Control(CORRID, np.int32, [0, 1]), "remove int32_false_true"),
    (lambda: Control(START), "needs one of int32_false_true"),
    (lambda: Control(END, np.dtype("int32"), [0, 1]), "takes no dtype"),
    (lambda: Control(READY, fp32_false_true=[1.0]), "fp32_false_true is [1.0]; give two"),
    (lambda: Control(READY, bool_false_true=True), "bool_false_true is True"),
    (lambda: Control("START"), "kind is 'START'"),
    (lambda: ControlInput("C", Control(CORRID, str)), "must be a list of SequenceBatcherControl"),
    (lambda: InitialState("i", (1,)), "has neither"),
    (lambda: InitialState("i", (1,), zero_data=True, data_file="f"), "has both"),
    (lambda: InitialState("i", (1,), data_file=np.zeros(2)), "data_file is array"),
    (lambda: InitialState(1, (1,), zero_data=True), "name is 1"),
    (lambda: InitialState("i", [1], zero_data=True), "shape is [1]; it must be a tuple"),
    (lambda: State("S", "T", np.float32, ()), "shape is ()"),
    (lambda: State("S", "T", np.float32, (2, 0)), "each size must be 1 or more"),
    (lambda: State("S", "T", np.float32, (1.0,)), "each size must be 1 or more"),
    (lambda: State("S", "T", "FP32", (1,)), "dtype is 'FP32'"),
    (lambda: State("S", "T", None, (1,)), "dtype is None"),
    (lambda: SequenceBatcher(strategy="direct"), "strategy is 'direct'"),
    (lambda: SequenceBatcher(states=[{}]), "states[0] is {}"),
    (lambda: InputTensorSpec("X", (1,), np.complex64), "InputTensorSpec 'X': dtype"),
    (lambda: OutputTensorSpec("Y", (1,), bool, reshape=(-2,)), "OutputTensorSpec 'Y': reshape"),
    (lambda: DynamicBatcher(default_priority_level=1), "default_priority_level 1"),
    (lambda: DynamicBatcher(priority_queue_policy={2: QueuePolicy()}), "for level 2"),
    (lambda: InstanceGroup(count=0), "count is 0"),
    (lambda: InstanceGroup(DeviceKind.KIND_CPU, gpus=[0]), "cannot be KIND_CPU"),
    (lambda: ModelWarmupInput((1,), bool, FILE), "FILE needs a file"),
    (lambda: ModelWarmup({}, batch_size=0), "batch_size is 0"),
    (lambda: python(parameters={"threads": 2}), "parameters['threads'] is 2"),
    (lambda: python(inputs=[OutputTensorSpec("Y", (1,), bool)]), "must be InputTensorSpec"),
    (lambda: python(batcher=Direct()), "ModelConfig.batcher is"),
    (lambda: EnsembleStep("a", ["X"], {}), "input_map is ['X']"),
]


@pytest.mark.parametrize(("make", "message"), REFUSED_AT_ONCE)
def test_a_mistake_in_one_object_is_refused_as_it_is_made(make, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        make()


def test_every_field_of_a_sequence_batcher_is_written_even_without_batching(tmp_path):
    data_file = put(tmp_path / "h0.bin", bytes(4))
    batcher = SequenceBatcher(
        Direct(5, 0.1),
        7,
        [
            ControlInput("A", [Control(START, int32_false_true=[1, 0])]),
            ControlInput("B", [Control(END, fp32_false_true=[0, np.float32(0.5)])]),
            ControlInput("C", [Control(READY, bool_false_true=[False, True])]),
            ControlInput("D", [Control(CORRID, np.bytes_)]),
        ],
        [
            State("S", "T", np.float16, (-1,), [InitialState("i", (2,), data_file=data_file)]),
            State("U", "V", object, (1,), [InitialState("j", (1,), str, zero_data=True)]),
            State("W", "Z", np.int8, (1,), use_same_buffer_for_input_output=True),
        ],
        iterative_sequence=True,
    )
    text = """backend: "python" sequence_batching {
      direct { max_queue_delay_microseconds: 5 minimum_slot_utilization: 0.1 }
      max_sequence_idle_microseconds: 7 iterative_sequence: true
      control_input [
        { name: "A" control { kind: CONTROL_SEQUENCE_START int32_false_true: [1, 0] } },
        { name: "B" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5] } },
        { name: "C" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
        { name: "D" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }]
      state { input_name: "S" output_name: "T" data_type: TYPE_FP16 dims: -1
        initial_state { name: "i" data_type: TYPE_FP16 dims: 2 data_file: "h0.bin" } }
      state { input_name: "U" output_name: "V" data_type: TYPE_STRING dims: 1
        initial_state { name: "j" data_type: TYPE_STRING dims: 1 zero_data: true } }
      state { input_name: "W" output_name: "Z" data_type: TYPE_INT8 dims: 1
        use_same_buffer_for_input_output: true } }"""
    assert_writes(tmp_path, python(batcher=batcher), text)


@pytest.mark.parametrize(
    ("batcher", "text"),
    [
        (None, ""),
        (DynamicBatcher(), "dynamic_batching {}"),
        (SequenceBatcher(), "sequence_batching {}"),
        (SequenceBatcher(Direct()), "sequence_batching { direct {} }"),
        (
            SequenceBatcher(Oldest(np.int64(9), [2, 4], 2**63, preserve_ordering=True)),
            "sequence_batching { oldest { max_candidate_sequences: 9 preferred_batch_size: [2, 4] "
            f"max_queue_delay_microseconds: {2**63} preserve_ordering: true }} }}",
        ),
        (
            DynamicBatcher(3, (2, 4), True),
            "dynamic_batching { max_queue_delay_microseconds: 3 preferred_batch_size: [2, 4] "
            "preserve_ordering: true }",
        ),
        (
            DynamicBatcher(
                priority_levels=2,
                default_priority_level=1,
                default_queue_policy=QueuePolicy(TimeoutAction.DELAY, 5, True, 6),
                priority_queue_policy={2: QueuePolicy()},
            ),
            "dynamic_batching { priority_levels: 2 default_priority_level: 1 default_queue_policy "
            "{ timeout_action: DELAY default_timeout_microseconds: 5 allow_timeout_override: true "
            "max_queue_size: 6 } priority_queue_policy { key: 2 value {} } }",
        ),
    ],
)
def test_every_field_of_a_scheduler_is_written(tmp_path, batcher, text):
    config = python(max_batch_size=4, batcher=batcher)
    assert_writes(tmp_path, config, f'backend: "python" max_batch_size: 4 {text}')


def test_every_field_of_a_model_is_written(tmp_path):
    samples = {
        "X": ModelWarmupInput((3, 1, 1), np.uint8, FILE, put(tmp_path / "x.bin", b"abc")),
        "A": ModelWarmupInput((1,), bool, ZERO),
        "B": ModelWarmupInput((1,), float, RANDOM),
    }
    config = python(
        max_batch_size=2,
        inputs=[
            InputTensorSpec(
                "X", (3, -1, -1), "u1", None, True, True, InputTensorFormat.FORMAT_NCHW, True
            )
        ],
        outputs=[OutputTensorSpec("Y", (1,), int, (), True, put(tmp_path / "names.txt", b"a"))],
        default_model_filename="main.py",
        instance_groups=[InstanceGroup(DeviceKind.KIND_GPU, 2, "g", [1], True, "h", ["p"])],
        parameters={"é": '"}\n#\\'},
        warmup={"w": ModelWarmup(samples, 2, 3)},
        decoupled=True,
        extra="version_policy { all {} }",
    )
    text = r"""backend: "python" max_batch_size: 2 default_model_filename: "main.py"
      input { name: "X" dims: [3, -1, -1] data_type: TYPE_UINT8 is_shape_tensor: true
        optional: true format: FORMAT_NCHW allow_ragged_batch: true }
      output { name: "Y" dims: 1 data_type: TYPE_INT64 reshape {} is_shape_tensor: true
        label_filename: "names.txt" }
      instance_group { kind: KIND_GPU count: 2 name: "g" gpus: 1 passive: true host_policy: "h"
        profile: "p" }
      parameters { key: "é" value { string_value: "\"}\n#\\" } }
      model_warmup { name: "w" batch_size: 2 count: 3
        inputs { key: "X" value { dims: [3, 1, 1] data_type: TYPE_UINT8 input_data_file: "x.bin" } }
        inputs { key: "A" value { dims: 1 data_type: TYPE_BOOL zero_data: true } }
        inputs { key: "B" value { dims: 1 data_type: TYPE_FP64 random_data: true } } }
      model_transaction_policy { decoupled: true } version_policy { all {} }"""
    assert_writes(tmp_path, config, text)
    assert contents(tmp_path / "models/m").items() >= {
        ("warmup/x.bin", b"abc"),
        ("names.txt", b"a"),
    }


def test_every_field_of_an_ensemble_is_written_with_the_version_folder_that_triton_needs(tmp_path):
    steps = [EnsembleStep("a", {"X": "x"}, {"Y": "y"}), EnsembleStep("b", {}, {}, 0)]
    text = """platform: "ensemble" response_cache { enable: true } ensemble_scheduling {
      step { model_name: "a" model_version: -1
        input_map { key: "X" value: "x" } output_map { key: "Y" value: "y" } }
      step { model_name: "b" model_version: 0 } max_inflight_requests: 3 }"""
    config = EnsembleConfig(steps=steps, max_inflight_requests=3, response_cache=True)
    assert_writes(tmp_path, config, text)
    assert (tmp_path / "models/m/1").is_dir()


def test_initial_states_whose_files_share_a_name_each_keep_their_own(tmp_path):
    files = [put(tmp_path / f"{part}/state.bin", part.encode()) for part in "hch"]
    config = stateful(*(InitialState("i", (1,), data_file=one) for one in files), dtype=np.uint8)
    folder = add_model(tmp_path / "models", "m", config)
    names = [state.initial_state[0].data_file for state in written(folder).sequence_batching.state]
    assert names == ["state.bin", "state-2.bin", "state.bin"]
    assert contents(folder / "initial_state") == {"state.bin": b"h", "state-2.bin": b"c"}


@pytest.mark.parametrize(
    ("backend", "filename", "source", "copies", "configured"),
    [
        ("python", None, "a/main.py", ["model.py"], ""),
        ("python", "b.py", "a/main.py", ["b.py"], "b.py"),
        ("python", None, "a", ["main.py", "net.pth", "sub/net.pt2"], ""),
        ("pytorch", None, "a/net.pth", ["model.pt"], ""),
        ("pytorch", None, "a/sub/net.pt2", ["model.pt2"], "model.pt2"),
        ("tensorflow", None, "saved", ["model.savedmodel/saved_model.pb"], ""),
    ],
)
def test_a_models_files_get_the_names_that_its_backend_looks_for(
    tmp_path, backend, filename, source, copies, configured
):
    for name in [
        "a/main.py",
        "a/net.pth",
        "a/sub/net.pt2",
        "a/__pycache__/x",
        "saved/saved_model.pb",
    ]:
        put(tmp_path / name)
    config = ModelConfig(backend=backend, default_model_filename=filename)
    folder = add_model(str(tmp_path / "models"), "m", config, str(tmp_path / source), 3)
    assert sorted(contents(folder / "3")) == copies
    assert written(folder).default_model_filename == configured


def test_writing_again_replaces_only_what_is_given(tmp_path):
    models = tmp_path / "models"
    folder = add_model(models, "m", python(), put(tmp_path / "a.py", b"one"))
    put(folder / "1/helper.py", b"kept")
    add_model(models, "m", python(), folder / "1/model.py")
    add_model(models, "m", python(max_batch_size=2), put(tmp_path / "a.py", b"two"), 2)
    assert written(folder).max_batch_size == 2
    assert contents(folder / "1") == {"model.py": b"one", "helper.py": b"kept"}
    assert contents(folder / "2") == {"model.py": b"two"}


TWO_PAIRS = ControlInput("C", [Control(END, None, [0, 1], [0, 1])])
REFUSED_ON_WRITING = [
    ({"config": stateful(InitialState("i", (1,), data_file="gone"))}, "no file 'gone'"),
    ({"config": stateful(InitialState("i", (1,), data_file="a.py"))}, "has 3 bytes, but TYPE_FP32"),
    ({"config": stateful(InitialState("i", (-1,), zero_data=True))}, "give each a fixed size"),
    ({"config": python(batcher=SequenceBatcher(control_inputs=[TWO_PAIRS]))}, "needs one of"),
    ({"config": python(batcher=SequenceBatcher(Oldest(1, [2])))}, "preferred_batch_size 2"),
    ({"config": python(batcher=SequenceBatcher(Direct(-1)))}, "max_queue_delay_microseconds"),
    ({"config": python(batcher=SequenceBatcher(Oldest(1.5)))}, "max_candidate_sequences"),
    ({"config": python(extra="version_polcy {}")}, "did you mean 'version_policy'"),
    ({"config": python(batcher=SequenceBatcher(), extra="dynamic_batching {}")}, "extra: "),
    ({"config": python(default_model_filename="../../a.py")}, "outside the version's folder"),
    ({"config": EnsembleConfig(steps=[]), "model_path": None}, "at least one step"),
    ({"config": EnsembleConfig(steps=[])}, "an ensemble has no files"),
    ({"config": "a.py"}, "config is 'a.py'"),
    ({"model_path": "gone.py"}, "'gone.py' does not exist"),
    ({"model_path": "."}, "holds the repository"),
    ({"model_name": "../m"}, "must be a folder's name"),
    ({"model_version": -1}, "model_version is -1"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSED_ON_WRITING)
def test_a_refused_model_leaves_the_repository_as_it_was(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    add_model("models", "m", python(), put(tmp_path / "a.py", b"old"))
    put(tmp_path / "a.py", b"new")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(ConfigError, match=re.escape(message)):
        add_model(
            "models", **{"model_name": "m", "config": python(), "model_path": "a.py"} | arguments
        )
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
