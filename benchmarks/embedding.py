"""examples/text-embedding, against its three stages called in one process."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from compare import Figures, Plan, headline, in_turns, lead, load
from report import Figure, Table
from servers import PYRUNTIME, Contestant, Server
from workloads import Floats, Workload

from pyruntime.config.schema import Message, message_class

TITLE = "Text embedding"
EXAMPLE = Path(__file__).resolve().parent.parent / "examples/text-embedding"
_IN_FLIGHT = 32
_SPINNING = 'parameters { key: "session.intra_op.allow_spinning" value { string_value: "1" } }'


class OneProcess:
    """Tokenizes and pads as the example does, on as many threads as its ONNX model gets."""

    def __init__(self, repository: Path, spins: bool) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # only this part needs these two
        from tokenizers import Tokenizer

        from pyruntime.common.cgroups import usable_cores

        self._tokenizer = Tokenizer.from_file(str(repository / "tokenizer/1/tokenizer.json"))
        self._tokenizer.enable_truncation(256)
        self._tokenizer.enable_padding(pad_to_multiple_of=16)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
        self._session = onnxruntime.InferenceSession(repository / "minilm/1/model.onnx", options)

    def embed(self, text: str) -> Floats:
        tokens = self._tokenizer.encode(text)
        ids, mask, types = np.array([[tokens.ids], [tokens.attention_mask], [tokens.type_ids]])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        (states,) = self._session.run(None, feed)
        total: Floats = mask[0].astype(np.float32) @ states[0]
        return total / np.linalg.norm(total)

    def load(self, text: str, seconds: float) -> Figures:
        """One call after another, after a warm-up as long as a server's."""
        self._times(text, seconds / 4)
        times = self._times(text, seconds)
        return {"p50": statistics.median(times) * 1e6, "rate": len(times) / sum(times)}

    def _times(self, text: str, seconds: float) -> list[float]:
        marks = [time.perf_counter()]
        while marks[-1] < marks[0] + seconds:
            self.embed(text)
            marks.append(time.perf_counter())
        return list(np.diff(marks))


@dataclass(frozen=True)
class _Text(Workload):
    text: str = ""
    embedding: Floats | None = None

    def request(self) -> Message:
        data = self.text.encode()
        return message_class("ModelInferRequest")(
            model_name=self.model,
            inputs=[{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1]}],
            raw_input_contents=[len(data).to_bytes(4, "little") + data],
        )

    def expected(self) -> Floats | None:
        return self.embedding


def embedding(plan: Plan) -> Iterator[Table]:
    """The text-embedding example against one process. It downloads MiniLM (90 MB)."""
    rows = json.loads((EXAMPLE / "sentences.json").read_text())["data"]
    sentences = [row["TEXT"][0] for row in rows]
    texts = {"A sentence": sentences[0], "A paragraph": " ".join(sentences)}
    figures, speeds = Table(TITLE, "workload"), Table("Speed, against one process", "workload")
    with contextlib.ExitStack() as stack:
        source = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        download = [sys.executable, str(EXAMPLE / "download.py"), str(source)]
        subprocess.run(download, check=True, stdout=subprocess.DEVNULL)
        plain = OneProcess(source, spins=False)
        limits = {"one process": plain, "one process, spinning": OneProcess(source, spins=True)}
        servers = {
            one.name: stack.enter_context(one.serving()) for one in _contestants(plan, source)
        }

        for in_flight, (title, text) in itertools.product((1, _IN_FLIGHT), texts.items()):
            title += f", {in_flight} in flight" if in_flight > 1 else ""
            work = _Text(
                title, "embed", in_flight=in_flight, text=text, embedding=plain.embed(text)
            )
            runs = {name: partial(_load, one, work, plan.seconds) for name, one in servers.items()}
            runs |= {name: partial(one.load, text, plan.seconds) for name, one in limits.items()}
            results = in_turns(runs, plan.rounds if in_flight == 1 else min(plan.rounds, 3))
            row = figures.rows[title] = {name: headline(work, results[name]) for name in runs}
            speeds.rows[title] = {
                name: Figure.ratio(min(lead(row[name], row[limit]).value for limit in limits))
                for name in servers
            }
    yield from (figures, speeds)


def _contestants(plan: Plan, source: Path) -> list[Contestant]:
    def write(settings: str, root: Path) -> Path:
        shutil.copytree(source, root)
        with (root / "minilm/config.pbtxt").open("a") as config:
            config.write(settings)
        return root

    spinning = partial(write, _SPINNING)
    return [
        *(replace(one, write=partial(write, "")) for one in plan.ours),
        Contestant("pyruntime, spinning", PYRUNTIME, spinning),
        Contestant("pyruntime, spinning and fused", [*PYRUNTIME, "--fuse-steps=embed"], spinning),
    ]


def _load(server: Server, work: Workload, seconds: float) -> Figures:
    if work.in_flight == 1:
        return load(server, work, seconds)
    # By Little's law: a batch's answers come together, so a count may be off by a whole batch.
    figures = load(server, work, seconds * 3)
    return figures | {"rate": work.in_flight / figures["mean"] * 1e6}
