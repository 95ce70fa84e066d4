"""Defaults, validation and the support table."""

import re

import pytest
from harness import X_TO_Y, write_model

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config, to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.config.support import TABLE, Status
from pyruntime.config.validation import finish_config

PYTHON = 'backend: "python" '
ONNX = 'backend: "onnxruntime" '
BATCHED = PYTHON + "max_batch_size: 4 "
STEP = 'ensemble_scheduling { step { model_name: "a" } } '
ENSEMBLE = 'platform: "ensemble" ' + STEP


def finish(tmp_path, text):
    folder = write_model(tmp_path, "m", text)
    config = read_config(folder)
    return config, finish_config(config, folder)


def tensor(fields, role="input"):
    return f'{role} {{ name: "T" data_type: TYPE_FP32 {fields} }}'


def groups(config):
    return [(g["name"], g["kind"], g["count"]) for g in to_dict(config)["instance_group"]]


def test_defaults_are_tritons(tmp_path):
    config, warnings = finish(tmp_path, BATCHED + X_TO_Y + "dynamic_batching {}")
    assert warnings == []
    assert config.version_policy.latest.num_versions == 1
    assert config.dynamic_batching.preferred_batch_size == [4]
    assert config.optimization.input_pinned_memory.enable
    assert groups(config) == [("m", "KIND_CPU", 1)]


def test_instance_groups_get_names_kinds_and_their_backends_count(tmp_path):
    config, _ = finish(tmp_path, ONNX + 'instance_group [{}, { name: "b" count: 3 }]')
    assert groups(config) == [("m_0", "KIND_CPU", 2), ("b", "KIND_CPU", 3)]


@pytest.mark.parametrize("text", [BATCHED + "dynamic_batching {} model_warmup {}", ONNX, ENSEMBLE])
def test_finishing_again_changes_nothing(tmp_path, text):
    config, warnings = finish(tmp_path, text)
    before = to_dict(config)
    assert finish_config(config, tmp_path / "m") == warnings
    assert to_dict(config) == before


def test_what_a_backend_adds_is_finished_too(tmp_path):
    config, _ = finish(tmp_path, ONNX + "dynamic_batching {}")
    config.max_batch_size = 4
    finish_config(config, tmp_path / "m")
    assert config.dynamic_batching.preferred_batch_size == [4]


QUIET = [
    PYTHON + tensor("dims: [2, 4, -1, 6] reshape { shape: [8, -1, 1, 6] }"),
    BATCHED + tensor("dims: [1] reshape {}", "output"),
    PYTHON + tensor("dims: [3, -1, -1] format: FORMAT_NCHW optional: true"),
    BATCHED + tensor("dims: [-1] allow_ragged_batch: true"),
    PYTHON + tensor('dims: [1] label_filename: "config.pbtxt"', "output"),
    PYTHON + tensor("dims: [1]") + tensor("dims: [1]", "output"),
    PYTHON + "dynamic_batching {}",
    BATCHED + "dynamic_batching { preserve_ordering: true priority_levels: 1 "
    "default_priority_level: 1 default_queue_policy { timeout_action: DELAY } }",
    PYTHON + "instance_group { kind: KIND_MODEL passive: false }",
    PYTHON + "model_transaction_policy { decoupled: false } response_cache { enable: false }",
    PYTHON + "optimization { cuda { graphs: false } input_pinned_memory { enable: false } }",
    PYTHON + 'runtime: "libtriton_python.so" model_repository_agents {}',
    PYTHON + 'platform: "anything"',
    ONNX + 'optimization { graph { level: 1 } } model_operations { op_library_filename: "a.so" }',
    ENSEMBLE + "model_transaction_policy { decoupled: true }",
    ENSEMBLE + tensor("dims: [-1] allow_ragged_batch: true"),
]


@pytest.mark.parametrize("text", QUIET)
def test_a_valid_and_honoured_configuration_gets_no_warning(tmp_path, text):
    assert finish(tmp_path, text)[1] == []


def batching(fields):
    return f"{BATCHED} dynamic_batching {{ {fields} }}"


LEVELS = "priority_levels: 2 default_priority_level: 1 "
DELAY = "{ timeout_action: DELAY default_timeout_microseconds: 5 }"

INVALID = [
    ("", "nothing says which backend"),
    ('platform: "python"', 'write backend: "python"'),
    ('platform: "onnxruntime_onx"', "did you mean 'onnxruntime_onnx'"),
    (ONNX + 'platform: "tensorrt_plan"', "does not go with backend 'onnxruntime'"),
    (PYTHON + "max_batch_size: -1", "max_batch_size is -1"),
    (PYTHON + "input { data_type: TYPE_FP32 dims: 1 }", "an input has no name"),
    (PYTHON + 'output { name: "T" dims: 1 }', "output 'T' needs a data_type"),
    (PYTHON + 'input { name: "T" dims: 1 data_type: 99 }', "input 'T' needs a data_type"),
    (PYTHON + tensor(""), "input 'T' needs dims"),
    (PYTHON + tensor("dims: 1") * 2, "input 'T' is declared 2 times"),
    (PYTHON + tensor("dims: [2, 0]"), "has dims [2, 0]"),
    (PYTHON + tensor("dims: [-2]", "output"), "has dims [-2]"),
    (PYTHON + tensor("dims: 1 reshape { shape: 0 }"), "has reshape [0]"),
    (PYTHON + tensor("dims: 1 reshape {}"), "empty reshape"),
    (BATCHED + tensor("dims: 2 reshape {}"), "as many elements"),
    (PYTHON + tensor("dims: 6 reshape { shape: [2, 2] }"), "as many elements"),
    (PYTHON + tensor("dims: [2, -1] reshape { shape: [-1, 2] }"), "each side of every -1"),
    (PYTHON + tensor("dims: [-1, -1] reshape { shape: -1 }"), "same number of -1s"),
    (PYTHON + tensor(f"dims: [{2**62}, 4] reshape {{ shape: [4, {2**62}] }}"), "too many"),
    (PYTHON + tensor("dims: [2, 2] format: FORMAT_NHWC"), "FORMAT_NHWC, which needs 3 dims"),
    (PYTHON + tensor('dims: 1 label_filename: "gone.txt"', "output"), "'gone.txt'"),
    (PYTHON + tensor('dims: 1 label_filename: "../x/config.pbtxt"', "output"), "not a file in"),
    (PYTHON + "model_metrics { metric_control {} }", "metric_identifier.family"),
    (batching("preferred_batch_size: [2, 8]"), "preferred_batch_size 8"),
    (batching("preferred_batch_size: 0"), "preferred_batch_size 0"),
    (batching("priority_levels: 2"), "default_priority_level 0"),
    (batching("priority_levels: 2 default_priority_level: 3"), "default_priority_level 3"),
    (batching(LEVELS + "priority_queue_policy { key: 3 value {} }"), "key 3"),
    (batching(LEVELS + "preserve_ordering: true"), "one priority level"),
    (batching(f"preserve_ordering: true default_queue_policy {DELAY}"), "DELAY"),
    (batching(f"preserve_ordering: true priority_queue_policy {{ value {DELAY} }}"), "DELAY"),
    (STEP, 'needs platform: "ensemble"'),
    (PYTHON + ENSEMBLE, "an ensemble has no backend"),
    ('platform: "ensemble"', "needs ensemble_scheduling"),
    ('platform: "ensemble" ensemble_scheduling {}', "at least one step"),
    ('platform: "ensemble" ensemble_scheduling { step {} }', "step 1 needs a model_name"),
    (ENSEMBLE + "instance_group {}", "cannot have instance_group"),
    (ENSEMBLE + "optimization {}", "cannot have optimization"),
    (ENSEMBLE + "model_warmup {}", "cannot have model_warmup"),
]

UNSUPPORTED = [
    (
        PYTHON.replace("python", "sklearn") + 'sequence_batching { control_input { name: "S" } }',
        "has no input for a sequence's control_input",
    ),
    (ONNX + "model_transaction_policy { decoupled: true }", "decoupled is not supported"),
    (PYTHON + 'model_repository_agents { agents { name: "checksum" } }', "agents is not"),
    (PYTHON + 'runtime: "model.py"', "runtime 'model.py'"),
    (PYTHON + tensor("dims: 1 is_shape_tensor: true"), "input.is_shape_tensor"),
    ('backend: "sklearn" instance_group { kind: KIND_GPU }', "KIND_GPU is not supported"),
    (PYTHON + "instance_group { kind: KIND_CPU gpus: 0 }", "instance_group.gpus is only for"),
    (PYTHON + "instance_group { gpus: -1 }", "GPUs count from 0"),
    (PYTHON + "instance_group [{}, { passive: true }]", "instance_group.passive"),
    (ONNX + "instance_group { kind: KIND_MODEL }", "KIND_MODEL is for python and pytorch"),
]


@pytest.mark.parametrize(("text", "message"), INVALID + UNSUPPORTED)
def test_a_refusal_names_the_file_and_the_setting(tmp_path, text, message):
    write_model(tmp_path, "x", "")
    with pytest.raises(ConfigError, match=r"/m/config\.pbtxt: .*" + re.escape(message)):
        finish(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        (PYTHON + "optimization { graph { level: 1 } }", "optimization.graph.level"),
        (ONNX + "optimization { cuda { graphs: true } }", "optimization.cuda.graphs"),
        (PYTHON + "instance_group { rate_limiter { priority: 1 } }" * 2, "rate_limiter"),
    ],
)
def test_a_setting_that_only_tunes_is_warned_about_once(tmp_path, text, path):
    (warning,) = finish(tmp_path, text)[1]
    assert re.search(rf"^\S*{path} has no effect", warning)


def test_versions_that_will_not_be_served_are_warned_about(tmp_path):
    for version in ("1", "02"):
        (tmp_path / "m" / version).mkdir(parents=True)
    missing, ignored = finish(
        tmp_path, PYTHON + "version_policy { specific { versions: [1, 2] } }"
    )[1]
    assert "no folder: [2]" in missing
    assert "'02' is ignored" in ignored


def test_every_field_of_the_schema_is_in_the_support_table():
    def rows(message, prefix):
        for field in message.fields:
            path, inner = prefix + field.name, field.message_type
            is_block = inner and inner.fields and not inner.GetOptions().map_entry
            if is_block and (path not in TABLE or TABLE[path].status is Status.HONOURED):
                yield from rows(inner, f"{path}.")
            else:
                yield path

    assert set(rows(ModelConfig.DESCRIPTOR, "")) == TABLE.keys()
