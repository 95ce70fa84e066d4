"""Loading and unloading on request."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from gates import Gate
from harness import (
    EXPRESSION_MODEL,
    X_TO_Y,
    refusal,
    serve,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)
from live_views import row_of
from tritonclient.utils import InferenceServerException
from wire import fetch

EXPLICIT = "--model-control-mode=explicit"

CONFIG = {
    "backend": "python",
    "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [-1]}],
    "output": [{"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]}],
}
PID = "np.float32([os.getpid()])"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("explicit")


@pytest.fixture(scope="module")
def server(root):
    with serve(root, EXPLICIT) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    with getattr(server, f"{request.param}_client")() as triton:
        yield triton


@pytest.fixture
def control(server):
    with server.http_client() as triton:
        yield triton


@pytest.fixture
def name(request):
    """A model's name that no other test uses."""
    return request.node.name.replace("[", "_").rstrip("]")[-40:]


def states(server, name):
    rows = fetch(server.http, "/v2/repository/index", b"").json()
    return [
        tuple(row[key] for key in ("version", "state", "reason") if key in row)
        for row in rows
        if row["name"] == name
    ]


def answer(server, name, **options):
    return server.infer(name, [1], **options)["Y"][0]


def failure(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.message()


def test_a_model_serves_from_its_load_until_its_unload(root, server, client, name):
    write_expression(root, name, "x + 1")
    assert states(server, name) == [()]
    assert not client.is_model_ready(name)

    client.load_model(name)
    assert states(server, name) == [("1", "READY")]
    assert answer(server, name) == 2

    client.unload_model(name)
    assert failure(answer, server, name).startswith("Request for unknown model")
    wait_until(lambda: states(server, name) == [("1", "UNAVAILABLE", "unloaded")])
    assert client.is_server_ready()
    client.unload_model(name)
    client.unload_model("never heard of")


def test_a_load_restarts_only_the_versions_that_changed(root, server, control, name):
    config = X_TO_Y + "version_policy { all {} }"
    write_expression(root, name, PID, config)
    control.load_model(name)
    first = answer(server, name)
    control.load_model(name)
    write_expression(root, name, "x + 2", config, version=2)
    control.load_model(name)
    assert (answer(server, name, model_version="1"), answer(server, name)) == (first, 3)

    (root / name / "shared.py").touch()
    control.load_model(name)
    assert answer(server, name, model_version="1") != first


def test_reloads_leave_no_channel_behind(tmp_path):
    def channels():
        return sum("pyruntime-channel" in one.path for one in process.memory_maps(grouped=False))

    write_expression(tmp_path, "m", "x")
    with serve(tmp_path, EXPLICIT, "--load-model=m") as server, server.grpc_client() as client:
        process = psutil.Process(server.process.pid)
        before = channels()
        assert before
        for number in range(3):
            write_expression(tmp_path, "m", f"x + {number}")
            client.load_model("m")
        wait_until(lambda: channels() == before, seconds=10)


def test_a_failed_reload_keeps_the_old_version(root, server, client, name):
    write_expression(root, name, "x + 1")
    client.load_model(name)
    write_model(root, name, X_TO_Y, "1 / 0", version=2)
    message = failure(client.load_model, name)
    assert "failed to load" in message and "ZeroDivisionError" in message
    old, new = states(server, name)
    assert old == ("1", "READY") and new[:2] == ("2", "UNAVAILABLE") and "ZeroDiv" in new[2]

    write_model(root, name, "\nmax_batchsize: 1")
    assert "config.pbtxt:2:1: " in failure(client.load_model, name)
    assert answer(server, name) == 2 and client.is_server_ready()


def test_a_request_for_a_model_that_failed_says_why(root, server, control, name):
    write_model(root, name, X_TO_Y, "1 / 0")
    failure(control.load_model, name)
    message = failure(answer, server, name)
    assert message.startswith(f"Request for unknown model: '{name}' failed to load: ")
    assert not control.is_server_ready()
    control.unload_model(name)
    assert control.is_server_ready()


def test_reloading_a_step_under_load_drops_no_request(root, server, control, name):
    write_expression(root, name, "x + 0")
    write_chain(root, f"{name}s", [name, name])
    write_chain(root, f"{name}ss", [f"{name}s", name])
    control.load_model(f"{name}ss")
    done = threading.Event()

    def call(model):
        seen = []
        while not done.is_set() and len(seen) < 100_000:
            seen.append(answer(server, model) - 1)
        return seen

    with ThreadPoolExecutor(4) as clients:
        calls = [clients.submit(call, model) for model in (name, *[f"{name}ss"] * 3)]
        try:
            for added in (10, 100, 1000):
                write_expression(root, name, f"x + {added}")
                control.load_model(name)
                assert answer(server, f"{name}ss") == 1 + 3 * added
        finally:
            done.set()
    assert set(calls[0].result()) <= {0, 10, 100, 1000}
    for nested in calls[1:]:  # and no execution mixes old steps with new
        assert set(nested.result()) <= {0, 30, 300, 3000}


def test_open_requests_and_executions_outlive_an_unload(root, server, control, name):
    gate = Gate(root, name).write()
    write_expression(root, f"{name}_next", "x + 1")
    write_chain(root, f"{name}s", [name, f"{name}_next"])
    control.load_model(f"{name}s")
    with gate:
        run = gate.start(server, [1], model=f"{name}s")
        queued = gate.enqueue(server, [5])
        control.unload_model(f"{name}s", unload_dependents=True)
        assert states(server, f"{name}_next") == [("1", "UNLOADING")]
        assert not control.is_model_ready(name)
    assert (run.result()["Y"][0], queued.result()["Y"][0]) == (2, 5)
    wait_until(lambda: states(server, f"{name}_next") == [("1", "UNAVAILABLE", "unloaded")])


def test_an_ensemble_follows_its_steps(root, server, control, name):
    outer = f"{name}ss"
    write_expression(root, name, "x + 1")
    write_chain(root, f"{name}s", [name])
    write_chain(root, outer, [f"{name}s"])
    control.load_model(outer)

    control.unload_model(name)
    wait_until(lambda: states(server, outer) == [("1", "UNAVAILABLE", "unloaded")])
    assert f"its step '{name}' is not loaded" in failure(answer, server, f"{name}s")
    assert control.is_server_ready()

    control.load_model(name)
    assert answer(server, outer) == 2

    write_expression(root, name, "x", X_TO_Y.replace("FP32", "FP64"))
    assert "TYPE_FP64" in failure(control.load_model, name)
    assert answer(server, outer) == 2

    write_expression(root, name, "x + 2")
    control.load_model(name)
    assert answer(server, outer) == 3


def test_loading_an_ensemble_reports_a_step_that_did_not_reload(root, server, control, name):
    write_expression(root, name, "x + 1")
    write_chain(root, f"{name}s", [name])
    control.load_model(f"{name}s")
    write_model(root, name, X_TO_Y, "1 / 0")
    assert f"its step '{name}': " in failure(control.load_model, f"{name}s")
    assert answer(server, f"{name}s") == 2


def test_a_reload_that_would_close_a_cycle_is_refused(root, server, control, name):
    write_expression(root, name, "x + 1")
    write_chain(root, f"{name}s", [name])
    control.load_model(f"{name}s")
    write_chain(root, name, [f"{name}s"])
    assert "cycle" in failure(control.load_model, name)
    assert answer(server, f"{name}s") == 2


def test_dependents_go_unless_they_were_asked_for_or_are_needed(root, client, name):
    steps = [f"{name}_{role}" for role in ("own", "asked_for", "shared")]
    for step in steps:
        write_expression(root, step, "x")
    write_chain(root, name, steps)
    write_chain(root, f"{name}_other", steps[2:])
    for model in (name, steps[1], f"{name}_other"):
        client.load_model(model)
    client.unload_model(name, unload_dependents=True)
    assert [client.is_model_ready(step) for step in steps] == [False, True, True]


def test_one_load_does_not_wait_for_another(root, server, control, name):
    waits = f"import os, time\nwhile not os.path.exists('{root}/go'): time.sleep(0.01)\n"
    write_model(root, name, X_TO_Y, waits + EXPRESSION_MODEL.format("x"))
    write_expression(root, f"{name}_quick", "x")
    with ThreadPoolExecutor(1) as pool, server.grpc_client() as other:
        slow = pool.submit(other.load_model, name)
        wait_until(lambda: states(server, name) == [("LOADING",)])
        control.load_model(f"{name}_quick")
        (root / "go").touch()
        slow.result()
    assert answer(server, name) == 1


def test_an_override_holds_until_a_load_without_one(root, server, client, control, name):
    write_expression(root, name, "x")
    write_chain(root, f"{name}s", [name])
    client.load_model(name, config=json.dumps(CONFIG | {"instance_group": [{"count": 2}]}))
    client.load_model(f"{name}s")
    assert control.get_model_config(name)["instance_group"][0]["count"] == 2
    client.load_model(name)
    assert control.get_model_config(name)["instance_group"][0]["count"] == 1


PLUGINS = {"name": "tensorrt", "parameters": {"trt_extra_plugin_lib_paths": "other.so"}}


@pytest.mark.parametrize(
    "change",
    [
        {"default_model_filename": "other.py"},
        {"default_model_filename": "../../other/1/model.py"},
        {"backend": "pytorch", "default_model_filename": "model.py"},
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "/nowhere"}}},
        {"parameters": {"model_settings": {"string_value": '{"implementation": "other.Class"}'}}},
        {"model_operations": {"op_library_filename": ["other.so"]}},
        {"platform": "pytorch_libtorch", "backend": ""},
        {"output": [{**CONFIG["output"][0], "label_filename": "./1/model.py"}]},
        {"output": [{**CONFIG["output"][0], "label_filename": "link/../secrets"}]},
        {"model_warmup": [{"inputs": {"X": {"input_data_file": "../1/model.py"}}}]},
        {"sequence_batching": {"state": [{"initial_state": [{"data_file": "../1/model.py"}]}]}},
        {"optimization": {"execution_accelerators": {"gpu_execution_accelerator": [PLUGINS]}}},
    ],
)
def test_an_override_cannot_choose_other_code_or_files(root, control, change):
    write_expression(root, "guarded", "x")
    message = failure(control.load_model, "guarded", config=json.dumps(CONFIG | change))
    assert "--allow-model-upload=true" in message
    assert control.is_server_ready() and not control.is_model_ready("guarded")


def test_an_override_may_name_only_the_labels_that_the_repository_names(root, client):
    config = X_TO_Y.replace('name: "Y"', 'name: "Y" label_filename: "labels.txt"')
    folder = write_expression(root, "labelled", "x", config)
    (folder / "labels.txt").write_text("cat")
    (folder / "token.txt").write_text("s3cret")

    def load(labels):
        outputs = [{**CONFIG["output"][0], "label_filename": labels}]
        client.load_model("labelled", config=json.dumps(CONFIG | {"output": outputs}))

    for name in ("token.txt", "config.pbtxt"):
        assert "--allow-model-upload=true" in failure(load, name)
    load("labels.txt")
    assert client.is_model_ready("labelled")


def test_files_need_the_upload_flag(client):
    files = {"file:1/model.py": b""}
    message = failure(client.load_model, "upload", config=json.dumps(CONFIG), files=files)
    assert "--allow-model-upload=true" in message


@pytest.mark.parametrize("wrong", ["../outside", "..", ".", "a/b", "/outside", "", "x" * 300])
def test_a_name_cannot_leave_the_repository(root, server, wrong):
    write_expression(root.parent, "outside", "x")
    with server.grpc_client() as client:
        assert "one folder in the repository" in failure(client.load_model, wrong)


def test_a_misspelt_name_gets_a_suggestion(root, client):
    write_expression(root, "tokenizer", "x")
    message = failure(client.load_model, "tokeniser")
    assert "failed to load" in message and "did you mean 'tokenizer'" in message


@pytest.mark.parametrize(
    ("action", "body"),
    [
        ("load", b"{"),
        ("load", b'{"parameters": {"config": 1}}'),
        ("load", b'{"parameters": {"config": "[]"}}'),
        ("load", b'{"parameters": {"config": "{\\"inputs\\": []}"}}'),
        ("load", b'{"parameters": {"file:1/x": "?"}}'),
        ("load", b'{"parameters": {"other": ""}}'),
        ("unload", b'{"parameters": {"unload_dependents": "yes"}}'),
    ],
)
def test_a_malformed_control_request_is_the_clients_fault(root, server, action, body):
    write_expression(root, "guarded", "x")
    assert fetch(server.http, f"/v2/repository/models/guarded/{action}", body).status == 400


def test_uploaded_files_serve_from_a_private_folder_that_is_cleaned_up(tmp_path):
    repository, temporary = tmp_path / "models", tmp_path / "tmp"
    repository.mkdir()
    temporary.mkdir()
    flags = (EXPLICIT, "--allow-model-upload=true")
    config = json.dumps(CONFIG)
    with serve(repository, *flags, env={"TMPDIR": str(temporary)}) as server:
        for added, connect in enumerate((server.http_client, server.grpc_client)):
            files = {"file:1/model.py": EXPRESSION_MODEL.format(f"x + {added}").encode()}
            with connect() as client:
                client.load_model("sent", config=config, files=files)
                assert answer(server, "sent") == 1 + added
                assert "'config'" in failure(client.load_model, "sent", files=files)
                for key in ("file:../model.py", "file:/model.py", "file:1/../../model.py"):
                    message = failure(client.load_model, "sent", config=config, files={key: b""})
                    assert "within the model's folder" in message
                unstorable = {"file:" + "a" * 256: b""}
                message = failure(client.load_model, "sent", config=config, files=unstorable)
                assert "failed to poll from model repository: File name too long" in message
        (private,) = temporary.iterdir()
        assert private.stat().st_mode & 0o077 == 0
        wait_until(lambda: len(list(private.iterdir())) == 1)
    assert not [*temporary.iterdir(), *repository.iterdir()]


def test_the_live_view_does_not_keep_the_files_of_a_replaced_version(tmp_path):
    repository, temporary = tmp_path / "models", tmp_path / "tmp"
    repository.mkdir()
    temporary.mkdir()
    flags = (EXPLICIT, "--allow-model-upload=true")
    upload = {"file:1/model.py": EXPRESSION_MODEL.format("x").encode()}
    with (
        serve(repository, *flags, env={"TMPDIR": str(temporary)}) as server,
        server.grpc_client() as client,
    ):
        client.load_model("sent", config=json.dumps(CONFIG), files=upload)
        (first,) = temporary.glob("*/*/sent")
        assert row_of(server, "sent")["state"] == "READY"
        client.load_model("sent", config=json.dumps(CONFIG), files=upload)
        wait_until(lambda: not first.exists(), seconds=15)  # an idle view lets go after 30


@pytest.mark.parametrize(
    ("wanted", "ready"), [(["chain"], ["a", "chain"]), (["*"], ["a", "b", "chain"])]
)
def test_start_up_loads_the_models_named_and_their_steps(tmp_path, wanted, ready):
    write_expression(tmp_path, "a", "x")
    write_expression(tmp_path, "b", "x")
    write_chain(tmp_path, "chain", ["a"])
    with serve(tmp_path, EXPLICIT, *(f"--load-model={one}" for one in wanted)) as server:
        rows = fetch(server.http, "/v2/repository/index", b'{"ready": true}').json()
        assert [row["name"] for row in rows] == ready


def test_start_up_fails_on_a_model_that_is_not_there(tmp_path):
    write_expression(tmp_path, "model", "x")
    assert "did you mean 'model'" in refusal(tmp_path, EXPLICIT, "--load-model=modle")


def test_a_version_that_links_to_another_reloads_with_its_files(root, server, control, name):
    folder = write_expression(root, name, "x + 1", X_TO_Y + "version_policy { all {} }")
    for link in "23":
        (folder / link).symlink_to("1")
    control.load_model(name)
    (folder / "1" / "model.py").write_text(EXPRESSION_MODEL.format("x + 10"))
    control.load_model(name)
    assert [answer(server, name, model_version=version) for version in "123"] == [11] * 3


def test_an_override_begins_and_ends_though_it_restarts_no_worker(root, server, control, name):
    write_expression(root, name, "x + 1")
    write_expression(root, name, "x + 2", X_TO_Y + "version_policy { all {} }", version=2)
    write_chain(root, f"{name}s", [name])
    config = json.dumps(CONFIG | {"version_policy": {"specific": {"versions": [1]}}})
    control.load_model(name)
    control.load_model(name, config=config)
    control.load_model(f"{name}s")
    assert answer(server, f"{name}s") == 2

    control.load_model(name)
    write_expression(root, name, "x + 3", version=3)
    control.load_model(f"{name}s")
    assert answer(server, f"{name}s") == 4
