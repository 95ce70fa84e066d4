"""The defaults and the validation of `sequence_batching`."""

import re

import numpy as np
import pytest
from checking import run_check
from harness import X_TO_Y, write_model

from pyruntime.config.errors import DeferredCheck
from pyruntime.config.read import read_config, to_dict
from pyruntime.config.validation import fill_defaults, general_problems

FILES = {
    "two_floats": np.ones(2, np.float32).tobytes(),
    "two_doubles": np.ones(2).tobytes(),
    "two_strings": b"\1\0\0\0a\0\0\0\0",
    "cut_string": b"\1\0\0\0a\5\0\0\0abc",
    "empty": b"",
}


def write(tmp_path, fields, rest="max_batch_size: 4"):
    text = f'backend: "python" {X_TO_Y} {rest}\nsequence_batching {{ {fields} }}'
    folder = write_model(tmp_path, "m", text)
    (folder / "initial_state").mkdir()
    for name, data in FILES.items():
        (folder / "initial_state" / name).write_bytes(data)
    (tmp_path / "outside").write_bytes(FILES["two_floats"])
    return folder


def problems(folder):
    return list(general_problems(read_config(folder), folder))


def control(kind, fields="int32_false_true: [0, 1]", name="C"):
    body = f"control {{ kind: CONTROL_SEQUENCE_{kind} {fields} }}"
    return f'control_input {{ name: "{name}" {body} }}'


def state(fields="", names=("S", "T"), datatype="FP32", dims="-1"):
    tensors = f'input_name: "{names[0]}" output_name: "{names[1]}"'
    return f"state {{ {tensors} data_type: TYPE_{datatype} dims: [{dims}] {fields} }}"


def initial(data="zero_data: true", datatype="FP32", dims="2"):
    return f'initial_state {{ name: "i" data_type: TYPE_{datatype} dims: [{dims}] {data} }}'


def from_file(name, datatype="FP32", dims="2"):
    return state(initial(f'data_file: "{name}"', datatype, dims), datatype=datatype)


@pytest.mark.parametrize(
    ("fields", "max_batch_size", "idle", "preferred"),
    [
        ("", 4, 1_000_000, None),
        ("direct {} max_sequence_idle_microseconds: 7", 4, 7, None),
        ("oldest {}", 4, 1_000_000, [4]),
        ("oldest {}", 0, 1_000_000, []),
        ("oldest { preferred_batch_size: 2 }", 4, 1_000_000, [2]),
    ],
)
def test_defaults_are_tritons(tmp_path, fields, max_batch_size, idle, preferred):
    config = read_config(write(tmp_path, fields, f"max_batch_size: {max_batch_size}"))
    fill_defaults(config)
    served = to_dict(config)["sequence_batching"]
    assert served["max_sequence_idle_microseconds"] == idle
    assert served.get("oldest", {}).get("preferred_batch_size") == preferred
    assert ("direct" in served) == ("direct" in fields)


VALID = [
    "direct { minimum_slot_utilization: 1 }",
    "oldest { max_candidate_sequences: 1 preferred_batch_size: [1, 4] }",
    control("START") + control("END", "fp32_false_true: [1, 0]", "E"),
    control("READY", "bool_false_true: [false, true] data_type: TYPE_BOOL"),
    control("CORRID", "data_type: TYPE_STRING"),
    state(names=("S", "Y")),
    state(names=("S", "S")),
    state(initial(dims="0")),
    from_file("two_floats"),
    from_file("../initial_state/two_floats"),
    from_file("two_floats", "BOOL", "8"),
    from_file("two_floats", "BF16", "4"),
    from_file("two_strings", "STRING"),
    from_file("empty", "STRING", "0"),
]


@pytest.mark.parametrize("fields", VALID)
def test_a_valid_batcher_has_no_problem(tmp_path, fields):
    assert problems(write(tmp_path, fields)) == []


INVALID = [
    ("direct { minimum_slot_utilization: 1.1 }", "minimum_slot_utilization is 1.1"),
    ("direct { minimum_slot_utilization: nan }", "minimum_slot_utilization is nan"),
    ("oldest { max_candidate_sequences: -1 }", "max_candidate_sequences is -1"),
    ("oldest { preferred_batch_size: [2, 5] }", "preferred_batch_size 5"),
    (control("START", name=""), "a control_input has no name"),
    (control("START", name="X"), "remove it from input"),
    (control("START") + control("END"), "name of an earlier control_input"),
    (control("END") + control("END", name="D"), "'D' is CONTROL_SEQUENCE_END, which 'C' is"),
    (control("START", ""), "such as int32_false_true: [0, 1]"),
    (control("END", "int32_false_true: [0, 1] fp32_false_true: [0, 1]"), "not int32_false_true"),
    (control("READY", "bool_false_true: true"), "two values in bool_false_true"),
    (control("CORRID", "data_type: TYPE_FP32"), "needs a data_type among TYPE_UINT64"),
    (control("CORRID", "data_type: TYPE_INT32 int32_false_true: [0, 1]"), "takes no int32"),
    ('control_input { name: "C" control { kind: 9 } }', "has kind 9"),
    (
        control("START", "fp32_false_true: [0, 1] } control { kind: 1 fp32_false_true: [0, 1]"),
        "has 2 controls",
    ),
    (state(names=("", "T")), "a state has no input_name"),
    (state(names=("S", "")), "'S' has no output_name"),
    (state(names=("X", "T")), "remove it from input"),
    (control("START", name="S") + state(), "name of an earlier control_input"),
    (state() + state(names=("S", "U")), "name of an earlier state"),
    (state() + state(names=("R", "T")), "output_name 'T', as state 'S' does"),
    (state(datatype="INVALID"), "needs a data_type"),
    (state(dims="2, 0"), "has dims [2, 0]"),
    (state(names=("S", "Y"), datatype="INT32"), "but output 'Y'"),
    (state(initial() * 2), "initial_state 2 times"),
    (state(initial().replace('name: "i"', "")), "with no name"),
    (state(initial("")), "with no data"),
    (state(initial(datatype="FP16")), "of TYPE_FP16; use the state's own, TYPE_FP32"),
    (state(initial(dims="-1")), "give each a fixed size"),
    (state(initial(dims="1, 2")), "do not fit"),
    (state(initial(), dims="3"), "do not fit"),
    (from_file("gone"), "'gone' is not a file"),
    (from_file(""), "'' is not a file"),
    (from_file("../../outside"), "outside the model's folder"),
    (from_file("/outside"), "outside the model's folder"),
    (from_file("empty"), "has 0 bytes, but TYPE_FP32 of dims [2] takes 8"),
    (from_file("two_doubles"), "has 16 bytes"),
    (from_file("cut_string", "STRING"), "does not hold the 2 strings"),
    (from_file("two_strings", "STRING", "1"), "does not hold"),
    (from_file("two_strings", "STRING", str(2**62)), "does not hold"),
]


@pytest.mark.parametrize(("fields", "message"), INVALID)
def test_a_mistake_is_reported_once_with_its_remedy(tmp_path, fields, message):
    (problem,) = problems(write(tmp_path, fields))
    assert re.match(f"sequence_batching: .*{re.escape(message)}", problem)


def test_a_sequences_responses_cannot_be_cached(tmp_path):
    (problem,) = problems(write(tmp_path, "", "response_cache { enable: true }"))
    assert "response_cache cannot go with sequence_batching" in problem


@pytest.mark.parametrize(
    ("name", "deferral"), [("gone", DeferredCheck.MACHINE), ("../../outside", None)]
)
def test_only_a_missing_file_may_be_on_another_machine(tmp_path, name, deferral):
    (problem,) = problems(write(tmp_path, from_file(name)))
    assert problem.deferral is deferral


def test_the_checker_gives_the_line(tmp_path):
    write_model(
        tmp_path,
        "m",
        """\
        backend: "python"
        sequence_batching {
          control_input [
            { name: "START" control [{ int32_false_true: [0, 1] }] },
            { name: "ID" control [{
                kind: CONTROL_SEQUENCE_CORRID
                data_type: TYPE_FP32 }] }
          ]
        }
        """,
    )
    report = run_check("--model-repository", tmp_path, "--configs-only").stdout
    assert "m/config.pbtxt:7: error: sequence_batching: control_input 'ID' " in report
