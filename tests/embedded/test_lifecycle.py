"""Starting an embedded server, changing its models, and closing it."""

import asyncio
import gc
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from embedded_models import write_counter, x
from gates import Gate
from harness import EXPRESSION_MODEL, infer_inputs, wait_until, write_expression, write_model
from wire import fetch

import pyruntime


@pytest.fixture
def repository(tmp_path):
    write_expression(tmp_path, "increment", "x + 1")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"http_prot": 0}, "no option 'http_prot'; try http_port"),
        ({"http_port": 70000}, "http_port: found '70000'"),
        ({"cache_config": {"size": 1}}, "cache_config: found a dict"),
        ({"disable_auto_complete_config": "no"}, "expected True or False"),
        ({"load_model": ["a", "b"]}, "--load-model needs --model-control-mode=explicit"),
        ({"log_verbose": 1}, r"logging\.getLogger"),
        ({"model_repository": None}, "--model-repository is required"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(options, words):
    with pytest.raises(pyruntime.InvalidArgumentError, match=words):
        pyruntime.Server(**{"model_repository": "models"} | options)


def test_a_server_that_cannot_start_says_why(repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = pyruntime.Server(repository, http_port=taken.getsockname()[1])
        with pytest.raises(pyruntime.UnavailableError, match="not been started"):
            server.infer("increment", x(1))
        with pytest.raises(pyruntime.StartError, match="cannot listen for http"):
            server.start()
    write_model(repository, "broken", "", "raise KeyError('weights')")
    with pytest.raises(pyruntime.StartError, match="KeyError: 'weights'"):
        pyruntime.Server(repository).start()


def test_only_the_endpoints_that_were_asked_for_answer(repository, monkeypatch):
    monkeypatch.setenv("AIP_MODE", "PREDICTION")
    with pyruntime.Server(repository, http_port=0, grpc_port=0, id="mine") as server:
        assert server.addresses.keys() == {"http", "grpc"}
        http = server.addresses["http"]
        assert fetch(http, "/v2").json()["name"] == "mine"
        with tritonclient.grpc.InferenceServerClient(server.addresses["grpc"]) as client:
            inputs = infer_inputs(tritonclient.grpc, x(1))
            assert client.infer("increment", inputs).as_numpy("Y") == 2

        level = logging.getLogger("pyruntime").level
        assert fetch(http, "/v2/logging").status == 200
        refusal = fetch(http, "/v2/logging", json.dumps({"log_verbose_level": 1}).encode())
        assert "embedded" in refusal.json()["error"]
        assert logging.getLogger("pyruntime").level == level


def test_models_load_and_unload_from_the_programs_own_loop(repository, monkeypatch):
    async def program(server):
        async with server:
            assert not server.is_ready("increment")
            await server.async_load("increment")
            assert (await server.async_infer("increment", x(1)))["Y"] == 2
            config = server.config("increment") | {"name": "halve"}
            source = EXPRESSION_MODEL.format("x / 2").encode()
            server.load("halve", config=config, files={"1/model.py": source})
            assert server.infer("halve", x(8))["Y"] == 4
            await server.async_unload("increment", wait=True)
            server.unload("halve")
            assert server.index()[-1]["state"] == "UNAVAILABLE"
            with pytest.raises(pyruntime.NotFoundError):
                server.infer("halve", x(1))
            with pytest.raises(pyruntime.Error, match="no such model"):
                await server.async_load("absent")

    monkeypatch.chdir(repository)
    server = pyruntime.Server(".", model_control_mode="explicit", allow_model_upload=True)
    monkeypatch.chdir("/")
    asyncio.run(program(server))
    assert not server.is_ready()


def test_servers_run_side_by_side_and_outlive_the_threads_that_started_them(tmp_path):
    for n in range(2):
        write_expression(tmp_path / str(n), "model", f"x + {n}")
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda n: pyruntime.Server(tmp_path / n).start(), "01")
    with second:
        with first:
            assert (first.infer("model", x(1))["Y"], second.infer("model", x(1))["Y"]) == (1, 2)
        assert second.infer("model", x(2))["Y"] == 3


def test_closing_answers_calls_ends_streams_and_leaves_results_valid(tmp_path):
    gate = Gate(tmp_path, "gated").write()
    write_counter(tmp_path)
    with pyruntime.Server(tmp_path) as server:
        kept = server.infer("gated", {"X": np.full(100_000, 7, np.float32)})["Y"]
        endless = server.stream("counter", x(-1, 5000))
        next(endless)
        with gate:
            running = gate.start(server, x(1))
            gate.submit(server.close)
            wait_until(lambda: not server.is_ready())
            with pytest.raises(pyruntime.UnavailableError, match="closed"):
                server.infer("gated", x(2))
    assert running.result()["Y"] == 1
    assert (kept == 7).all()
    with pytest.raises(pyruntime.UnavailableError, match="closed"):
        for i, response in enumerate(endless, 1):
            assert (response["Y"] == i).all()
    with pytest.raises(pyruntime.UnsupportedError, match="make another"):
        server.start()


def test_a_call_that_outlasts_the_exit_timeout_gets_an_error(tmp_path):
    gate = Gate(tmp_path, "gated").write()
    with pyruntime.Server(tmp_path, exit_timeout_secs=0) as server, gate:
        stuck = gate.start(server, x(1))
        server.close()
        assert isinstance(stuck.exception(), pyruntime.Error)


def test_workers_come_back_when_the_process_that_forks_them_is_killed(tmp_path):
    gate = Gate(tmp_path, "gated").write()
    with pyruntime.Server(tmp_path) as server:
        with gate:
            running = gate.start(server, x(1))
            psutil.Process(gate.pids()[0]).parent().kill()
            assert "killed by signal 9" in str(running.exception())
        wait_until(lambda: server.is_ready("gated"))
        assert server.infer("gated", x(2))["Y"] == 2


def test_a_server_that_is_dropped_closes(repository):
    before = set(threading.enumerate())
    server = pyruntime.Server(repository).start()
    (thread,) = [one for one in set(threading.enumerate()) - before if one.name == "pyruntime"]
    del server
    gc.collect()
    wait_until(lambda: not thread.is_alive())
