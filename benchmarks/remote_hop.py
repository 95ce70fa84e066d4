"""Measures what it costs to move the middle one of three steps to a second server, on loopback.

The load comes from h2load, as in compare.py. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from compare import headline, in_turns, load
from servers import Server, serving
from workloads import Workload, inference_graph, write_expression

_WORKLOADS = (
    Workload("16 floats", ""),
    Workload("600 KB each way", "", floats=150_000),
    Workload("16 floats, 32 in flight", "", in_flight=32),
)


def _write_models(root: Path) -> Path:
    for name in ("first", "middle", "third"):
        write_expression(root, name, "x + 1")
    # A remote step's tensors keep their names, so the middle one must take Y.
    for path in (root / "middle/config.pbtxt", root / "middle/1/model.py"):
        path.write_text(path.read_text().replace('"Y"', '"Z"').replace('"X"', '"Y"'))
    return root


def _middle_steps(remote: Server) -> dict[str, dict[str, str]]:
    """By the name of the graph that has each."""
    return {
        "local": {"serviceName": "middle"},
        "grpc": {"serviceUrl": f"grpc://127.0.0.1:{remote.ports['grpc']}/middle"},
        "http": {"serviceUrl": f"http://127.0.0.1:{remote.ports['http']}/v2/models/middle/infer"},
    }


def _graph(name: str, middle: dict[str, str]) -> dict[str, object]:
    later = [step | {"data": "$response"} for step in (middle, {"serviceName": "third"})]
    return inference_graph(name, [{"serviceName": "first"}, *later])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()

    figures = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        remote = stack.enter_context(serving(_write_models))
        steps = _middle_steps(remote)
        graphs = scratch / "graphs.json"
        items = [_graph(name, middle) for name, middle in steps.items()]
        graphs.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        server = stack.enter_context(serving(_write_models, f"--graph={graphs}"))

        print("workload", *steps, sep=" | ")
        for work in _WORKLOADS:
            runs = {
                name: partial(load, server, replace(work, model=name), options.seconds)
                for name in steps
            }
            in_turns(runs, 1)  # warms up
            results = in_turns(runs, options.rounds)
            medians = [headline(work, one).value for one in results.values()]
            unit = "µs" if work.in_flight == 1 else "requests/s"
            figures[work.title] = {"unit": unit} | dict(zip(steps, medians, strict=True))
            print(work.title, *(f"{one:,.0f} {unit}" for one in medians), sep=" | ", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
