"""The sequence batcher, with models that only keep a running sum."""

from __future__ import annotations

import contextlib
import csv
import itertools
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import h2.connection
import h2.events
import numpy as np
from compare import Figures, Plan, in_turns, lead
from report import Figure, Table
from servers import Entrant, Server, cpu_s
from workloads import STREAM_PATH

from pyruntime import config
from pyruntime.config.schema import message_class

FLOATS = 16
SLOTS = 32  # the batch size, and the number of perf_analyzer's sequences
SEQUENCE_LENGTH = 50
FEW = 100  # open sequences, and requests in flight however many are open

# Triton's Python backend has no implicit state, so this model keeps its own on both servers.
_KEEPS_STATE = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            total = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            if pb_utils.get_input_tensor_by_name(request, "READY").as_numpy().item():
                if not pb_utils.get_input_tensor_by_name(request, "START").as_numpy().item():
                    total = total + self.sums.pop(request.correlation_id())
                if not pb_utils.get_input_tensor_by_name(request, "END").as_numpy().item():
                    self.sums[request.correlation_id()] = total.copy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", total)]))
        return responses
"""
_IS_GIVEN_STATE = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            total = pb_utils.get_input_tensor_by_name(request, "SUM").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", total + x)]))
        return responses
"""


def write_repository(many: int, root: Path) -> Path:
    def add(name: str, source: str, batcher: config.SequenceBatcher) -> None:
        batcher.max_sequence_idle_microseconds = 60_000_000
        model = config.ModelConfig(
            backend="python",
            max_batch_size=SLOTS,
            inputs=[config.InputTensorSpec("X", (FLOATS,), np.float32)],
            outputs=[config.OutputTensorSpec("Y", (FLOATS,), np.float32)],
            instance_groups=[config.InstanceGroup(config.DeviceKind.KIND_CPU)],
            batcher=batcher,
        )
        (config.add_model(root, name, model) / "1" / "model.py").write_text(source)

    controls = []
    for name in ("START", "READY", "END"):
        kind = config.SequenceBatcherControlKind[f"CONTROL_SEQUENCE_{name}"]
        control = config.SequenceBatcherControl(kind, int32_false_true=[0, 1])
        controls.append(config.SequenceBatcherControlInput(name, [control]))
    direct, oldest = config.SequenceBatcherStrategyDirect, config.SequenceBatcherStrategyOldest
    add("direct", _KEEPS_STATE, config.SequenceBatcher(direct(), control_inputs=controls))
    add("oldest", _KEEPS_STATE, config.SequenceBatcher(oldest(SLOTS), control_inputs=controls))
    zeros = config.SequenceBatcherInitialState("zeros", (FLOATS,), zero_data=True)
    state = config.SequenceBatcherState("SUM", "Y", np.float32, (FLOATS,), [zeros])
    add("implicit", _IS_GIVEN_STATE, config.SequenceBatcher(oldest(many), states=[state]))
    return root


def analyze(server: Server, program: str, model: str, seconds: float) -> Figures:
    """Requests a second as perf_analyzer counts them, and the server's CPU time for each."""
    command = [program, "-m", model, "-i", "grpc", "-u", f"127.0.0.1:{server.ports['grpc']}"]
    command += ["--streaming", "--concurrency-range", str(SLOTS), "--max-threads", "2"]
    # It stops after three windows that agree, each a fifth longer than it is told.
    command += ["--measurement-interval", f"{seconds / 3.6 * 1000:.0f}"]
    command += ["--stability-percentage", "999", "--sequence-length", str(SEQUENCE_LENGTH)]
    successes, cpu = server.successes(model), server.cpu_s()
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as report:
        command += ["-f", report.name]
        run = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
        rows = list(csv.DictReader(report))
    if run.returncode or not rows:
        sys.exit(f"perf_analyzer failed on {model}:\n{run.stdout}{run.stderr}")
    cost = (server.cpu_s() - cpu) * 1e6 / (server.successes(model) - successes)
    return {"rate": float(rows[0]["Inferences/Second"]), "cpu": cost}


class Stream:
    """A gRPC stream that sends requests encoded beforehand, and only counts the answers.

    A usual client spends longer on a request than the server does, and would hide its cost.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = connection
        self._http2 = h2.connection.H2Connection()
        self._http2.initiate_connection()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost"}
        headers |= {":path": STREAM_PATH, "content-type": "application/grpc", "te": "trailers"}
        self._http2.send_headers(1, list(headers.items()))

    def exchange(self, requests: bytes, count: int) -> None:
        received = b""
        while count:
            while requests and (room := self._http2.local_flow_control_window(1)):
                size = min(room, self._http2.max_outbound_frame_size)
                self._http2.send_data(1, requests[:size])
                requests = requests[size:]
            self._socket.sendall(self._http2.data_to_send())
            received += self._receive()
            start = 0
            while (end := message_end(received, start)) <= len(received):
                start, count = end, count - 1
            received = received[start:]

    def _receive(self) -> bytes:
        if not (data := self._socket.recv(1 << 20)):
            sys.exit("the server closed the connection")
        events = self._http2.receive_data(data)
        body = b"".join(one.data for one in events if isinstance(one, h2.events.DataReceived))
        self._http2.acknowledge_received_data(len(body), 1)
        return body


def message_end(data: bytes, start: int) -> int:
    """A gRPC message begins with a flag, and its length in four bytes."""
    return start + 5 + int.from_bytes(data[start + 1 : start + 5], "big")


def bursts(ids: Sequence[int], *flags: str) -> Iterator[bytes]:
    """A request for each sequence, framed for gRPC, FEW at a time."""

    def framed(sequence_id: int) -> bytes:
        message: bytes = message_class("ModelInferRequest")(
            model_name="implicit",
            inputs=[{"name": "X", "datatype": "FP32", "shape": [1, FLOATS]}],
            raw_input_contents=[np.ones(FLOATS, np.float32).tobytes()],
            parameters={"sequence_id": {"int64_param": sequence_id}}
            | {flag: {"bool_param": True} for flag in flags},
        ).SerializeToString()
        return b"\0" + len(message).to_bytes(4, "big") + message

    return (b"".join(map(framed, ids[i : i + FEW])) for i in range(0, len(ids), FEW))


def hold_open(server: Server, count: int, seconds: float) -> Figures:
    """With `count` sequences open and taking turns: requests a second, and CPU time for each."""
    rng = random.Random(0)
    ids = rng.sample(range(2**40, 2**41), count)
    steps = list(bursts(rng.sample(ids, count)))  # in another order than they were opened in

    def send(requests: Iterable[bytes]) -> int:
        before, sent = server.successes("implicit"), 0
        for burst in requests:
            stream.exchange(burst, FEW)
            sent += FEW
        if server.successes("implicit") - before < sent:
            sys.exit("some requests failed")
        return sent

    with socket.create_connection(("127.0.0.1", server.ports["grpc"]), timeout=30) as connection:
        stream = Stream(connection)
        send(bursts(ids, "sequence_start"))
        cpu, own, start = server.cpu_s(), cpu_s(server.pid), time.perf_counter()
        endless = itertools.cycle(steps)
        sent = send(itertools.takewhile(lambda _: time.perf_counter() < start + seconds, endless))
        figures = {
            "rate": sent / (time.perf_counter() - start),
            "cpu": (server.cpu_s() - cpu) * 1e6 / sent,
            "own": (cpu_s(server.pid) - own) * 1e6 / sent,
        }
        send(bursts(ids, "sequence_end"))
    return figures


def sequences(plan: Plan) -> Iterator[Table]:
    """100 and 10,000 open sequences; with --perf-analyzer, also each strategy beside Triton."""
    many = FEW * plan.factor**2
    write = partial(write_repository, many)
    # MLServer has no sequences.
    contestants = [plan.ours[0], *plan.peers]
    with contextlib.ExitStack() as stack:
        entrants = {
            one.name: stack.enter_context(Entrant(replace(one, write=write)))
            for one in (contestants if plan.perf_analyzer else contestants[:1])
        }
        if plan.perf_analyzer:
            yield _strategies(plan, plan.perf_analyzer, entrants)
        yield entrants[contestants[0].name].run(_open_sequences, plan, many)


def _strategies(plan: Plan, program: str, entrants: dict[str, Entrant]) -> Table:
    table = Table("Sequences", "strategy")
    ours, *peers = entrants
    for model in ("direct", "oldest"):
        runs = {
            name: partial(one.run, analyze, program, model, plan.seconds * 3)
            for name, one in entrants.items()
        }
        results = in_turns(runs, plan.rounds)
        row = table.rows[model] = {name: Figure(results[name]["rate"], "/s") for name in runs}
        row |= {f"lead over {name}": lead(row[ours], row[name]) for name in peers}
        row |= {f"CPU, {name}": Figure(results[name]["cpu"], "µs") for name in runs}
    return table


def _open_sequences(server: Server, plan: Plan, many: int) -> Table:
    table = Table("Open sequences", "sequences")
    runs = {f"{count:,}": partial(hold_open, server, count, plan.seconds) for count in (FEW, many)}
    for count, figures in in_turns(runs, plan.rounds).items():
        table.rows[count] = {
            "requests": Figure(figures["rate"], "/s"),
            "CPU for each": Figure(figures["cpu"], "µs"),
            "without the worker's": Figure(figures["own"], "µs"),
        }
    return table
