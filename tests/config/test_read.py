"""Reading config.pbtxt, and the JSON form."""

import json

import pytest
from harness import X_TO_Y, write_model

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import MAX_CONFIG_BYTES, from_dict, read_config, to_dict

PLAIN = """name: "m"
backend: "python"
input { name: "größe" data_type: TYPE_FP32 dims: -1 dims: 3 }
parameters { key: "a" value { string_value: "x#y" } }
"""


def read_bytes(tmp_path, content):
    folder = tmp_path / "m"
    folder.mkdir(exist_ok=True)
    (folder / "config.pbtxt").write_bytes(content)
    return read_config(folder)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", ' # 模型 © "it\'s"\n').encode(),
        "# café\n".encode("latin-1") + PLAIN.encode(),
        PLAIN.replace(" ", "\t").rstrip().encode(),
        b"""name: 'm', backend: "py" 'thon';
        input: [ < name: "gr\\303\\266\\xc3\\x9fe", data_type: 11, dims: [ -1, 0x3 ], > ]
        output [ ]
        parameters: [ { key: "a", value: { string_value: "x#y" } } ]""",
    ],
    ids=["bom", "crlf", "comments", "latin-1-comment", "tabs", "other-syntax"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    config = read_bytes(tmp_path, content)
    assert config == read_bytes(tmp_path, PLAIN.encode())
    assert (config.input[0].name, config.input[0].dims) == ("größe", [-1, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nmax_batchsize: 4", r":2:1: .*'max_batchsize'; did you mean 'max_batch_size'\?"),
        (b"input { data_type: FP32 }", r":1:20: FP32 is not a DataType; did you mean 'TYPE_FP32'"),
        (b"\n\nbackend: python", r":3:10: Expected string"),
        (b"input {\n dims: [1, 2,]\n}", r":2:14: "),
        (b"input {\n", r':1:\d+: Expected "}"'),
        (b"max_batch_size: 1\nmax_batch_size: 2", r":2:\d+: .*max_batch_size"),
        (b"max_batch_size: 4294967296", r":1:17: .*out of range"),
        (b"dynamic_batching {}\nensemble_scheduling {}", r":2:1: .*dynamic_batching"),
        ('name: "m"'.encode("utf-16"), r":1:1: .*save the file as UTF-8"),
        ('\nname: "é"'.encode("latin-1"), r":2:7: .*save the file as UTF-8"),
        (b"# \xa7\ninput { data_type: \xa7 }", r":2:20: .*save the file as UTF-8"),
        (b"\ninput { data_type: 99999999999 }", r":2:20: .*99999999999"),
        (b'name: "other"', r": name is 'other', but the model's folder is 'm'"),
        (b"#" * (MAX_CONFIG_BYTES + 1), r": \d+ bytes is over the limit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=r"/m/config\.pbtxt" + message):
        read_bytes(tmp_path, content)


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "config.pbtxt").symlink_to("gone")
    with pytest.raises(ConfigError, match=r"config\.pbtxt: No such file"):
        read_config(tmp_path)


ONNX = ("onnxruntime", "onnxruntime_onnx", "model.onnx")


@pytest.mark.parametrize(
    ("name", "text", "file", "expected"),
    [
        ("m", None, "model.onnx", ONNX),
        ("m", None, "model.py", ("python", "", "model.py")),
        ("m", "", "model.plan", ("tensorrt", "tensorrt_plan", "model.plan")),
        ("m", 'platform: "onnxruntime_onnx"', "model.py", ONNX),
        ("m", 'backend: "onnxruntime"', "model.py", ONNX),
        ("m", 'default_model_filename: "model.onnx"', "model.py", ONNX),
        ("m", 'backend: "python" default_model_filename: "a.py"', "a.py", ("python", "", "a.py")),
        ("m", 'backend: "mine"', "model.py", ("mine", "", "")),
        ("m", 'platform: "ensemble"', "model.py", ("", "ensemble", "")),
        ("m.mine", "", "weights", ("mine", "", "model.mine")),
        ("m", "", "weights", ("", "", "")),
    ],
)
def test_backend_platform_and_file_name_imply_each_other(tmp_path, name, text, file, expected):
    folder = tmp_path / name
    (folder / "3").mkdir(parents=True)
    (folder / "3" / file).touch()
    if text is not None:
        (folder / "config.pbtxt").write_text(text)
    config = read_config(folder)
    assert config.name == name
    assert (config.backend, config.platform, config.default_model_filename) == expected


RICH = """
backend: "python"
input { name: "X" data_type: TYPE_STRING dims: [1] reshape {} }
version_policy { all {} }
parameters { key: "a" value { string_value: "b" } }
dynamic_batching {
  max_queue_delay_microseconds: 18446744073709551615
  priority_queue_policy { key: 2 value { timeout_action: DELAY } }
}
"""


def test_the_json_form_has_defaults_names_and_numbers(tmp_path):
    plain = to_dict(read_config(write_model(tmp_path, "m", RICH)))
    assert plain["input"] == [
        {
            "name": "X",
            "data_type": "TYPE_STRING",
            "format": "FORMAT_NONE",
            "dims": [1],
            "reshape": {"shape": []},
            "is_shape_tensor": False,
            "allow_ragged_batch": False,
            "optional": False,
            "is_non_linear_format_io": False,
        }
    ]
    assert plain["version_policy"] == {"all": {}}
    assert plain["parameters"] == {"a": {"string_value": "b"}}
    assert plain["dynamic_batching"]["max_queue_delay_microseconds"] == 2**64 - 1
    assert plain["dynamic_batching"]["priority_queue_policy"]["2"]["timeout_action"] == "DELAY"
    assert (plain["max_batch_size"], plain["output"], plain["metric_tags"]) == (0, [], {})
    assert not {"sequence_batching", "ensemble_scheduling", "response_cache"} & plain.keys()


def test_a_float_is_shown_as_it_was_written(tmp_path):
    text = "sequence_batching { direct { minimum_slot_utilization: 0.1 } }"
    plain = to_dict(read_config(write_model(tmp_path, "m", text)))
    assert plain["sequence_batching"]["direct"]["minimum_slot_utilization"] == 0.1


@pytest.mark.parametrize("text", [RICH, X_TO_Y + "dynamic_batching {}"], ids=["rich", "empty"])
def test_the_json_form_loses_nothing(tmp_path, text):
    config = read_config(write_model(tmp_path, "m", text))
    assert from_dict(json.loads(json.dumps(to_dict(config)))) == config


@pytest.mark.parametrize("wrong", [{"inptu": []}, {"input": [{"dims": ["x"]}]}, {"input": 3}])
def test_a_bad_json_form_names_the_model(wrong):
    with pytest.raises(ConfigError, match="model 'm'"):
        from_dict({"name": "m", **wrong})
