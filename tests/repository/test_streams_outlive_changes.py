"""A decoupled request that has begun runs to its end, whatever then happens to its models."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from harness import (
    X_TO_Y,
    infer_inputs,
    launch,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)
from wire import fetch

# Answers 1, waits from another thread for the file `.go`, and answers 2.
HALTING = """
import pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

def answer(sender, folder):
    def send(number, flags):
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([number]))]), flags)

    send(1, 0)
    with open(folder / ".begun", "a") as record:
        record.write("x")
    while not (folder / ".go").exists():
        time.sleep(0.002)
    send(2, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

class TritonPythonModel:
    def execute(self, requests):
        folder = pathlib.Path(pb_utils.get_model_dir()).parent
        for request in requests:
            threading.Thread(target=answer, args=(request.get_response_sender(), folder)).start()
"""

# Gathers the stream of `chain` into one response.
CALLER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="chain", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        parts = [y.as_numpy() for one in call.exec(decoupled=True) for y in one.output_tensors()]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.concatenate(parts))])]
"""


def reload(server, client, repository):
    write_expression(repository, "scale", "x * 100")
    (repository / "halting" / "changed").touch()
    client.load_model("chain")


def unload(server, client, repository):
    for name in ("caller", "chain", "halting", "scale"):
        client.unload_model(name)


def stop(server, client, repository):
    server.process.terminate()
    wait_until(lambda: not server.answers("/v2/health/live"))


@pytest.mark.parametrize("transport", ["native", "grpcio"])
@pytest.mark.parametrize("change", [reload, unload, stop])
def test_open_streams_end_on_the_models_that_they_began_with(tmp_path, transport, change):
    decoupled = X_TO_Y + "model_transaction_policy { decoupled: true }"
    folder = write_model(tmp_path, "halting", decoupled, HALTING)
    (folder / ".begun").touch()
    write_expression(tmp_path, "scale", "x * 10")
    write_chain(tmp_path, "chain", ["halting", "scale"])
    write_model(tmp_path, "caller", X_TO_Y, CALLER)
    flags = ["--model-control-mode=explicit", "--load-model=*", f"--grpc-transport={transport}"]
    with ThreadPoolExecutor() as pool, launch(tmp_path, *flags) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with server.grpc_client() as client:
            streamed = queue.Queue()
            client.start_stream(lambda result, error: streamed.put(error or result.as_numpy("Y")))
            inputs = infer_inputs(tritonclient.grpc, {"X": np.float32([0])})
            client.async_stream_infer("chain", inputs)
            called = pool.submit(server.infer, "caller", [0])
            events = pool.submit(fetch, server.http, "/v2/models/chain/generate_stream", b'{"X":0}')
            wait_until(lambda: (folder / ".begun").read_text() == "xxx")

            change(server, client, tmp_path)
            (folder / ".go").touch()

            assert [streamed.get(timeout=30).tolist() for _ in range(2)] == [[10], [20]]
            assert called.result(30)["Y"].tolist() == [10, 20]
            assert re.findall(rb'"Y":(\d+)', events.result(30).body) == [b"10", b"20"]
        if change is not stop:
            server.process.terminate()
        assert server.process.wait(30) == 0
